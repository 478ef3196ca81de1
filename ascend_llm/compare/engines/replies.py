"""Reads tokens and logprobs from the forms in which servers return them."""

import math
import re
from functools import cached_property
from typing import Any

import msgspec

from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.compare.engines.subject import Logprobs, Reply, Request
from ascend_llm.errors import InvalidInputError


class Entry(msgspec.Struct):
    """A token as chat completions have it. llama.cpp uses this form for both routes, and adds the id."""

    logprob: float | None = None  # JSON has null for NaN
    token: str = ""
    id: int | None = None
    bytes: list[int] | None = None
    top_logprobs: "list[Entry] | None" = None


class Scores(msgspec.Struct):
    content: list[Entry] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def entries(self) -> list[Entry]:
        tokens = self.tokens or []
        listed = self.top_logprobs or [None] * len(tokens)
        return self.content or [
            Entry(logprob, token, top_logprobs=[Entry(value, name) for name, value in (top or {}).items()])
            for token, logprob, top in zip(tokens, self.token_logprobs or [], listed, strict=True)
        ]


class Choice(msgspec.Struct):
    text: str | None = None
    logprobs: Scores | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, Entry] | None] | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Body(msgspec.Struct):
    choices: list[Choice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None


class ReplyReader:
    def __init__(self, url: str, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._url, self._tokenizer, self._vocab_size = url, tokenizer, vocab_size

    def read(self, given: Any, request: Request, *, echoed: bool) -> Reply:
        try:
            return self._read(msgspec.convert(given, Body), request, echoed)
        except (msgspec.ValidationError, ValueError, IndexError) as error:
            raise InvalidInputError(
                f"{self._url} gave a malformed reply: {error!s:.200}. It must be this model's OpenAI API."
            ) from None

    def _read(self, body: Body, request: Request, echoed: bool) -> Reply:
        if not body.choices:
            raise ValueError("it has no choices")
        choice, usage = body.choices[0], body.usage or Usage()
        ids = choice.prompt_token_ids or body.prompt_token_ids
        reply = Reply(
            request, [], [], [], tuple(map(self._checked, ids)) if ids else None, usage.prompt_tokens or None
        )
        entries, context = choice.logprobs.entries() if choice.logprobs else [], reply.context
        if echoed and len(entries) >= len(context) > request.max_tokens:
            scored = zip(entries[1 : len(context)], context[1:], strict=True)
            reply.prompt_logprobs = [self._logprobs(entry, token) for entry, token in scored]
            entries = entries[len(context) :]
        elif choice.prompt_logprobs and len(choice.prompt_logprobs) == len(context):
            reply.prompt_logprobs = [
                {self._checked(int(token)): _number(entry.logprob) for token, entry in (listed or {}).items()}
                for listed in choice.prompt_logprobs[1:]
            ]
            if not all(reply.prompt_logprobs):
                raise ValueError("some of its prompt_logprobs are empty")
        if len(entries) > request.max_tokens:
            raise ValueError(f"it has {len(entries)} tokens, and max_tokens was {request.max_tokens}")
        has_gaps = usage.completion_tokens not in (None, len(entries))
        given_ids = choice.token_ids if len(choice.token_ids or ()) == len(entries) else None
        for index, entry in enumerate(entries):
            token = self._checked(given_ids[index]) if given_ids else self._token(entry)
            # llama.cpp leaves out a token that ends within a character. What follows cannot be scored.
            if token is None or (has_gaps and not self._is_whole_text(token)):
                break
            if not (given_ids or echoed or self._fits_text(entry, [*reply.tokens, token], choice.text)):
                break
            reply.tokens.append(token)
            reply.logprobs.append(self._logprobs(entry, token))
        return reply

    def _logprobs(self, entry: Entry, token: int) -> Logprobs:
        """The other tokens' names are trusted only if this one's is right."""
        others = (entry.top_logprobs or []) if self._token(entry) == token else []
        found = {own: _number(other.logprob) for other in others if (own := self._token(other)) is not None}
        return found | {token: _number(entry.logprob)}

    def _token(self, entry: Entry) -> int | None:
        if entry.id is not None:
            return self._checked(entry.id)
        if found := re.fullmatch("token_id:([0-9]{1,9})", entry.token):
            return self._checked(int(found[1]))
        if entry.bytes:
            spelling = bytes(entry.bytes)
        elif re.fullmatch(r"bytes:(\\x[0-9a-f]{2})+", entry.token):
            spelling = bytes.fromhex(entry.token.removeprefix("bytes:").replace("\\x", ""))
        else:
            spelling = entry.token.encode(errors="ignore")
        # That character stands for any part of another.
        return None if not spelling or "\ufffd".encode() in spelling else self._by_spelling.get(spelling)

    def _fits_text(self, entry: Entry, tokens: list[int], text: str | None) -> bool:
        """A name alone may have lost its leading space, and so be another token's."""
        if entry.id is not None or entry.token.startswith("token_id:") or text is None or not self._tokenizer:
            return True
        return text.lstrip().startswith(self._tokenizer.decode(tokens).rstrip("\ufffd").lstrip())

    def _is_whole_text(self, token: int) -> bool:
        return self._tokenizer is None or "\ufffd" not in self._tokenizer.token_bytes(token).decode(
            errors="replace"
        )

    def _checked(self, token: int) -> int:
        if not 0 <= token < self._vocab_size:
            raise ValueError(f"it has the token id {token}, and the vocabulary has {self._vocab_size}")
        return token

    @cached_property
    def _by_spelling(self) -> dict[bytes, int]:
        """Where a byte has a token of its own beside the usual one, the usual one comes later."""
        spellings = self._tokenizer.all_token_bytes(self._vocab_size) if self._tokenizer else []
        return {spelling: token for token, spelling in enumerate(spellings)}


def _number(logprob: float | None) -> float:
    return math.nan if logprob is None else logprob
