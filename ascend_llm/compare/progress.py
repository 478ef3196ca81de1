"""A progress bar, on a terminal only."""

from collections.abc import Iterable

from rich.console import Console
from rich.progress import track

from ascend_llm.compare.stages import Part


def with_progress(parts: list[Part], verb: str) -> Iterable[Part]:
    console = Console(stderr=True)
    return track(parts, verb, console=console, transient=True) if console.is_terminal else parts
