"""Text for people."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from npyolox.errors import sanitize_message

if TYPE_CHECKING:
    from npyolox.detections import Detections


def escape_unprintable(text: str) -> str:
    """Escape what would break a line or drive a terminal. File names may hold anything."""
    return "".join(c if c.isprintable() or c == "\u3000" else ascii(c)[1:-1] for c in text)


def print_message(message: str) -> None:
    """Print one line to standard error."""
    print(sanitize_message(escape_unprintable(message)), file=sys.stderr)


def print_results(
    results: Iterable[Detections], lines: Callable[[Iterable[Any]], Iterable[str]] | None
) -> None:
    """Print each result as it comes: through ``lines``, which takes records, or else for people."""

    def line(found: Detections) -> str:
        frame = "" if found.frame is None else f" frame {found.frame}"
        time = f" at {found.time.astimezone():%H:%M:%S}" if found.time else ""
        return escape_unprintable(f"{found.source}{frame}{time}: {found.summary()}") + "\n"

    for text in lines(found.to_dict() for found in results) if lines else map(line, results):
        print(text, end="", flush=True)


def print_table(rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Print aligned columns: the first ``left`` of them to the left, the rest to the right."""
    cells = [[escape_unprintable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  ".join(padded).rstrip())
