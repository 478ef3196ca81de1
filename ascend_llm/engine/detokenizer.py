"""Builds a completion's text token by token, and finds stop strings in it."""

from collections.abc import Sequence
from typing import NamedTuple

from ascend_llm.checkpoint.text.calls.formats import CALL_TAGS
from ascend_llm.checkpoint.text.reasoning import END_THINK, THINK, ReasoningSplitter
from ascend_llm.checkpoint.text.tokenizer import TokenDecoder, Tokenizer

# A chat shows these even where they are special tokens: without them its parts would run together.
CHAT_TAGS = CALL_TAGS | {THINK, END_THINK}


class StopMatch(NamedTuple):
    """The least one wins: the stop that is complete first, as it would be if each character were a token."""

    last: int  # the offset of its last character
    first: int
    stop: str


class StopMatcher:
    """Looks for one stop string in text that arrives in pieces."""

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.reads_reasoning = THINK in stop or END_THINK in stop  # it could never match in the answer
        self._partial = ""  # the longest ending of the text that the stop string begins with
        self.partial_offsets: list[int] = []

    def feed(self, piece: str, offsets: Sequence[int]) -> StopMatch | None:
        """`offsets` has the place in the completion's text of each character of `piece`."""
        stop = self.stop
        if not self._partial and stop[0] not in piece:
            return None
        text, offsets = self._partial + piece, [*self.partial_offsets, *offsets]
        start = text.find(stop)
        if start >= 0:
            return StopMatch(offsets[start + len(stop) - 1], offsets[start], stop)
        start = next(at for at in range(len(text) + 1) if stop.startswith(text[at:]))
        self._partial, self.partial_offsets = text[start:], offsets[start:]
        return None


class OutputText:
    """`answer_prefix` is None for a raw completion. In a chat, stop strings apply after the reasoning."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        skip_special: bool,
        answer_prefix: str | None = None,
        *,
        has_grammar: bool = False,
        keeps_stop: bool = False,
    ) -> None:
        self._shows_tags = has_grammar or answer_prefix is not None  # to a grammar they are text
        self._keeps_stop = keeps_stop
        self.finds_stops = True
        self._tokenizer = tokenizer
        self._decoder = TokenDecoder(tokenizer, prompt, skip_special)
        self._stops = [StopMatcher(stop) for stop in stops]
        self.reasoning = None if answer_prefix is None else ReasoningSplitter(answer_prefix)
        self.reasoning_tokens = 0  # with the one that closes it
        self.text = ""
        self._offsets: list[int] = []
        self._released = 0

    def add(self, token: int) -> str | None:
        """Returns the stop string that this token completes, if any. The text then ends before it."""
        self.reasoning_tokens += bool(self.reasoning and self.reasoning.in_reasoning)
        if self._decoder.skips(token):
            return self._add_skipped(token)
        leftover, piece = self._decoder.add(token)
        self._offsets.append(len(self.text) + len(leftover))
        return self._write(leftover + piece)

    def finish(self) -> str | None:
        """Writes what was waiting for more tokens. That can complete a stop string, too."""
        return self._write(self._decoder.flush(), final=True)

    def offset(self, index: int) -> int:
        """Where an output token's text starts. For an end token or one in a stop string, that is the end."""
        end = len(self.text)
        return min(self._offsets[index], end) if index < len(self._offsets) else end

    def release(self, *, final: bool) -> str:
        """The text since the last call, less an ending that may yet become a stop string."""
        end = len(self.text)
        if self._stops and not final:
            if self.reasoning:
                end -= self.reasoning.held_length
            end = min([end, *(stop.partial_offsets[0] for stop in self._stops if stop.partial_offsets)])
        start, self._released = self._released, end
        return self.text[start:end]

    def _add_skipped(self, token: int) -> str | None:
        """A special token has no text, but a stop string that holds its whole name still sees it."""
        name = self._tokenizer.decode_token(token)
        if self._shows_tags and name in CHAT_TAGS:
            leftover = self._decoder.flush()
            self._offsets.append(len(self.text) + len(leftover))
            return self._write(leftover + name)
        may_stop = self.finds_stops and not (self.reasoning and self.reasoning.in_reasoning)
        stops = [stop for stop in self._stops if name and name in stop.stop and may_stop]
        earlier_stop = self.finish() if stops else None
        self._offsets.append(len(self.text))
        return earlier_stop or self._cut([stop.feed(name, [len(self.text)] * len(name)) for stop in stops])

    def _write(self, piece: str, *, final: bool = False) -> str | None:
        self.text += piece
        answer = self.reasoning.feed(piece, final=final)[1] if self.reasoning else piece
        if not self._stops or not self.finds_stops:
            return None
        end, matches = len(self.text), []
        for stop in self._stops:
            seen = piece if stop.reads_reasoning else answer
            matches.append(stop.feed(seen, range(end - len(seen), end)))
        return self._cut(matches)

    def _cut(self, matches: list[StopMatch | None]) -> str | None:
        match = min(filter(None, matches), default=None)
        if match is None:
            return None
        self.text = self.text[: match.last + 1 if self._keeps_stop else match.first]
        return match.stop
