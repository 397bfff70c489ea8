"""Print messages, detection results and tables for the commands.

Results go to standard output. Errors, notes and progress go to standard error, so that they do not
mix with results that are piped to another program.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from npyolox._base.outputs import name_file_in_errors
from npyolox.errors import sanitize_message

if TYPE_CHECKING:
    from npyolox.detections import Detections
    from npyolox.io.results.writers import Record

# When printing raises an `OSError`, one of these texts is stored as the error's `filename`, so that
# `npyolox.cli.main` can tell which stream failed.
STDOUT_NAME = "standard output"
STDERR_NAME = "standard error"

# This wide space is common in Chinese and Japanese names. It is harmless in a terminal, although
# str.isprintable rejects it.
_IDEOGRAPHIC_SPACE = "\u3000"


def escape_unprintable(text: str) -> str:
    """Replace each unprintable character by its Python escape sequence.

    File names and class names may contain line breaks or terminal control codes, which would
    corrupt the output if they were printed unchanged.
    """
    return "".join(_escape_character(character) for character in text)


def _escape_character(character: str) -> str:
    if character.isprintable() or character == _IDEOGRAPHIC_SPACE:
        return character
    return character.encode("unicode_escape").decode("ascii")


def print_message(message: str) -> None:
    """Print a message to standard error as one line of limited length.

    If the message quotes a network address, such as a camera's, any password in it is removed.
    """
    with name_file_in_errors(STDERR_NAME):
        print(sanitize_message(escape_unprintable(message)), file=sys.stderr)


def print_results(
    results: Iterable[Detections],
    format_lines: Callable[[Iterable[Record]], Iterable[str]] | None,
) -> None:
    """Print the result for each image as soon as it is available.

    Args:
        results: The detections of each photo or video frame.
        format_lines: A function that converts the results, given as `Detections.to_dict` records,
            to the lines of a format such as CSV. If no function is given, a short summary of each
            result is printed instead.
    """
    if format_lines is None:
        lines: Iterable[str] = (_format_summary_line(detections) for detections in results)
    else:
        lines = format_lines(detections.to_dict() for detections in results)
    for line in lines:
        print(line, end="", flush=True)


def _format_summary_line(detections: Detections) -> str:
    """Return a line that names the image and says which objects were detected in it."""
    image_name = str(detections.source)
    if detections.frame is not None:
        image_name += f" frame {detections.frame}"
    if detections.time:  # Only a frame from a live source, such as a camera, has a time.
        local_time = detections.time.astimezone()
        image_name += f" at {local_time:%H:%M:%S}"
    return escape_unprintable(f"{image_name}: {detections.summary()}") + "\n"


def print_table(rows: Iterable[Sequence[object]], left_aligned_columns: int = 1) -> None:
    """Print rows in aligned columns.

    Args:
        rows: The rows, including any header. All rows must have the same number of cells.
        left_aligned_columns: How many of the first columns are aligned to the left. The remaining
            columns are aligned to the right, which suits numbers.
    """
    text_rows = [[escape_unprintable(str(cell)) for cell in row] for row in rows]
    columns = zip(*text_rows, strict=True)
    column_widths = [max(len(cell) for cell in column) for column in columns]
    for row in text_rows:
        padded_cells = []
        for column_index, cell in enumerate(row):
            width = column_widths[column_index]
            if column_index < left_aligned_columns:
                padded_cells.append(cell.ljust(width))
            else:
                padded_cells.append(cell.rjust(width))
        print("  ".join(padded_cells).rstrip())
