"""Compiles grammars against a model's vocabulary. It is the only place that builds llguidance's matchers."""

import functools
import threading
from collections.abc import Collection

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.engine.constraints.limits import LIMITS, cost_problem, describe
from ascend_llm.engine.detokenizer import CHAT_TAGS
from ascend_llm.errors import InvalidInputError

KEPT_GRAMMARS = 32


class GrammarCompiler:
    """Any thread may call it. llguidance compiles without the GIL, so steps go on meanwhile."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._make_vocabulary = functools.partial(_Vocabulary, tokenizer, vocab_size, end_tokens)
        self._vocabulary: _Vocabulary | None = None
        self._lock = threading.Lock()
        self._compiled: dict[str, LLMatcher] = {}  # the least recently used first

    def vocabulary(self) -> LLTokenizer:
        """It is built at first use, which takes a second or two."""
        with self._lock:
            self._vocabulary = self._vocabulary or self._make_vocabulary()
            return self._vocabulary.guide

    def compile(self, grammar: str, argument: str) -> LLMatcher:
        """The result is shared, so copy it before use. `argument` is the one to blame."""
        matcher = self._compiled.get(grammar) or self._new_matcher(grammar, argument)
        with self._lock:
            self._compiled.pop(grammar, None)
            self._compiled[grammar] = matcher
            if len(self._compiled) > KEPT_GRAMMARS:
                del self._compiled[next(iter(self._compiled))]
        return matcher

    def _new_matcher(self, grammar: str, argument: str) -> LLMatcher:
        """Takes one token and takes it back, because some faults show only then."""
        problem = cost_problem(grammar)
        if problem is None:
            matcher = LLMatcher(self.vocabulary(), grammar, log_level=0, limits=LIMITS)
            allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            copy = matcher.deep_copy()
            if copy.consume_token(int(allowed.argmax())) and copy.rollback(1):
                return matcher
            problem = describe(copy.get_error())
        message = f"The schema or grammar cannot be enforced: {problem} Change or drop that part."
        raise InvalidInputError(message, argument=argument)


class _Vocabulary:
    """In the form that llguidance reads. Tags that a chat shows count as text, even if they are special."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        ends = sorted(token for token in end_tokens if token < vocab_size)
        if not ends:
            raise InvalidInputError(
                "A grammar needs an end token. Add eos_token_id to generation_config.json."
            )
        self._tokenizer, self.eos_token_id = tokenizer, ends[0]
        spellings, tags = tokenizer.all_token_bytes(vocab_size), {tag.encode() for tag in CHAT_TAGS}
        self._special = {
            token
            for token, spelling in enumerate(spellings)
            if token in ends or (spelling not in tags and tokenizer.is_skipped(token))
        }
        self.special_token_ids = sorted(self._special)
        self.tokens = [spelling or b"<unused>" for spelling in spellings]
        self.guide = LLTokenizer(TokenizerWrapper(self), eos_token=ends, slices=LLTokenizer.json_slices())

    def __call__(self, text: str) -> list[int]:
        """The model's usual tokens for text that a grammar forces, unless they would spell something else.
        A tokenizer may add a space, normalise the text, or find a special token's name in it."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        is_text = all(token < len(self.tokens) and token not in self._special for token in tokens)
        if is_text and b"".join(self.tokens[token] for token in tokens) == text.encode():
            return tokens
        return self.guide.greedy_tokenize(text)
