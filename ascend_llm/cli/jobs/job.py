"""A batch job: many rows through one LLM, in bounded memory, resumable after a kill."""

import hashlib
import json
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from rich.progress import MofNCompleteColumn

from ascend_llm import LLM
from ascend_llm.api.llm import engine_of
from ascend_llm.cli.jobs.input import TOO_LONG, InputRow, JobInput
from ascend_llm.cli.jobs.output import JobOutput
from ascend_llm.cli.jobs.rows import copied_fields, describe_unknown, is_openai_row, start_row, unknown_keys
from ascend_llm.cli.options import Options
from ascend_llm.cli.requests import RequestOptions
from ascend_llm.cli.serve import check_server_extra
from ascend_llm.cli.terminal import note
from ascend_llm.errors import InvalidInputError
from ascend_llm.util.progress import progress_bar

# Rows begun and not yet written. Far more than run at once, so that the batch stays full behind a long row.
MIN_OPEN_ROWS, OPEN_ROWS_FOR_EACH_SEQUENCE = 1024, 16
MAX_OPEN_CHARACTERS = 1 << 25  # of those rows together
MAX_ECHO = 1 << 16  # characters of a failed row that its result repeats
MAX_ERROR_LENGTH = 1000  # a message may quote a value of any size
MAX_KEY_WARNINGS = 10
SECONDS_BETWEEN_NOTES = 10  # where there is no terminal for a bar

# Waits for a row's result, which has the count of its "new_tokens" too. Or else what is wrong with the row.
Begun = Callable[[], dict[str, Any]] | str


class Job:
    def __init__(
        self, model: str, engine: Options, options: RequestOptions, source: JobInput, output: JobOutput
    ) -> None:
        self._model, self._engine, self._options = model, engine, options
        self._source, self._output = source, output
        self._done = self._failed = self._tokens = 0
        # Results stay resumable only while this list means the same. The hardware may change between runs.
        self._settings = [
            os.path.realpath(model) if os.path.isdir(model) else model,
            engine.get("revision"),
            options.sampling,
            options.system,
            options.raw,
            options.template_variables,
            *([name, engine[name]] for name in ("tokenizer", "hf_overrides") if name in engine),
        ]

    def run(self, *, overwrite: bool) -> bool:
        """Returns whether every row has a result, those of earlier runs included."""
        total = self._count_rows()
        rows = iter(self._source)
        if not overwrite:
            self._skip_finished(rows)
        if self._done:
            note(f"{self._output.name} already has {self._done} of {total} rows.")
        if self._done < total:
            try:
                with LLM(self._model, **self._engine) as llm:
                    self._output.start()
                    self._generate(llm, rows, total)
            except KeyboardInterrupt:
                advice = ""
                if self._output.resumable:
                    command = "the same command, without --overwrite," if overwrite else "the same command"
                    advice = f" Run {command} to go on."
                note(f"Stopped after {self._done} of {total} rows.{advice}")
                raise
        self._source.check_unchanged()
        if self._done != total:  # some file systems are late to show that a file has changed
            raise InvalidInputError(
                f"{self._source.name} changed while the job ran: it had {total} rows, and then {self._done}. "
                "The results are kept. Check the file, and run the command again."
            )
        note(f"[{total} rows, {self._failed} failed; {self._tokens} new tokens]")
        return not self._failed

    def _count_rows(self) -> int:
        total, warned, has_openai_rows = 0, set[str](), False
        for row in self._source:
            total += 1
            if is_openai_row(row.value) and not has_openai_rows:
                has_openai_rows = True
                check_server_extra("A row in OpenAI's format")
            for key in unknown_keys(row.value):
                if key not in warned and len(warned) < MAX_KEY_WARNINGS:
                    warned.add(key)
                    note(f"warning: {self._source.name}, line {row.line}: {describe_unknown(key)}")
        if not total:
            raise InvalidInputError(f"{self._source.name} has no prompts. Put one on each line.")
        return total

    def _skip_finished(self, rows: Iterator[InputRow]) -> None:
        for record in self._output.finished():
            row = next(rows, None)
            if row is None:
                raise self._output.conflict(f"it has more rows than {self._source.name}")
            # Earlier releases read rows of any length, and hashed what cannot be read now.
            is_unverifiable = row.error == TOO_LONG and ("error" in record or "is_long" in record)
            if record["fingerprint"] != self._fingerprint(row) and not is_unverifiable:
                raise self._output.conflict(
                    f"its result for line {row.line} of {self._source.name} came from another prompt, "
                    "model or options"
                )
            self._done += 1
            self._failed += record.get("error") is not None

    def _fingerprint(self, row: InputRow) -> str:
        text = json.dumps([self._settings, row.value], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _generate(self, llm: LLM, rows: Iterator[InputRow], total: int) -> None:
        last_note = time.monotonic()
        # A bar would tear the results apart if they went to the same terminal.
        with progress_bar(MofNCompleteColumn(), shown=self._output.resumable or not os.isatty(1)) as bar:
            task = bar.add_task("Generating", total=total, completed=self._done)
            for row, begun in self._begun_ahead(llm, rows):
                self._finish(row, begun)
                bar.advance(task)
                if bar.disable and time.monotonic() - last_note >= SECONDS_BETWEEN_NOTES:
                    note(f"{self._done} of {total} rows")
                    last_note = time.monotonic()

    def _begun_ahead(self, llm: LLM, rows: Iterator[InputRow]) -> Iterator[tuple[InputRow, Begun]]:
        """Gives each row once the rows behind it, as many as may be open, have been begun too."""
        most = max(MIN_OPEN_ROWS, OPEN_ROWS_FOR_EACH_SEQUENCE * self._engine.get("max_num_seqs", 0))
        open_rows: deque[tuple[InputRow, Begun]] = deque()
        characters, stats = 0, engine_of(llm).stats
        for row in rows:
            open_rows.append((row, self._begin(llm, row)))
            characters += row.size
            # A row with a large n is many completions, each with its own copy of the prompt.
            while len(open_rows) >= most or characters > MAX_OPEN_CHARACTERS or stats().waiting > most:
                characters -= open_rows[0][0].size
                yield open_rows.popleft()
        while open_rows:
            yield open_rows.popleft()

    def _begin(self, llm: LLM, row: InputRow) -> Begun:
        if not row.error and is_openai_row(row.value):
            from ascend_llm.cli.jobs.openai_rows import start_openai_row  # it needs the server's packages

            return start_openai_row(llm, self._model, row.value, self._options)
        try:
            return row.error or start_row(llm, row.value, self._options)
        except InvalidInputError as error:
            return str(error)[:MAX_ERROR_LENGTH]

    def _finish(self, row: InputRow, begun: Begun) -> None:
        outcome: dict[str, Any] = {"error": begun} if isinstance(begun, str) else begun()
        self._tokens += outcome.pop("new_tokens", 0)
        error = outcome.get("error")
        place = {"index": self._done, "line": row.line, "fingerprint": self._fingerprint(row)}
        copied = {} if row.error else copied_fields(row.value)
        if error and row.size > MAX_ECHO:
            copied = {key: value for key, value in copied.items() if len(str(value)) <= MAX_ECHO}
        self._output.write(place | copied | outcome)
        self._done += 1
        if error:
            self._failed += 1
            message = error if isinstance(error, str) else error["message"]
            note(f"error: {self._source.name}, line {row.line}: {message}")
