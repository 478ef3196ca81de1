"""/metrics. The names follow vLLM's."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ascend_llm.server.admission import Admission
from ascend_llm.server.async_engine import AsyncEngine
from ascend_llm.server.reply import Reply

PREFIX = "ascend_llm_"
SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, engine: AsyncEngine, admission: Admission) -> None:
        self._engine, self._admission = engine, admission
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(PREFIX + name, text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(PREFIX + name, text, registry=registry, buckets=SECONDS)

        self._requests = counter("requests", "Requests that have ended. 499: the client left.", "status")
        self._prompt = counter("prompt_tokens", "Prompt tokens of answered requests.")
        self._cached = counter("prompt_tokens_cached", "Those of them that the prefix cache had.")
        self._preemptions = counter("num_preemptions", "Times that a choice gave up its pages.")
        labels = "proposer", "position"
        self._verified = counter("spec_decode_num_draft_tokens", "Guesses that were verified.", *labels)
        self._accepted = counter("spec_decode_num_accepted_tokens", "Those that were right.", *labels)
        self._first_token = histogram("time_to_first_token_seconds", "Waiting included.")
        self._next_token = histogram(
            "request_time_per_output_token_seconds", "A choice's mean after its first."
        )
        self._latency = histogram("e2e_request_latency_seconds", "From arrival to the reply's last byte.")

    def count_request(self, status: int) -> None:
        self._requests.labels(status).inc()

    def count_answer(self, reply: Reply, seconds: float) -> None:
        self._latency.observe(seconds)
        self._prompt.inc(reply.prompt_tokens)
        for completion in reply.completions:
            self._cached.inc(0 if completion.index else completion.reused_tokens)
            self._preemptions.inc(completion.metrics.preemptions)
            self._first_token.observe(completion.metrics.first_token_seconds)
            for proposer, counts in completion.metrics.drafts.items():
                for position, verified in enumerate(counts.verified):
                    self._verified.labels(proposer, position).inc(verified)
                    self._accepted.labels(proposer, position).inc(counts.accepted[position])
            if completion.generated > 1:
                self._next_token.observe(completion.metrics.decode_seconds / (completion.generated - 1))

    def collect(self) -> Iterator[Metric]:
        """These are read when asked for, so that a step pays nothing for them."""
        stats = self._engine.engine.stats()
        for name, text, value in (
            ("num_requests_running", "Choices in the batch.", stats.running),
            ("num_requests_waiting", "Choices that wait for room in it.", stats.waiting),
            ("queue_places_taken", "By open requests.", self._admission.taken),
            ("queue_places", "Past these, a request gets 429.", self._admission.capacity),
            ("queue_bytes", "The memory that open requests hold, estimated.", self._admission.held_bytes),
            ("kv_cache_usage_perc", "The share of pages held, from 0 to 1.", stats.cache_usage),
            ("engine_up", "0 once the engine is dead.", not self._engine.is_dead),
        ):
            yield GaugeMetricFamily(PREFIX + name, text, value)
        generated = self._engine.generated_tokens
        yield CounterMetricFamily(PREFIX + "generation_tokens", "Cancelled requests' included.", generated)
