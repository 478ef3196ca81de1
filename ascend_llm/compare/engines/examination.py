"""Asks an engine, scores its answers, and judges them."""

import os
import random
import shlex
from collections.abc import Sequence

import torch

from ascend_llm.checkpoint.generation import GenerationDefaults
from ascend_llm.checkpoint.text.prompts import PromptBuilder
from ascend_llm.compare.engines.conditions import ConditionJudge
from ascend_llm.compare.engines.probes import DEFAULT_LENGTH, DRAWS, SHORTEST_LENGTH, Exchange, Prober
from ascend_llm.compare.engines.scoring import score
from ascend_llm.compare.engines.subject import Subject
from ascend_llm.compare.judge.rounding import Precision
from ascend_llm.compare.report.results import Findings
from ascend_llm.compare.run.prompts import Prompt, has_tokenizer
from ascend_llm.errors import InvalidInputError, check_integer
from ascend_llm.models.stored import StoredModel

ROOM = DRAWS + 8  # for the new tokens, in the context


class Examination:
    """Making one reads no weights."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        stored: StoredModel,
        prompt: Prompt,
        length: int | None,
        seed: int | None,
    ) -> None:
        self.name, self._stored, folder = os.fspath(name), stored, stored.source.folder
        self._length = None if length is None else check_integer("length", length, SHORTEST_LENGTH)
        # New prompts each time, or a server's prefix cache would hold those of the last comparison.
        self._seed = random.getrandbits(30) if seed is None else check_integer("seed", seed, 0)
        self._prompt = prompt.checked_ids(stored) if prompt.given else None
        defaults = GenerationDefaults.read(folder, stored.text_fields)
        self.builder = PromptBuilder(
            folder, defaults, stored.family.chat_format, with_tokenizer=has_tokenizer(folder)
        )

    def ask(self, subject: Subject) -> list[Exchange]:
        config = self._stored.config
        most = min(subject.context_length, config.max_positions) - ROOM
        length = self._length or min(DEFAULT_LENGTH, most)
        if not SHORTEST_LENGTH <= max(length, len(self._prompt or ())) <= most:
            raise InvalidInputError(
                f"The context leaves room for prompts of {most} tokens. Use shorter ones."
            )
        self._stored.check()
        return Prober(subject, self.builder, config.vocab_size, self._seed).run(length, self._prompt)

    def judge(
        self, subject: Subject, exchanges: Sequence[Exchange], dtype: torch.dtype, *, allows_loss: bool
    ) -> Findings:
        rounding = str(dtype).removeprefix("torch.")
        reference = f"our reference backend, float32, with limits for {rounding}"
        findings = Findings(
            self.name, subject.description, reference, subject.facts | {"seed": self._seed}, None
        )
        findings.notes = [*subject.notes, f"--seed {self._seed} sends the same prompts again."]
        if not any(exchange.reply.tokens for exchange in exchanges):
            raise InvalidInputError(
                "The engine returned no tokens with logprobs. Check that it runs this model."
            )
        rows = score(self._stored, exchanges, Precision(dtype))
        ConditionJudge(findings, subject, rows, self._spell).judge(exchanges, allows_loss=allows_loss)
        assert findings.sensitivity is not None
        longest, model = max(row.position for row in rows), shlex.quote(self.name)
        sharper = f"`ascend-llm compare {model}{' --dump DIR' if subject.tokenizes else ''}`"
        findings.sensitivity.to_see_more = (
            f"{sharper} sees smaller errors, in each operator. For positions past {longest}, raise --length."
        )
        return findings

    def _spell(self, token: int) -> str:
        tokenizer = self.builder.tokenizer
        return (
            repr(tokenizer.token_bytes(token).decode(errors="backslashreplace"))
            if tokenizer
            else f"<{token}>"
        )
