"""Progress through the layers: a bar on a terminal, and a few lines in a log."""

import logging
from collections.abc import Iterator

from rich.progress import MofNCompleteColumn

from ascend_llm.util.progress import progress_bar

logger = logging.getLogger(__name__)

LINES = 4


def each_layer(verb: str, layers: int) -> Iterator[int]:
    with progress_bar(MofNCompleteColumn()) as bar:
        task = bar.add_task(verb, total=layers)
        for index in range(layers):
            if bar.disable and index % -(-layers // LINES) == 0:
                logger.info("%s layer %d of %d.", verb, index + 1, layers)
            yield index
            bar.advance(task)
