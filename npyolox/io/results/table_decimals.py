"""Decide whether a table of detections writes one half as ``0.5`` or as ``0,5``.

The point or comma before the decimals is called the decimal mark. The other of the two characters
may separate thousands, so a coordinate such as ``1,250`` can mean 1.25 or 1250. The mark is taken
from an unambiguous number in the same table, such as ``0,5`` or ``1,250.75``. It is never guessed
from the size of the values. The module `table` parses a file in batches of lines, and asks for the
mark before each batch.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from npyolox.errors import InputError
from npyolox.io.results.table_lines import TableLine
from npyolox.io.results.table_numbers import looks_like_number

# This matches numbers such as 1,250 and 30.125, in which the comma or point can be a decimal mark
# or a thousands separator. U+2212 is the typographic minus sign.
_AMBIGUOUS_NUMBER = re.compile(r"[-\u2212]?[1-9]\d{0,2}[.,]\d{3}%?")


class _NumberCell(NamedTuple):
    line_number: int
    column_name: str
    text: str


class DecimalMarkFinder:
    """Finds the decimal mark of one table, whose lines arrive in batches.

    Args:
        number_indices: The index of each column that holds numbers, by column name.
        location_prefix: The text before the line number in an error message, as in "a.csv, line".
    """

    def __init__(self, number_indices: dict[str, int], location_prefix: str) -> None:
        self._number_indices = number_indices
        self._location_prefix = location_prefix
        self._decimal_mark: str | None = None  # This is None until an unambiguous number occurs.

    def uses_decimal_comma(self, lines: list[TableLine]) -> bool:
        """Return whether a batch has decimal commas.

        A batch without an unambiguous number keeps the mark of the earlier batches. While the mark
        is unknown, a point is read as a decimal point, and a comma in a number raises `InputError`.
        """
        self._decimal_mark = self._find_decimal_mark(lines) or self._decimal_mark
        if self._decimal_mark is None:
            self._refuse_commas(lines)
        return self._decimal_mark == ","

    def _find_decimal_mark(self, lines: list[TableLine]) -> str | None:
        """Return the mark of the lines' unambiguous numbers, or ``None`` if there are none."""
        # A confidence never reaches a thousand, so any comma or point in it is a decimal mark.
        confidence_index = self._number_indices["confidence"]
        confidence_characters = "".join(
            line.cells[confidence_index] for line in lines if confidence_index < len(line.cells)
        )
        for mark in (",", "."):
            if mark in confidence_characters:
                return mark

        marks = {_read_decimal_mark(cell.text) for cell in self._find_punctuated_numbers(lines)}
        # If both marks occur, take the point. `table` then refuses the numbers with decimal commas.
        for mark in (".", ","):
            if mark in marks:
                return mark
        return None

    def _refuse_commas(self, lines: list[TableLine]) -> None:
        for cell in self._find_punctuated_numbers(lines):
            if "," in cell.text:
                raise InputError(
                    f"{self._location_prefix} {cell.line_number}: {cell.column_name} is "
                    f"{cell.text!r}, which can mean {cell.text.replace(',', '.')} or "
                    f"{cell.text.replace(',', '')}; write the numbers with a decimal point and "
                    "without thousands separators"
                )

    def _find_punctuated_numbers(self, lines: Iterable[TableLine]) -> Iterator[_NumberCell]:
        """Yield each number that has a point or a comma.

        Cells that are missing or are not numbers are skipped, because `table` reports them later.
        """
        for line in lines:
            for column_name, index in self._number_indices.items():
                text = line.cells[index] if index < len(line.cells) else ""
                has_point_or_comma = "." in text or "," in text
                if has_point_or_comma and looks_like_number(text):
                    yield _NumberCell(line.number, column_name, text)


def _read_decimal_mark(number: str) -> str | None:
    """Return the decimal mark that a number's points and commas imply, or ``None`` if ambiguous."""
    if _AMBIGUOUS_NUMBER.fullmatch(number):
        return None
    # A character that occurs twice separates thousands, so the other character is the mark.
    if number.count(",") > 1:
        return "."
    if number.count(".") > 1:
        return ","
    # The decimal mark comes after any thousands separator.
    return "," if number.rfind(",") > number.rfind(".") else "."
