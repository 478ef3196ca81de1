"""The one look of progress bars. They go to stderr, and only if it is a terminal."""

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn


def progress_bar(*counters: ProgressColumn, shown: bool = True) -> Progress:
    console = Console(stderr=True)
    console.quiet = not (shown and console.is_terminal)  # older rich ends a disabled bar with a blank line
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        *counters,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=console.quiet,
    )
