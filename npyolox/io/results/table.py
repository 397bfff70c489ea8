"""Read a table with one detection in each line, for `readers.read_results`.

The table may be delimited text, as a C program prints it or a spreadsheet saves it, a list of JSON
items, or a tensor file. Reading has three steps:

1. `table_lines` splits the input into lines and cells.
2. `table_columns` works out which column holds which value.
3. This module parses each line into a result row, using `table_numbers` for the numbers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npyolox.conventions.class_names import normalize_class_name
from npyolox.errors import InputError
from npyolox.io.results.form import PortFormat, to_corners
from npyolox.io.results.megvii_rows import MEGVII_ROW_LENGTH, from_megvii_rows
from npyolox.io.results.rows import (
    BOX_COLUMNS,
    CLASS_ID_COLUMN,
    COMPUTED_CORNER_DECIMALS,
    ROW_LENGTH,
    ResultEntry,
)
from npyolox.io.results.table_columns import TableColumns, is_header, map_columns
from npyolox.io.results.table_decimals import DecimalMarkFinder
from npyolox.io.results.table_lines import TableLine, lines_from_items, lines_from_text
from npyolox.io.results.table_numbers import count_numbers, looks_like_number, parse_number
from npyolox.io.results.writers import unescape_formula
from npyolox.io.tensors import read_tensor

# Lines are parsed in batches, because a table that is split into cells needs many times the memory
# of its text. The batch size is chosen, not measured.
_LINES_PER_BATCH = 20_000

_NPY_HEADER_OF_OBJECTS = b"{'descr': '|O'"


def read_text_table(
    text: str, path: Path, form: PortFormat, class_names: Sequence[str] | None
) -> Iterator[ResultEntry]:
    """Return an entry for each detection in a CSV file or other delimited text.

    Args:
        text: The contents of the file.
        path: The file's path, for error messages.
        form: What the user stated about the columns and the box format with ``--form``.
        class_names: The model's class names. With them, a class may be given by name.
    """
    return _parse_table(lines_from_text(text, path), f"{path}, line", form, class_names)


def read_item_table(
    items: list[Any], path: Path, form: PortFormat, class_names: Sequence[str] | None
) -> Iterator[ResultEntry]:
    """Like `read_text_table`, for a list that has a dict or a list for each detection."""
    return _parse_table(lines_from_items(items, path), f"{path}, entry", form, class_names)


def read_tensor_table(
    path: Path, form: PortFormat, class_names: Sequence[str] | None
) -> Iterator[ResultEntry]:
    """Like `read_text_table`, for an ``.npy`` file or a file of raw float32 values."""
    if path.suffix.lower() == ".npy" and _NPY_HEADER_OF_OBJECTS in path.read_bytes():
        raise InputError(
            f"{path}: the file holds a Python object, such as the None that Megvii's postprocess "
            "returns for an image without detections; save np.empty((0, 7)) for such an image"
        )
    tensor = read_tensor(path)
    column_count = ROW_LENGTH
    if form.columns:
        column_count = len(form.columns.split(":"))
    elif tensor.ndim > 1 and tensor.shape[-1] == MEGVII_ROW_LENGTH:
        column_count = MEGVII_ROW_LENGTH
    has_partial_row = tensor.size % column_count != 0
    has_wrong_width = tensor.ndim > 1 and tensor.shape[-1] != column_count
    if has_partial_row or has_wrong_width:
        raise InputError(
            f"{path}: expected rows of {column_count} numbers, got shape {list(tensor.shape)}; "
            "name other columns with --form columns=..."
        )
    return read_item_table(tensor.reshape(-1, column_count).tolist(), path, form, class_names)


def _parse_table(
    lines: Iterator[TableLine],
    location_prefix: str,
    form: PortFormat,
    class_names: Sequence[str] | None,
) -> Iterator[ResultEntry]:
    """Yield an entry for each data line.

    Error messages start with ``location_prefix`` and the number of a line, as in "a.csv, line 3".
    """
    first_line = next(lines, None)
    if first_line is None:
        return
    first_location = f"{location_prefix} {first_line.number}"
    if not form.columns and _is_seven_numbers(first_line.cells):
        yield from _parse_megvii_table([first_line, *lines], location_prefix, form)
        return
    columns = map_columns(first_line.cells, form, first_location)
    parser = _TableRowParser(columns, class_names or (), location_prefix)

    data_lines: Iterator[TableLine]
    if is_header(first_line.cells):
        # The header occurs again wherever two files were joined.
        data_lines = (line for line in lines if line.cells != first_line.cells)
    else:
        data_lines = itertools.chain([first_line], lines)

    while batch := list(itertools.islice(data_lines, _LINES_PER_BATCH)):
        if any(_cell_text(line, columns.frame_index) for line in batch):
            raise InputError(
                f"{first_location}: the table holds video frames; give the results of still images"
            )
        rows = parser.parse_lines(batch)
        for line, row in zip(batch, rows, strict=True):
            yield _make_entry(line, row, columns)


def _is_seven_numbers(cells: list[str]) -> bool:
    """Return whether a line consists of seven numbers, which may follow the name of a photo."""
    number_cells = cells if not cells or looks_like_number(cells[0]) else cells[1:]
    return len(number_cells) == count_numbers(number_cells) == MEGVII_ROW_LENGTH


def _parse_megvii_table(
    lines: list[TableLine], location_prefix: str, form: PortFormat
) -> Iterator[ResultEntry]:
    """Yield an entry for each line of a table that has seven numbers per line and no header."""
    cell_count = len(lines[0].cells)
    numbers = []
    for line in lines:
        if len(line.cells) != cell_count or not _is_seven_numbers(line.cells):
            raise InputError(f"{location_prefix} {line.number}: expected seven numbers")
        number_cells = line.cells[-MEGVII_ROW_LENGTH:]
        numbers.append([parse_number(cell, uses_decimal_comma=False) for cell in number_cells])
    rows = from_megvii_rows(np.array(numbers), form, f"{location_prefix} {lines[0].number}")
    source_index = 0 if cell_count > MEGVII_ROW_LENGTH else None
    for line, row in zip(lines, rows.tolist(), strict=True):
        yield ResultEntry(_cell_text(line, source_index), row, is_megvii_row=True)


class _TableRowParser:
    """Parses the data lines of one table into result rows."""

    def __init__(
        self, columns: TableColumns, class_names: Sequence[str], location_prefix: str
    ) -> None:
        self._columns = columns
        self._location_prefix = location_prefix
        self._decimal_mark_finder = DecimalMarkFinder(columns.number_indices, location_prefix)
        self._min_cell_count = max(columns.number_indices.values()) + 1
        # If two classes have the same name, the name refers to the first of them.
        self._class_id_by_name: dict[str, int] = {}
        for class_id, class_name in enumerate(class_names):
            self._class_id_by_name.setdefault(normalize_class_name(class_name), class_id)

    def parse_lines(self, lines: list[TableLine]) -> list[list[float]]:
        """Return x1, y1, x2, y2, confidence and class id for each line."""
        decimal_comma = self._decimal_mark_finder.uses_decimal_comma(lines)
        rows = [self._parse_line(line, decimal_comma) for line in lines]
        if self._columns.box_form != "xyxy":
            table = np.array(rows)
            table[:, BOX_COLUMNS] = to_corners(table[:, BOX_COLUMNS], self._columns.box_form)
            rows = table.round(COMPUTED_CORNER_DECIMALS).tolist()
        return rows

    def _parse_line(self, line: TableLine, decimal_comma: bool) -> list[float]:
        """Return the six numbers of a line, with the box still in the table's format."""
        has_too_few_cells = len(line.cells) < self._min_cell_count
        has_extra_values = any(line.cells[self._columns.cell_count :])
        if has_too_few_cells or has_extra_values:
            raise self._error(
                line, f"expected {self._columns.cell_count} cells, got {len(line.cells)}"
            )

        row = []
        for column_name, index in self._columns.number_indices.items():
            cell = line.cells[index]
            try:
                row.append(parse_number(cell, decimal_comma))
            except ValueError:
                if column_name != "class_id":
                    problem = f"{column_name} is {cell!r}; write a plain number"
                    raise self._error(line, problem) from None
                row.append(self._look_up_class(cell, line))
        return row

    def _look_up_class(self, cell: str, line: TableLine) -> float:
        """Return the id of the class that a cell names."""
        class_name = normalize_class_name(unescape_formula(cell))
        if class_name not in self._class_id_by_name:
            raise self._error(
                line,
                f"class_id is {cell!r}; write a plain number, or the name of a class of the model",
            ) from None
        return float(self._class_id_by_name[class_name])

    def _error(self, line: TableLine, problem: str) -> InputError:
        return InputError(f"{self._location_prefix} {line.number}: {problem}")


def _make_entry(line: TableLine, row: list[float], columns: TableColumns) -> ResultEntry:
    """Combine a line's result row with the photo name and class name in that line, if any."""
    source = _cell_text(line, columns.source_index)
    class_name = _cell_text(line, columns.class_name_index)
    class_id = row[CLASS_ID_COLUMN]
    if class_name and class_id.is_integer():
        return ResultEntry(source, row, {int(class_id): class_name})
    return ResultEntry(source, row)


def _cell_text(line: TableLine, index: int | None) -> str | None:
    """Return a cell's text, or ``None`` if the table lacks the column or the line is too short."""
    if index is None or index >= len(line.cells):
        return None
    return unescape_formula(line.cells[index])
