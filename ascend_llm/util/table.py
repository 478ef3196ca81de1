"""Plain-text tables."""

from collections.abc import Callable, Sequence


def table(rows: Sequence[Sequence[object]], align: Callable[[str, int], str] = str.ljust) -> str:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(align, row, widths)).rstrip() for row in cells)
