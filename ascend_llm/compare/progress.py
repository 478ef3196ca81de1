"""Progress through a model's parts."""

from collections.abc import Iterator

from rich.progress import MofNCompleteColumn

from ascend_llm.compare.stages import Part
from ascend_llm.util.progress import progress_bar


def with_progress(parts: list[Part], verb: str) -> Iterator[Part]:
    with progress_bar(MofNCompleteColumn()) as bar:
        yield from parts if bar.disable else bar.track(parts, description=verb)
