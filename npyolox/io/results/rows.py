"""The common form into which every results format is read.

A result row is one detection as six numbers: four for the box, the confidence and the class id.
The reader of each format yields `ResultEntry` objects, and `readers.read_results` gathers their
rows into one ``[N, 6]`` array for each image.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from npyolox._base.arrays import Shape

# The columns of an array of result rows.
BOX_COLUMNS = slice(0, 4)
CONFIDENCE_COLUMN = 4
CLASS_ID_COLUMN = 5

ROW_COLUMN_NAMES = ("x1", "y1", "x2", "y2", "confidence", "class_id")
ROW_LENGTH = len(ROW_COLUMN_NAMES)

# Corners that are computed from a position and a size are rounded to this many decimals. That
# removes the floating-point error of the sum, so that 0.1 + 0.2 gives 0.3. The value is chosen,
# not measured.
COMPUTED_CORNER_DECIMALS = 9

# "csv" stands for any table of detections, including a NumPy array or a JSON list of rows.
ResultFormat = Literal["csv", "jsonl", "coco", "yolo"]


class ResultEntry(NamedTuple):
    """One entry of a results file: a table row, a JSON object, or a YOLO label file.

    Attributes:
        image_key: The name or id by which the file refers to the image, or ``None`` if the entry
            does not say which image it belongs to.
        flat_rows: The entry's result rows, one after the other, with six numbers for each.
        class_names: The class names that the entry states, by class id.
        image_shape: The image's (height, width), if the entry states it.
        is_megvii_row: Whether the entry was converted from Megvii's seven columns.
    """

    image_key: str | None
    flat_rows: Sequence[float]
    class_names: dict[int, str] | None = None
    image_shape: Shape | None = None
    is_megvii_row: bool = False


class ResultStream(NamedTuple):
    """The format of a results file, and an iterator that parses the file's entries on demand."""

    format: ResultFormat
    entries: Iterator[ResultEntry]


def make_row(box: Sequence[Any], confidence: Any, class_id: Any) -> list[float]:
    """Convert one detection's values, which may be numbers or strings, to a result row.

    Raises:
        ValueError: If the box does not have four values, or a value is not a number.
    """
    values = [*box, confidence, class_id]
    if len(values) != ROW_LENGTH:
        raise ValueError(f"a box has {len(box)} numbers, not 4")
    if None in values:
        raise ValueError("a number is null")
    return [float(value) for value in values]
