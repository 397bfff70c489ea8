"""Work out which column of a table holds which value of a detection.

The module `table` calls this one after it has split a file's lines into cells. The column names are
taken from the command-line option ``--form columns=...`` if the user gave it, and otherwise from
the header. A table with neither must have the default order: x1, y1, x2, y2, confidence, class_id.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from npyolox.errors import InputError
from npyolox.io.results.form import BoxFormat, PortFormat
from npyolox.io.results.rows import ROW_COLUMN_NAMES, ROW_LENGTH
from npyolox.io.results.table_numbers import count_numbers, looks_like_number

# Each column's standard name, and the aliases that a header may use for it, in the spelling of
# `normalize_column_name`. If a header has several aliases of one column, the first here is used.
_COLUMN_ALIASES = {
    "source": ("source", "image", "file", "filename", "imagename", "path"),
    "x1": ("x1", "xmin", "left"),
    "y1": ("y1", "ymin", "top"),
    "x2": ("x2", "xmax", "right"),
    "y2": ("y2", "ymax", "bottom"),
    "x": ("x",),
    "y": ("y",),
    "cx": ("cx", "xc", "xcenter", "centerx", "xcentre"),
    "cy": ("cy", "yc", "ycenter", "centery", "ycentre"),
    "width": ("w", "width"),
    "height": ("h", "height"),
    "confidence": ("confidence", "conf", "score", "prob", "probability"),
    "class_id": ("classid", "clsid", "classindex", "labelid", "class", "cls", "label"),
    "class_name": ("classname", "name", "labelname", "label"),
    "frame": ("frame",),
}

# The sets of columns that describe a box, in order of preference, and the box format of each set.
# "auto" means that the names do not determine the format: x and y may be a corner or the centre.
_BOX_FORMAT_BY_COLUMNS: dict[tuple[str, ...], BoxFormat] = {
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("x1", "y1", "width", "height"): "ltwh",
    ("cx", "cy", "width", "height"): "cxcywh",
    ("x", "y", "width", "height"): "auto",
}


class TableColumns(NamedTuple):
    """The meaning of a table's columns. Each index is the position of a cell within a line.

    Attributes:
        cell_count: How many cells the first line of the table has.
        number_indices: The index of each of a detection's six numbers, by column name. The keys are
            in this order: the four box columns, ``confidence`` and ``class_id``.
        box_form: The format of the four box columns. It is never ``auto``.
        source_index: The index of the column of photo names, if there is one.
        class_name_index: The index of the column of class names, if there is one.
        frame_index: The index of the column of video frame numbers, if there is one.
    """

    cell_count: int
    number_indices: dict[str, int]
    box_form: BoxFormat
    source_index: int | None
    class_name_index: int | None
    frame_index: int | None


def is_header(first_cells: list[str]) -> bool:
    """Return whether the first line of a table is a header rather than a detection."""
    # A detection has `ROW_LENGTH` (six) numbers, or one fewer if its class is given by name.
    return count_numbers(first_cells) < ROW_LENGTH - 1


def map_columns(first_cells: list[str], form: PortFormat, location: str) -> TableColumns:
    """Return the meaning of a table's columns, given the cells of its first line.

    ``form`` holds the ``--form`` option, in which the user may state the column names and the box
    format. ``location`` is the file name and line number that start an error message.
    """
    if form.columns:
        stated_header = form.columns.split(":")
        if len(stated_header) != len(first_cells):
            raise InputError(
                f"{location}: {len(first_cells)} cells, but --form has {len(stated_header)} columns"
            )
        indices = _indices_from_header(stated_header, "--form")
    elif is_header(first_cells):
        indices = _indices_from_header(first_cells, location)
    else:
        indices = _indices_in_default_order(first_cells, location)

    box_columns = _find_box_columns(indices)
    box_form = _BOX_FORMAT_BY_COLUMNS[box_columns] if form.box == "auto" else form.box
    if box_form == "auto":
        raise InputError(
            f"{location}: x and y may be a corner or the centre; rename the columns to left and "
            "top, or to cx and cy (compare also accepts --form box=ltwh or box=cxcywh)"
        )
    return TableColumns(
        cell_count=len(first_cells),
        number_indices={name: indices[name] for name in (*box_columns, "confidence", "class_id")},
        box_form=box_form,
        source_index=indices.get("source"),
        class_name_index=indices.get("class_name"),
        frame_index=indices.get("frame"),
    )


def normalize_column_name(name: str) -> str:
    """Reduce a name to lower-case letters and digits, so that ``X_min (px)`` becomes ``xmin``."""
    return re.sub(r"\(.*\)|[^a-z0-9]", "", name.lower())


def find_known_columns(header: list[str]) -> dict[str, int]:
    """Return the index of each column that the header has, by the column's standard name."""
    normalized_header = [normalize_column_name(cell) for cell in header]
    indices = {}
    for name, aliases in _COLUMN_ALIASES.items():
        for alias in aliases:
            if alias in normalized_header:
                indices[name] = normalized_header.index(alias)
                break
    return indices


def _find_box_columns(indices: dict[str, int]) -> tuple[str, ...]:
    """Return the names of the four columns that hold the box, or ``()`` if no set is complete."""
    for box_columns in _BOX_FORMAT_BY_COLUMNS:
        if all(name in indices for name in box_columns):
            return box_columns
    return ()


def _indices_from_header(header: list[str], location: str) -> dict[str, int]:
    """Return each column's index by its standard name. Reject missing and repeated columns."""
    indices = find_known_columns(header)
    if "class_name" in indices:
        if "class_id" not in indices:
            # The column of names serves as the class_id column too. The row parser in `table`
            # converts each name to its id, by finding it among the model's class names.
            indices["class_id"] = indices["class_name"]
        elif indices["class_id"] == indices["class_name"]:
            # The column is called "label", which is an alias of class_id and of class_name. It may
            # hold ids rather than names, so treat it only as the class_id column.
            del indices["class_name"]

    required = ("confidence", "class_id") if _find_box_columns(indices) else ROW_COLUMN_NAMES
    missing = [name for name in required if name not in indices]
    if missing:
        raise InputError(
            f"{location}: no column {', '.join(missing)} among {', '.join(header)}; the header "
            f"should hold {','.join(ROW_COLUMN_NAMES)}"
        )
    for name, index in indices.items():
        if header.count(header[index]) > 1:
            raise InputError(f"{location}: two columns are called {name}; remove one")
    return indices


def _indices_in_default_order(first_cells: list[str], location: str) -> dict[str, int]:
    """Return the indices for lines that have six numbers, optionally after a photo's name."""
    has_extra_cells = any(first_cells[ROW_LENGTH:])
    has_source = has_extra_cells and not looks_like_number(first_cells[0])
    names = ("source", *ROW_COLUMN_NAMES) if has_source else ROW_COLUMN_NAMES

    unused_cells = first_cells[len(names) :]
    if count_numbers(unused_cells) > 0:
        raise InputError(
            f"{location}: without a header, a row must be just {','.join(ROW_COLUMN_NAMES)}; "
            "add a header"
        )
    return {name: index for index, name in enumerate(names)}
