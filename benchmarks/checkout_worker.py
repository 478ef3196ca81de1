"""One side of the `checkout` case. It uses only the public API, so that it runs on any version.

Each line of its input is a command, in JSON, and gets one line in answer.
"""

import hashlib
import itertools
import json
import random
import sys
import time
from collections.abc import Generator, Iterator

from ascend_llm import LLM, LookaheadConfig, SamplingParams

SHORT_PROMPT, LONG_PROMPT = 16, 128
# Turns are short, so that both sides meet the machine in the same state.
DECODE_TURN, BATCH_TURN, LOOKAHEAD_TURN = 4, 2, 12  # tokens for each request
TURNS_OF_A_REQUEST = 10

Turns = Generator[tuple[int, float], None, None]  # the tokens and the seconds of each turn


def greedy(max_tokens: int, **options: object) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **options)


class Workloads:
    """Each goes on for ever, and does the same work on both sides."""

    def __init__(self, llm: LLM, rows: list[dict]) -> None:
        self.llm = llm
        self.edits = [llm.chat_prompt(row["messages"]) for row in rows if row["kind"] == "edit"]
        self.text = llm.get_tokenizer().encode("\n".join(row["messages"][-1]["content"] for row in rows))

    def decode(self) -> Turns:
        for prompt in self._prompts(SHORT_PROMPT):
            yield from self._decode([prompt], DECODE_TURN, lookahead=None)

    def batch(self) -> Turns:
        prompts = self._prompts(SHORT_PROMPT)
        while True:
            yield from self._decode(list(itertools.islice(prompts, 16)), BATCH_TURN, lookahead=None)

    def lookahead(self) -> Turns:
        for prompt in itertools.cycle(self.edits):
            yield from self._decode([prompt], LOOKAHEAD_TURN, lookahead="auto")

    def prefill(self) -> Turns:
        for prompt in self._prompts(LONG_PROMPT):
            start = time.perf_counter()
            self.llm.generate(prompt, greedy(1, lookahead=None))
            yield LONG_PROMPT, time.perf_counter() - start

    def digests(self) -> dict[str, str]:
        """Of the logits of each workload."""
        short = list(itertools.islice(self._prompts(SHORT_PROMPT), 16))
        long = next(self._prompts(LONG_PROMPT))
        return {
            "decode": self._digest(short[:1], 16, None),
            "prefill": self._digest([long], 1, None),
            "batch": self._digest(short, 4, None),
            "lookahead": self._digest(self.edits[:1], 16, LookaheadConfig(2, 3, 2)),
        }

    def _digest(self, prompts: list[dict], max_tokens: int, lookahead: LookaheadConfig | None) -> str:
        digest = hashlib.sha256()
        for result in self.llm.generate(prompts, greedy(max_tokens, lookahead=lookahead, output_logits=True)):
            digest.update(result.outputs[0].logits.cpu().numpy().tobytes())
        return digest.hexdigest()

    def _prompts(self, length: int) -> Iterator[dict]:
        rng = random.Random(0)
        while True:
            start = rng.randrange(len(self.text) - length)
            yield {"prompt_token_ids": self.text[start : start + length]}

    def _decode(self, prompts: list[dict], turn_tokens: int, lookahead: str | None) -> Turns:
        params = greedy(1 + TURNS_OF_A_REQUEST * turn_tokens, lookahead=lookahead)
        streams = [self.llm.stream(prompt, params) for prompt in prompts]
        try:
            for stream in streams:
                next(stream)  # the prefill
            decoded = 0
            for turn in range(1, TURNS_OF_A_REQUEST + 1):
                before, start = decoded, time.perf_counter()
                while decoded < turn * turn_tokens * len(streams):
                    decoded += sum(len(next(stream).token_ids) for stream in streams)
                yield decoded - before, time.perf_counter() - start
        finally:
            for stream in streams:
                stream.close()


def main() -> None:
    workloads = turns = None
    for command, *arguments in map(json.loads, sys.stdin):
        answer = None  # also to "ready", which only waits for the imports
        if command == "load":
            model, options, rows = arguments
            workloads = Workloads(LLM(model, enable_prefix_caching=False, **options), rows)
            answer = workloads.llm.backend
        elif command == "begin":
            turns = getattr(workloads, arguments[0])()
        elif command == "turn":
            answer = next(turns)
        elif command == "end":
            turns.close()
        elif command == "digests":
            answer = workloads.digests()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
