"""Recognise and parse the numbers in the cells of a table.

A table that was saved by a spreadsheet may have decimal commas (``0,5``), thousands separators
(``1.234,5`` or ``1'234.5``), percentages (``87.5%``) and the typographic minus sign.
"""

from __future__ import annotations

import re

_TYPOGRAPHIC_MINUS = "\u2212"
# The apostrophe, the space, the no-break space and the narrow no-break space can only separate
# thousands. The point and the comma are not listed, because they can also start the decimals.
_THOUSANDS_SEPARATORS = "' \xa0\u202f"

_NUMBER = re.compile(
    rf"""
    [-+{_TYPOGRAPHIC_MINUS}]?
    (
        [\d.,{_THOUSANDS_SEPARATORS}]* \d [.]?  # digits, with any separators between them
        (e[-+]?\d+)?                            # an exponent
        %?
        | nan
        | inf
    )
    """,
    re.IGNORECASE | re.VERBOSE,
)


def looks_like_number(cell: str) -> bool:
    """Return whether a cell looks like a number, with either a decimal point or a decimal comma."""
    return _NUMBER.fullmatch(cell) is not None


def count_numbers(cells: list[str]) -> int:
    """Return how many of the cells look like numbers."""
    return sum(looks_like_number(cell) for cell in cells)


def parse_number(cell: str, uses_decimal_comma: bool) -> float:
    """Return a cell's value. With ``uses_decimal_comma``, one half is written as ``0,5``.

    Raises:
        ValueError: If the cell is not a number.
    """
    if not uses_decimal_comma:
        try:
            return float(cell)
        except ValueError:
            pass  # The cell is not a plain number, but may be in a spreadsheet's notation.

    text = cell.replace(_TYPOGRAPHIC_MINUS, "-").removesuffix("%")
    text = _remove_thousands_separators(text, uses_decimal_comma)
    if uses_decimal_comma:
        text = text.replace(",", ".")
    value = float(text)
    return value / 100 if cell.endswith("%") else value


def _remove_thousands_separators(text: str, uses_decimal_comma: bool) -> str:
    """Remove the thousands separators, but only if they divide the digits into groups of three."""
    thousands_point_or_comma = "." if uses_decimal_comma else ","
    separator = f"[{thousands_point_or_comma}{_THOUSANDS_SEPARATORS}]"
    first_group = r"-?[1-9]\d{0,2}"
    later_groups = rf"({separator}\d{{3}})+"
    # The decimals are optional. They start with the point or comma that is not a separator.
    decimals = rf"(?!{separator})([.,]\d*)?"
    if re.fullmatch(first_group + later_groups + decimals, text):
        return re.sub(separator, "", text)
    return text
