"""Builds a completion's text token by token, and finds stop strings in it."""

from collections.abc import Mapping, Sequence

from ascend_llm.checkpoint.text.tokenizer import Tokenizer

INCOMPLETE = "\ufffd"  # what the bytes of half a character decode to
CONTEXT_TOKENS = 4  # a UTF-8 character has at most four bytes


class OutputText:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str], skip_special: bool
    ) -> None:
        self._tokenizer, self._stops, self._skip_special = tokenizer, stops, skip_special
        self._longest_stop = max(map(len, stops), default=0)
        self.text = ""
        self.tags: Mapping[int, str] = {}  # skipped special tokens that are to be written all the same
        self._released = 0
        # A token's text can depend on the one before (a leading space), so tokens are decoded in a window.
        # Its first `_settled` tokens are only context, and `_seen` of its characters are already counted.
        self._window = list(prompt[-CONTEXT_TOKENS:])
        if self._decode().endswith(INCOMPLETE):
            self._window = []
        self._settled, self._seen = len(self._window), len(self._decode())

    def add(self, token: int) -> str | None:
        """Returns the stop string that this token completes, if any. The text then ends before it."""
        self._window.append(token)
        decoded = self._decode()
        whole = decoded.rstrip(INCOMPLETE)
        fresh = whole[self._seen :]
        self._seen += len(fresh)
        if fresh and whole == decoded:
            del self._window[: self._settled]
            self._settled, self._seen = len(self._window), len(self._decode())

        start = max(0, len(self.text) - self._longest_stop + 1)
        self.text += fresh + self.tags.get(token, "")
        # The stop that is complete first wins, as it would if each character were a token.
        found = [
            (at + len(stop), at, stop) for stop in self._stops if (at := self.text.find(stop, start)) >= 0
        ]
        if not found:
            return None
        _, at, stop = min(found)
        self.text = self.text[:at]
        return stop

    def release(self, *, final: bool) -> str:
        """The text since the last call, less an ending that may yet become a stop string."""
        end = len(self.text)
        if not final:
            starts = range(max(self._released, end - self._longest_stop + 1), end)
            end = next(
                (at for at in starts if any(stop.startswith(self.text[at:]) for stop in self._stops)), end
            )
        start, self._released = self._released, end
        return self.text[start:end]

    def _decode(self) -> str:
        return self._tokenizer.decode(self._window, skip_special_tokens=self._skip_special)
