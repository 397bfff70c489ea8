"""A table of detections, as a C program prints it or a spreadsheet saves it."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from npyolox.conventions.class_names import normalize_class_name
from npyolox.errors import InputError
from npyolox.io.results.form import BoxForm, Form, to_corners
from npyolox.io.results.writers import CSV_COLUMNS, SPREADSHEET_FORMULA

NUMBERS = CSV_COLUMNS[1:7]
_SPELLINGS = {
    "source": "source image file filename imagename path",
    "x1": "x1 xmin left",
    "y1": "y1 ymin top",
    "x2": "x2 xmax right",
    "y2": "y2 ymax bottom",
    "x": "x",
    "y": "y",
    "cx": "cx xc xcenter centerx xcentre",
    "cy": "cy yc ycenter centery ycentre",
    "width": "w width",
    "height": "h height",
    "confidence": "confidence conf score prob probability",
    "class_id": "classid clsid classindex labelid class cls label",
    "class_name": "classname name labelname label",
    "frame": "frame",
}
# The columns of a box, and what they mean. The first that a header has is taken.
_BOXES: dict[tuple[str, ...], BoxForm] = {
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("x1", "y1", "width", "height"): "ltwh",
    ("cx", "cy", "width", "height"): "cxcywh",
    ("x", "y", "width", "height"): "auto",
}
# The keys under which JSON holds a box as a list, and the names of its numbers.
_BOX_KEYS = {
    **dict.fromkeys(("box", "bbox", "xyxy", "rect", "boundingbox"), ("x1", "y1", "x2", "y2")),
    **dict.fromkeys(("ltwh", "tlwh"), ("left", "top", "width", "height")),
    "cxcywh": ("cx", "cy", "width", "height"),
    "xywh": ("x", "y", "width", "height"),
}
_DELIMITERS = ";\t|, "  # in order of preference: a file with semicolons may hold decimal commas
_NUMBER = re.compile(r"[-+\u2212]?([\d.,' \xa0\u202f]*\d[.]?(e[-+]?\d+)?%?|nan|inf)", re.IGNORECASE)


_ROWS_AT_ONCE = 20_000

Lines = Iterable[tuple[int, list[str]]]  # each row's line number and cells
Row = tuple[str | None, list[float], str | None]  # its source, six `NUMBERS` and class name


def read_table(text: str, path: object, form: Form, names: Sequence[str] | None) -> Iterator[Row]:
    """Yield a text's rows. A class that is given by name gets its place in ``names``."""
    delimiter = max(_DELIMITERS, key=lambda mark: _wide_rows(_split(text[:5000], mark)))
    rows = itertools.dropwhile(lambda row: not _is_table_row(row[1]), _split(text, delimiter))
    if not (first := list(itertools.islice(rows, 1))) and any(_split(text, delimiter)):
        raise InputError(f"{path}: no table here; expected the columns {','.join(NUMBERS)}")
    return _read_rows(itertools.chain(first, rows), f"{path}, line", form, names)


def read_objects(
    items: list[Any], path: object, form: Form, names: Sequence[str] | None
) -> Iterator[Row]:
    """Like `read_table`, for a list of JSON objects or of lists, with one for each detection."""
    if all(isinstance(item, list) for item in items):
        lines: Lines = [(number, list(map(str, item))) for number, item in enumerate(items, 1)]
    else:
        flat = [_flattened(item, f"{path}, entry {n}") for n, item in enumerate(items, 1)]
        header = list(dict.fromkeys(key for item in flat for key in item))
        cells = ([str(item.get(key, "")) for key in header] for item in flat)
        lines = [(1, header), *enumerate(cells, 1)]
    return _read_rows(lines, f"{path}, entry", form, names)


def _flattened(item: Any, where: str) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise InputError(f"{where}: expected an object with a box, a score and a class")
    flat = {}
    for key, value in item.items():
        if isinstance(value, dict):
            flat.update(_flattened(value, where))
        elif isinstance(value, list) and len(value) == 4 and _plain(key) in _BOX_KEYS:
            flat.update(zip(_BOX_KEYS[_plain(key)], value, strict=True))
        else:
            flat[key] = value
    return flat


def _read_rows(rows: Lines, where: str, form: Form, names: Sequence[str] | None) -> Iterator[Row]:
    queue = iter(rows)
    if (top := next(queue, None)) is None:
        return
    headless = _count_numbers(top[1]) >= len(NUMBERS) - 1
    body = itertools.chain([top], queue) if headless else (r for r in queue if r[1] != top[1])
    while True:  # in parts, since the cells of a long table take ten times its size
        part = list(itertools.islice(body, _ROWS_AT_ONCE))
        yield from _read_part(top, headless, part, where, form, names)
        if len(part) < _ROWS_AT_ONCE:
            return


