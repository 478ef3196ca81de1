"""Our own engine as the one under test, with its batches, graphs, drafts and sampler."""

from collections.abc import Sequence
from typing import Any

from ascend_llm.api.llm import LLM, engine_of
from ascend_llm.compare.engines.subject import TOP_LOGPROBS, Logprobs, Reply, Request, Subject
from ascend_llm.engine.outputs import RequestOutput, TokenLogprobs
from ascend_llm.engine.params import SamplingParams

NOT_FINITE = float("nan")


class OwnEngine(Subject):
    def __init__(self, llm: LLM, model: str, options: dict[str, Any]) -> None:
        self._llm, self._model, self._options = llm, model, options
        traits = engine_of(llm).executor.traits
        self.dtype = traits.dtype
        steps = "replayed steps" if traits.replays else "eager steps"
        self.description = f"our engine, {traits.backend} backend on {traits.device}, {traits.dtype}, {steps}"
        self.facts, self.context_length, self.notes = dict(traits.description), llm.max_model_len, []

    def send(self, requests: Sequence[Request]) -> list[Reply]:
        prompts = [{"prompt_token_ids": list(request.prompt)} for request in requests]
        results = self._llm.generate(prompts, [SamplingParams(**_params(request)) for request in requests])
        return list(map(_reply, requests, results))

    def reproduce(self, rounds: Sequence[Sequence[Request]]) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items())
        lines = ["from ascend_llm import *", f"llm = LLM({self._model!r}{options})"]
        for requests in rounds:
            prompts = [{"prompt_token_ids": list(request.prompt)} for request in requests]
            lines.append(f"results = llm.generate({prompts}, SamplingParams(**{_params(requests[0])}))")
        return "\n".join([*lines, "print(*(result.outputs[0] for result in results), sep='\\n')"])


def _params(request: Request) -> dict[str, Any]:
    drawing = {"temperature": request.temperature, "top_p": request.top_p, "seed": request.seed}
    scores = {"logprobs": TOP_LOGPROBS, "prompt_logprobs": TOP_LOGPROBS if request.scores_prompt else None}
    return {"max_tokens": request.max_tokens, "ignore_eos": True, **drawing, **scores}


def _reply(request: Request, result: RequestOutput) -> Reply:
    output = result.outputs[0]
    reply = Reply(request, list(output.token_ids), list(map(_plain, output.logprobs or ())))
    reply.prompt_logprobs = [_plain(each) for each in result.prompt_logprobs or () if each]
    if output.finish_reason == "error":  # its logits were not finite
        reply.tokens.append(0)
        reply.logprobs.append({0: NOT_FINITE})
    return reply


def _plain(logprobs: TokenLogprobs) -> Logprobs:
    return {token: entry.logprob for token, entry in logprobs.items()}
