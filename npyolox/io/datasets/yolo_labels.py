"""Parse the label files of a YOLO data set, for `yolo_dataset`.

Each row describes one object, as ``class cx cy w h`` in fractions of the photo's size. A *long row*
has more numbers than that. It is either a polygon, ``class x y x y ...``, or a box that is followed
by other data, such as keypoints.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from npyolox._base.arrays import Shape
from npyolox._base.files import read_text
from npyolox.errors import InputError
from npyolox.io.datasets.annotation_table import AnnotatedBox
from npyolox.io.datasets.label_files import MAX_FILE_MEGABYTES, check_file_size

LongRowFormat = Literal["box", "polygon"]

# The largest accepted size or centre coordinate of a box, as a fraction of the photo's size. The
# limit allows a box to be slightly too large, but rejects labels that are in pixels. The margin
# above 1 is chosen, not measured.
_MAX_FRACTION = 1.05

_BOX_LENGTH = 4
_MIN_POLYGON_LENGTH = 6


class LabelRow(NamedTuple):
    """One row of a label file, with the file and line number that an error message would give."""

    class_id: int
    coordinates: tuple[float, ...]
    location: str


def read_label_rows(path: str, class_count: int) -> list[LabelRow]:
    """Return the rows of a label file. A repeated row counts once, as it does in ultralytics."""
    check_file_size(path)
    row_by_numbers: dict[tuple[int, tuple[float, ...]], LabelRow] = {}
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            row = _parse_row(line, class_count, f"{path}, line {line_number}")
            row_by_numbers.setdefault((row.class_id, row.coordinates), row)
    return list(row_by_numbers.values())


def holds_labels(path: str) -> bool:
    """Return whether a text file starts like a label file, unlike a README or a list of names."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        first_line, _, _ = file.read(MAX_FILE_MEGABYTES * 10**6).lstrip().partition("\n")
    values = first_line.split()
    return len(values) > _BOX_LENGTH and all(value[-1].isdecimal() for value in values)


def prove_long_rows_are_polygons(rows: Sequence[LabelRow]) -> None:
    """Raise `InputError` if the long rows could be boxes with keypoints instead of polygons.

    In a data set with keypoints, all rows have the same length. Rows of different lengths are
    therefore polygons, and so are rows that all trace upright rectangles.
    """
    long_rows = [row for row in rows if len(row.coordinates) > _BOX_LENGTH]
    lengths = {len(row.coordinates) for row in long_rows}
    if len(lengths) == 1 and not all(_is_upright_rectangle(row.coordinates) for row in long_rows):
        raise InputError(
            f"{long_rows[0].location}: expected class cx cy w h, got {lengths.pop() + 1} numbers; "
            "pass --long-rows box if such rows start with a box, as with keypoints, or "
            "--long-rows polygon if they are outlines"
        )


def to_annotated_box(
    row: LabelRow, long_row_format: LongRowFormat, photo_shape: Shape, image_index: int
) -> AnnotatedBox:
    """Convert a row to a box in pixels. A polygon becomes its bounding box."""
    coordinates = row.coordinates
    if len(coordinates) == _BOX_LENGTH or long_row_format == "box":
        center_x, center_y, width, height = coordinates[:_BOX_LENGTH]
        left = center_x - width / 2
        top = center_y - height / 2
    elif len(coordinates) % 2 == 0 and len(coordinates) >= _MIN_POLYGON_LENGTH:
        x_values = coordinates[0::2]
        y_values = coordinates[1::2]
        left = min(x_values)
        top = min(y_values)
        width = max(x_values) - left
        height = max(y_values) - top
    else:
        raise InputError(
            f"{row.location}: expected class cx cy w h, or a polygon of three or more x y pairs"
        )

    for fraction in (left + width / 2, top + height / 2, width, height):
        if not 0 <= fraction <= _MAX_FRACTION:
            raise InputError(
                f"{row.location}: a box must be given in fractions of the photo, 0 to 1"
            )
    photo_height, photo_width = photo_shape
    pixel_width = width * photo_width
    pixel_height = height * photo_height
    ltwh = (left * photo_width, top * photo_height, pixel_width, pixel_height)
    return AnnotatedBox(ltwh, pixel_width * pixel_height, image_index, row.class_id)


def _parse_row(line: str, class_count: int, location: str) -> LabelRow:
    try:
        class_id, *coordinates = [float(value) for value in line.split()]
    except ValueError:
        raise _row_format_error(line, location) from None
    if len(coordinates) < _BOX_LENGTH:
        raise _row_format_error(line, location)
    if not class_id.is_integer() or not 0 <= class_id < class_count:
        raise InputError(f"{location}: the data set has no class {class_id:g}")
    return LabelRow(int(class_id), tuple(coordinates), location)


def _row_format_error(line: str, location: str) -> InputError:
    return InputError(
        f"{location}: expected class cx cy w h, got {line!r}; write only numbers, with decimal "
        "points and with spaces between them"
    )


def _is_upright_rectangle(coordinates: tuple[float, ...]) -> bool:
    """Return whether the points are the four corners of a rectangle with level sides."""
    x_values = coordinates[0::2]
    y_values = coordinates[1::2]
    corners = {
        (x, y) for x in (min(x_values), max(x_values)) for y in (min(y_values), max(y_values))
    }
    return set(zip(x_values, y_values, strict=False)) == corners