def _read_part(
    top: tuple[int, list[str]],
    headless: bool,
    body: Lines,
    where: str,
    form: Form,
    names: Sequence[str] | None,
) -> Iterator[Row]:
    line, first = top
    if form.columns:
        if len(header := form.columns.split(":")) != len(first):
            raise InputError(
                f"{where} {line}: {len(first)} cells, but --form has {len(header)} columns"
            )
        columns = _named(header, "--form")
    else:
        columns = (_positional if headless else _named)(first, f"{where} {line}")
    if "frame" in columns and any(_text(cells, columns["frame"]) for _, cells in body):
        raise InputError(f"{where} {line}: it holds video frames; give the results of still images")
    corners = next(own for own in _BOXES if set(own) <= set(columns))
    if (box_form := _BOXES[corners] if form.box == "auto" else form.box) == "auto":
        raise InputError(
            f"{where} {line}: x and y may be a corner or the centre; call them left and top, or cx "
            "and cy (compare also takes --form box=ltwh or box=cxcywh)"
        )

    # A confidence always has decimals and never thousands, so it shows the decimal mark.
    comma = any("," in (_text(cells, columns["confidence"]) or "") for _, cells in body)
    class_ids = {
        normalize_class_name(name): index for index, name in reversed(list(enumerate(names or ())))
    }
    wanted = [(name, columns[name]) for name in (*corners, "confidence", "class_id")]
    last, table = max(index for _, index in wanted), []
    for line, cells in body:
        if len(cells) <= last or any(cells[len(first) :]):
            raise InputError(f"{where} {line}: expected {len(first)} cells, got {len(cells)}")
        values = []
        for name, index in wanted:
            try:
                values.append(_to_number(cells[index], comma))
            except ValueError:
                label = normalize_class_name(_text(cells, index) or "")
                if name != "class_id" or label not in class_ids:
                    or_name = ", or the name of a class of the model" if name == "class_id" else ""
                    raise InputError(
                        f"{where} {line}: {name} is {cells[index]!r}; write a plain number{or_name}"
                    ) from None
                values.append(class_ids[label])
        table.append(values)
    if box_form != "xyxy" and table:
        array = np.array(table)
        table = np.c_[to_corners(array[:, :4], box_form), array[:, 4:]].round(9).tolist()
    source, label_column = columns.get("source"), columns.get("class_name")
    for (_, cells), values in zip(body, table, strict=True):
        yield _text(cells, source), values, _text(cells, label_column)


def _text(cells: list[str], index: int | None) -> str | None:
    """Return a cell, without the quote that kept a spreadsheet from running it."""
    if index is None or index >= len(cells):
        return None
    return (
        cells[index].removeprefix("'") if SPREADSHEET_FORMULA.match(cells[index]) else cells[index]
    )


def _split(text: str, delimiter: str) -> Lines:
    """Yield the line number and cells of each row that is not empty."""
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := list(map(str.strip, row))):
                yield reader.line_num, list(filter(None, cells)) if delimiter == " " else cells
    except csv.Error:  # as one cell, it is refused by its line
        yield reader.line_num, ["unreadable"]


def _wide_rows(rows: Lines) -> int:
    return sum(_is_table_row(cells) for _, cells in itertools.islice(rows, 50))


def _is_table_row(cells: list[str]) -> bool:
    """Tell a header or a row of numbers from a title."""
    return _count_numbers(cells) >= 3 or len(_known_columns(cells)) >= 2


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _plain(name: str) -> str:
    return re.sub(r"\(.*\)|[^a-z0-9]", "", name.lower())


def _known_columns(header: list[str]) -> dict[str, int]:
    keys = list(map(_plain, header))
    return {
        name: keys.index(spelling)
        for name, spellings in _SPELLINGS.items()
        for spelling in reversed(spellings.split())  # so that the first spelling wins
        if spelling in keys
    }


def _named(header: list[str], where: str) -> dict[str, int]:
    columns = _known_columns(header)
    if "class_id" not in columns and "class_name" in columns:
        columns["class_id"] = columns["class_name"]
    elif columns.get("class_name") == columns.get("class_id"):  # a label, which may be a number
        columns.pop("class_name", None)
    needed = NUMBERS[4:] if any(set(own) <= set(columns) for own in _BOXES) else NUMBERS
    if missing := [name for name in needed if name not in columns]:
        raise InputError(
            f"{where}: no column {', '.join(missing)} among {', '.join(header)}; the header "
            f"should hold {','.join(NUMBERS)}"
        )
    for name, index in columns.items():
        if header.count(header[index]) > 1:
            raise InputError(f"{where}: two columns are called {name}; remove one")
    return columns


def _positional(cells: list[str], where: str) -> dict[str, int]:
    has_source = any(cells[len(NUMBERS) :]) and not _NUMBER.fullmatch(cells[0])
    names = ("source", *NUMBERS) if has_source else NUMBERS
    if _count_numbers(cells[len(names) :]):
        raise InputError(
            f"{where}: without a header, a row must be just {','.join(NUMBERS)}; add a header"
        )
    return {name: index for index, name in enumerate(names)}


def _to_number(cell: str, decimal_comma: bool) -> float:
    if not decimal_comma:
        try:
            return float(cell)
        except ValueError:
            pass  # a spreadsheet's spelling, perhaps
    text = cell.replace("\u2212", "-").removesuffix("%")
    groups = r"[.' \xa0\u202f]" if decimal_comma else r"[,' \xa0\u202f]"
    if re.fullmatch(rf"-?[1-9]\d{{0,2}}({groups}\d{{3}})+(?!{groups})([.,]\d*)?", text):
        text = re.sub(groups, "", text)
    value = float(text.replace(",", ".") if decimal_comma else text)
    return value / 100 if cell.endswith("%") else value
