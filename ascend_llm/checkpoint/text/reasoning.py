"""Finds where a model's reasoning ends and its answer begins, in text that arrives in pieces."""

from typing import Literal

from ascend_llm.errors import InvalidInputError, quote

THINK, END_THINK = "<think>", "</think>"
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def effort_variables(effort: object) -> dict[str, object]:
    """What OpenAI's reasoning_effort means to a chat template. Most have only a switch."""
    if effort is None:
        return {}
    if effort not in EFFORTS:
        message = f"reasoning_effort must be one of {', '.join(EFFORTS)}; got {quote(effort)}."
        raise InvalidInputError(message, argument="reasoning_effort")
    return {"reasoning_effort": effort, "enable_thinking": effort not in ("none", "minimal")}


class TagScanner:
    """Holds back white space and half-written tags until the next pieces show what they belong to."""

    def __init__(self) -> None:
        self.space = ""  # kept apart from `unread`, so that a long run of it is read only once
        self.unread = ""

    def skip_space(self) -> None:
        stripped = self.unread.lstrip()
        self.space += self.unread.removesuffix(stripped)
        self.unread = stripped

    def take_space(self) -> str:
        space, self.space = self.space, ""
        return space

    def take_all(self) -> str:
        unread, self.unread = self.unread, ""
        return self.take_space() + unread

    def take_until(self, tag: str, final: bool) -> tuple[str, bool]:
        """The text that is surely before `tag`, and whether the tag has come. Its white space is held."""
        before, found, self.unread = self.unread.partition(tag)
        if not found:
            if final:
                return self.take_space() + before, False
            last = before.rfind(tag[0])
            if last >= 0 and tag.startswith(before[last:]):
                before, self.unread = before[:last], before[last:]
        words = before.rstrip()
        text = self.take_space() + words if words else ""
        self.space += before[len(words) :]
        return text, bool(found)


class ReasoningSplitter:
    """Reasoning can only come first, between <think> tags. How the text is cut into pieces never matters.

    The white space around the tags belongs to neither side, except for the answer's first indentation.
    `answer_prefix` is what the prompt already holds of the assistant's turn, such as "<think>".
    """

    def __init__(self, answer_prefix: str) -> None:
        self._scanner = TagScanner()
        self._place: Literal["start", "reasoning", "gap", "answer"] = "start"
        self.in_reasoning = False
        self.feed(answer_prefix, final=False)
        self._scanner.take_all()

    @property
    def held_length(self) -> int:
        """How many of the last characters have been given to neither side yet."""
        return len(self._scanner.space) + len(self._scanner.unread)

    def feed(self, text: str, *, final: bool) -> tuple[str, str]:
        """The new reasoning and the new answer. The answer runs up to the end of `text`."""
        if self._place == "answer":
            return "", text
        self._scanner.unread += text
        if self._place == "start":
            self._read_start(final)
        reasoning = self._read_reasoning(final) if self._place == "reasoning" else ""
        if self._place == "gap":
            self._read_gap()
        return reasoning, self._take_answer()

    def _read_start(self, final: bool) -> None:
        scanner = self._scanner
        scanner.skip_space()
        while scanner.unread.startswith(THINK):  # a model may repeat the tag that its prompt ends with
            self.in_reasoning = True
            scanner.unread = scanner.unread.removeprefix(THINK)
            scanner.skip_space()
        if self.in_reasoning:
            scanner.take_space()
        if final or not THINK.startswith(scanner.unread):
            self._place = "reasoning" if self.in_reasoning else "answer"

    def _read_reasoning(self, final: bool) -> str:
        reasoning, closed = self._scanner.take_until(END_THINK, final)
        if closed:
            self._scanner.take_space()
            self._place, self.in_reasoning = "gap", False
        return reasoning

    def _read_gap(self) -> None:
        self._scanner.skip_space()
        if self._scanner.unread:
            self._scanner.unread = strip_gap(self._scanner.take_all())
            self._place = "answer"

    def _take_answer(self) -> str:
        return self._scanner.take_all() if self._place == "answer" else ""


def strip_gap(text: str) -> str:
    """Removes the white space that follows a tag, but not the indentation of a new line."""
    words = text.lstrip()
    _, newline, indentation = text.removesuffix(words).rpartition("\n")
    return indentation + words if newline else words
