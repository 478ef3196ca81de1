"""Turns a request's settings into its rules."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ascend_llm.checkpoint.text.prompts import PromptBuilder
from ascend_llm.checkpoint.text.reasoning import ReasoningSplitter
from ascend_llm.engine.constraints.compiler import GrammarCompiler
from ascend_llm.engine.constraints.constraint import Rules
from ascend_llm.engine.constraints.grammar import Reasoning, answer_grammar, constrains_calls
from ascend_llm.engine.params import SamplingParams
from ascend_llm.errors import InvalidInputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class RuleMaker:
    """Any thread may call it."""

    def __init__(self, prompt_builder: PromptBuilder, vocab_size: int) -> None:
        tokenizer, end_tokens = prompt_builder.tokenizer, prompt_builder.end_tokens
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self._vocab_size = vocab_size
        self._compiler = GrammarCompiler(tokenizer, vocab_size, end_tokens) if tokenizer else None

    def warm_up(self) -> None:
        """Reading the vocabulary holds the GIL, and so would delay running requests."""
        if self._compiler and self._end_tokens:
            self._compiler.vocabulary()

    def rules(self, prompt: Mapping[str, Any], params: SamplingParams) -> Rules | None:
        """None for a request that may draw any token."""
        grammar = self._grammar(prompt, params)
        if not (grammar or params.min_tokens or params.allowed_token_ids or params.bad_words):
            return None
        # After a complete grammar only an end token can come, so it ends the answer even with ignore_eos.
        model_ends = self._end_tokens if grammar or not params.ignore_eos else ()
        ends = frozenset(params.stop_token_ids or ()).union(model_ends)
        return Rules(
            self._vocab_size,
            ends,
            params.min_tokens,
            params.allowed_token_ids,
            self._bad_words(params),
            grammar,
        )

    def _grammar(
        self, prompt: Mapping[str, Any], params: SamplingParams
    ) -> "tuple[LLMatcher, LLTokenizer] | None":
        structure, tools = params.structured_outputs, prompt.get("tool_use")
        if structure is None and not (tools and constrains_calls(tools)):
            return None
        if self._compiler is None:
            raise _needs_tokenizer("structured_outputs")
        reasoning: Reasoning = "optional" if prompt.get("may_reason") else "none"
        if ReasoningSplitter(prompt.get("answer_prefix") or "").in_reasoning:
            reasoning = "open"
        grammar = answer_grammar(structure, tools, reasoning)
        matcher = self._compiler.compile(grammar, "structured_outputs" if structure else "tools")
        return matcher, self._compiler.vocabulary()

    def _bad_words(self, params: SamplingParams) -> list[list[int]]:
        """Each as it is spelled at the start of a text, and after a space."""
        if not params.bad_words:
            return []
        if self._tokenizer is None:
            raise _needs_tokenizer("bad_words")
        spellings = (space + word.lstrip() for word in params.bad_words for space in ("", " "))
        encoded = (self._tokenizer.encode(spelling, add_special_tokens=False) for spelling in spellings)
        return [tokens for tokens in encoded if tokens and max(tokens) < self._vocab_size]


def _needs_tokenizer(name: str) -> InvalidInputError:
    return InvalidInputError(f"{name} needs the tokenizer. Drop skip_tokenizer_init.", argument=name)
