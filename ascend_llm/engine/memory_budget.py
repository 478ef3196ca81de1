"""Refuses, before any work, a request whose prompts and results would take too much of the host's memory."""

from dataclasses import dataclass

from ascend_llm.engine.params import SamplingParams
from ascend_llm.errors import InvalidInputError

# What Python's objects take, in bytes.
COMPLETION_BYTES = 2048
STOP_BYTES = 200  # each completion has its own matcher for each stop string
PROMPT_TOKEN_BYTES = 48
OUTPUT_TOKEN_BYTES = 80  # its id, its text and its offset
PROMPT_COPY_BYTES = 8  # each completion has its own list of the prompt's tokens
LOGPROB_BYTES = 256
LOGIT_BYTES = 8  # float32, in a row of its own and again in the result's tensor
MIB = 1 << 20


@dataclass
class MemoryBudget:
    """For the prompts of one call.

    A reply over HTTP repeats the prompt for each choice, and all of it has to fit at its longest. A Python
    call may hold a whole data set with a generous max_tokens, so there each prompt has to fit at its longest,
    but the sum counts only the tokens that are sure to come.
    """

    limit: int
    is_reply: bool = False
    prompt_bytes: int = 0  # of the prompts so far
    token_bytes: int = 0  # for each token that the last prompt generates
    _output_bytes: int = 0

    def add(self, characters: int, length: int, params: SamplingParams, room: int, vocab_size: int) -> int:
        """Counts a prompt of `length` tokens, and returns how many tokens each completion may generate.

        That is max_tokens, within the `room` that the context leaves. Without max_tokens, it is what fits.
        """
        completion_bytes = COMPLETION_BYTES + length * PROMPT_COPY_BYTES + len(params.stop or ()) * STOP_BYTES
        echo_bytes = characters + length * _logprob_bytes(params.prompt_logprobs, vocab_size)
        echoes = params.n if self.is_reply else 1
        self.prompt_bytes += length * PROMPT_TOKEN_BYTES + params.n * completion_bytes + echoes * echo_bytes
        self.prompt_bytes += PROMPT_TOKEN_BYTES * len(params.allowed_token_ids or ())
        self.prompt_bytes += params.n * STOP_BYTES * len(params.logit_bias or ())
        self.token_bytes = OUTPUT_TOKEN_BYTES + _logprob_bytes(params.logprobs, vocab_size)
        if params.output_logits:
            self.token_bytes += vocab_size * LOGIT_BYTES

        taken, step_bytes = self.prompt_bytes + self._output_bytes, params.n * self.token_bytes
        tokens_that_fit = max(1, (self.limit - taken) // step_bytes)
        tokens = min(room, params.max_tokens or tokens_that_fit)
        if taken + tokens * step_bytes > self.limit:
            raise self._refusal(taken + tokens * step_bytes, params)
        is_sure = self.is_reply or (params.ignore_eos and not params.stop and not params.stop_token_ids)
        self._output_bytes += step_bytes * (tokens if is_sure else 1)
        return tokens

    def _refusal(self, size: int, params: SamplingParams) -> InvalidInputError:
        origin = "--max-queue-bytes" if self.is_reply else "half of the memory that was free after loading"
        amounts = {
            "n": params.n > 1,
            "logprobs": params.logprobs is not None,
            "prompt_logprobs": params.prompt_logprobs is not None,
            "output_logits": params.output_logits,
            "max_tokens": params.max_tokens not in (None, 1),
            "stop": bool(params.stop),
        }
        names = [name for name, is_asked in amounts.items() if is_asked]
        advice = f", or ask for less in {', '.join(names)}" if names else ""
        return InvalidInputError(
            f"The prompts and their results could take {size / MIB:.1f} MiB, over the limit of "
            f"{self.limit / MIB:.1f} MiB ({origin}). Send fewer prompts at once{advice}.",
            argument=names[0] if names else None,
        )


def _logprob_bytes(top: int | None, vocab_size: int) -> int:
    """For one token: its own, those of the likeliest tokens, and the dict that holds them."""
    return 0 if top is None else (min(top, vocab_size) + 2) * LOGPROB_BYTES
