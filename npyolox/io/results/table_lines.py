"""Turn delimited text, or a list of JSON items, into the lines and cells of a table.

For text, this module finds the delimiter, and skips empty lines and any title above the header. The
module `table` then parses the cells into detections.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from npyolox.errors import InputError
from npyolox.io.results.rows import ROW_COLUMN_NAMES
from npyolox.io.results.table_columns import find_known_columns, normalize_column_name
from npyolox.io.results.table_numbers import count_numbers

# When two delimiters fit equally well, the earlier one is used. The semicolon precedes the comma
# because a file with semicolons may also contain decimal commas.
_DELIMITERS = (";", "\t", "|", ",", " ")

# The delimiter is found from the start of the text alone, so that a long file is split only once.
# Both limits are chosen, not measured.
_SAMPLE_CHARACTERS = 5000
_SAMPLE_LINES = 50

# A line that reaches either of these limits is part of the table, and not a title. The limits are
# chosen, not measured.
_MIN_NUMBERS_IN_DATA_LINE = 3
_MIN_KNOWN_COLUMNS_IN_HEADER = 2

# A JSON object may hold a box as a list of four numbers, under one of these keys. Each key maps to
# the column names that the four numbers get in the table.
_COLUMNS_OF_JSON_BOX = {
    "box": ("x1", "y1", "x2", "y2"),
    "bbox": ("x1", "y1", "x2", "y2"),
    "xyxy": ("x1", "y1", "x2", "y2"),
    "rect": ("x1", "y1", "x2", "y2"),
    "boundingbox": ("x1", "y1", "x2", "y2"),
    "ltwh": ("left", "top", "width", "height"),
    "tlwh": ("left", "top", "width", "height"),
    "cxcywh": ("cx", "cy", "width", "height"),
    "xywh": ("x", "y", "width", "height"),
}


class TableLine(NamedTuple):
    """A header or a data line. ``number`` is its line or JSON item number, starting at 1."""

    number: int
    cells: list[str]


def lines_from_text(text: str, path: Path) -> Iterator[TableLine]:
    """Return the non-empty lines of a delimited text, starting at the header or first data line."""
    lines = _split_lines(text, _find_delimiter(text))
    has_skipped_lines = False
    for line in lines:
        if _is_header_or_data(line):
            return itertools.chain([line], lines)
        has_skipped_lines = True
    if has_skipped_lines:
        raise InputError(
            f"{path}: no table was found; expected the columns {','.join(ROW_COLUMN_NAMES)}"
        )
    return iter([])


def lines_from_items(items: list[Any], path: Path) -> Iterator[TableLine]:
    """Yield a table line for each item, where the items are either all lists or all objects.

    For objects, a header comes first. The header holds every key that occurs in any object.
    """
    if all(isinstance(item, list) for item in items):
        for number, item in enumerate(items, 1):
            yield TableLine(number, [str(value) for value in item])
        return

    flat_objects = [
        _flatten_object(item, f"{path}, entry {number}") for number, item in enumerate(items, 1)
    ]
    header = list(dict.fromkeys(key for flat_object in flat_objects for key in flat_object))
    yield TableLine(1, header)
    for number, flat_object in enumerate(flat_objects, 1):
        yield TableLine(number, [str(flat_object.get(key, "")) for key in header])


def _find_delimiter(text: str) -> str:
    """Return the delimiter that makes the most lines look like a header or like data."""
    sample = text[:_SAMPLE_CHARACTERS]

    def count_table_lines(delimiter: str) -> int:
        lines = itertools.islice(_split_lines(sample, delimiter), _SAMPLE_LINES)
        return sum(_is_header_or_data(line) for line in lines)

    return max(_DELIMITERS, key=count_table_lines)


def _is_header_or_data(line: TableLine) -> bool:
    if count_numbers(line.cells) >= _MIN_NUMBERS_IN_DATA_LINE:
        return True
    return len(find_known_columns(line.cells)) >= _MIN_KNOWN_COLUMNS_IN_HEADER


def _split_lines(text: str, delimiter: str) -> Iterator[TableLine]:
    """Yield each line that has a non-empty cell, with the spaces around its cells removed."""
    # Unlike str.splitlines, this does not hold a second copy of the whole text in memory.
    text_lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    reader = csv.reader(text_lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if delimiter == " ":  # Consecutive spaces count as one delimiter.
                cells = [cell for cell in cells if cell]
            if any(cells):
                yield TableLine(reader.line_num, cells)
    except csv.Error:
        # Yield a placeholder line instead of raising, because `_find_delimiter` also tries wrong
        # delimiters. If the error occurs with the right delimiter, the row parser in `table`
        # rejects the placeholder for having only one cell, and reports its line number.
        yield TableLine(reader.line_num, ["unreadable"])


def _flatten_object(item: Any, location: str) -> dict[str, Any]:
    """Move the keys of nested objects to the top level, and expand a box list into four keys."""
    if not isinstance(item, dict):
        raise InputError(f"{location}: expected an object with a box, a score and a class")
    flat_object = {}
    for key, value in item.items():
        is_list_of_four = isinstance(value, list) and len(value) == 4
        if isinstance(value, dict):
            flat_object.update(_flatten_object(value, location))
        elif is_list_of_four and normalize_column_name(key) in _COLUMNS_OF_JSON_BOX:
            column_names = _COLUMNS_OF_JSON_BOX[normalize_column_name(key)]
            flat_object.update(zip(column_names, value, strict=True))
        else:
            flat_object[key] = value
    return flat_object
