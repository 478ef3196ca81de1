"""ascend-llm chat"""

import contextlib
import io
import re
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import typer

from ascend_llm.cli.opening import open_llm
from ascend_llm.cli.options import ENGINE_OPTIONS, SAMPLING_OPTIONS, Model, Options, with_options
from ascend_llm.cli.requests import RequestOptions, System, TemplateVariables, summary
from ascend_llm.cli.terminal import note, show
from ascend_llm.errors import GenerationError, InvalidInputError, PromptTooLongError

if TYPE_CHECKING:
    from ascend_llm import LLM

HELP = """\
/clear   forget the conversation
/undo    forget the last question and its answer
/exit    leave, as Ctrl-D does
Ctrl-C stops an answer. End a line with \\ to go on in the next."""


@with_options(sampling=SAMPLING_OPTIONS, engine=ENGINE_OPTIONS)
def chat(
    model: Model,
    *,
    system: System = None,
    chat_template_kwargs: TemplateVariables = None,
    sampling: Options,
    engine: Options,
) -> None:
    """Talk with a model in the terminal."""
    options = RequestOptions.parse(sampling, system, False, chat_template_kwargs)
    with open_llm(model, engine) as llm:
        if not llm.has_chat_template:
            raise InvalidInputError(
                f"{model} has no chat template. Use its chat release, or `ascend-llm generate --raw`."
            )
        conversation, interactive, failed = ChatSession(llm, options), sys.stdin.isatty(), False
        if interactive:
            _enable_line_editing()
            note("/help lists the commands. Ctrl-D leaves.")
        for text in _messages(interactive):
            command = text.strip()
            if command in ("/exit", "/quit"):
                break
            if command in ("/clear", "/undo"):
                conversation.history = [] if command == "/clear" else conversation.history[:-2]
                note(f"[turns kept: {len(conversation.history) // 2}]")
            elif re.fullmatch(r"/[a-z?]+", command):
                note(HELP if command in ("/help", "/?") else f"There is no command {command}.\n{HELP}")
            else:
                try:
                    conversation.answer(text, stoppable=interactive)
                except (InvalidInputError, GenerationError) as error:
                    note(f"error: {error}")
                    failed = True
        if failed and not interactive:
            raise typer.Exit(1)


class ChatSession:
    def __init__(self, llm: "LLM", options: RequestOptions) -> None:
        self._llm, self._options, self._params = llm, options, options.params(llm)
        self.history: list[dict[str, str]] = []  # questions and answers by turns

    def answer(self, text: str, *, stoppable: bool) -> None:
        """A stopped answer stays in the history as far as it was shown. A failed turn leaves no trace."""
        messages, prompt = self._fit([*self.history, {"role": "user", "content": text}])
        pieces: list[str] = []
        result = None
        with contextlib.closing(self._llm.stream(prompt, self._params)) as stream:
            dropped_turns = (len(self.history) + 1 - len(messages)) // 2
            if dropped_turns:
                note(f"[the context is full; oldest turns dropped: {dropped_turns}]")
            try:
                with _interrupts(pieces, stoppable) as interrupts:
                    for delta in stream:
                        pieces.append(delta.text)
                        show(delta.text)
                        result = delta.result
                        if interrupts:
                            break
            except KeyboardInterrupt:
                if not stoppable:
                    raise
            finally:
                show("\n")
        note(summary(result, self._llm.backend) if result else "[stopped]")
        if pieces:
            self.history = [*messages, {"role": "assistant", "content": "".join(pieces)}]

    def _fit(self, messages: list[dict[str, str]]) -> tuple[list[dict[str, str]], dict[str, Any]]:
        """The newest turns that leave room for an answer, and their prompt."""
        context = self._llm.max_model_len
        answer_room = min(self._params.max_tokens or context, max(1, context // 4))
        longest_prompt = context - answer_room
        while True:
            try:
                prompt = self._options.chat_prompt(self._llm, messages)
                if len(prompt["prompt_token_ids"]) <= longest_prompt or len(messages) == 1:
                    return messages, prompt
            except PromptTooLongError:  # too long even to be measured
                if len(messages) == 1:
                    raise
            messages = messages[2:]
            # After a drop the whole prompt is computed again, so make room for several turns at once.
            longest_prompt = (context - answer_room) * 3 // 4


@contextlib.contextmanager
def _interrupts(pieces: list[str], enabled: bool) -> Iterator[list[int]]:
    """Once tokens flow, the first Ctrl-C is only noted in the list that this yields.

    To raise it in the middle of a step would make the engine discard its cache.
    """
    noted: list[int] = []

    def handle(number: int, frame: object) -> None:
        if noted or not pieces or not enabled:
            raise KeyboardInterrupt
        noted.append(number)

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield noted
    finally:
        signal.signal(signal.SIGINT, previous)


def _enable_line_editing() -> None:
    with contextlib.suppress(ImportError):  # a Python built without it still has the terminal's own editing
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
            readline.parse_and_bind("tab: self-insert")


def _messages(interactive: bool) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # the tokenizer then refuses that one message
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else ">>> ") if interactive else "").lstrip("\ufeff").rstrip("\r")
        except EOFError:
            if interactive:
                note("")
            elif lines:
                yield "\n".join(lines)
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            lines = []
            note("\nCtrl-D or /exit leaves.")
            continue
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            text, lines = "\n".join(lines), []
            if text.strip():
                yield text
