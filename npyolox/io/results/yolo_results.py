"""Read stored detections from YOLO label files, for `readers.read_results`.

Each photo has a ``.txt`` file with the same stem, which has one ``class cx cy w h confidence`` line
for each detection. The box is given in fractions of the photo's size. These files do not state
that size, so the boxes stay fractions until `Results.detections` is called with the photo's shape.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from npyolox._base.files import read_text
from npyolox.errors import InputError
from npyolox.io.results.rows import ResultEntry, make_row


def is_label_file(path: Path) -> bool:
    """Return whether a ``.txt`` file in a labels folder holds the labels of a photo."""
    is_hidden = path.name.startswith(".")
    return not is_hidden and path.name != "classes.txt"


def looks_like_yolo_labels(text: str) -> bool:
    """Return whether the first line of a text is a YOLO label rather than a row of a table.

    A YOLO label starts with an integer class id and ends with a value from 0 to 1. The other format
    that a text file may have is a table of ``x1 y1 x2 y2 confidence class`` rows, which end with an
    integer. A label without a confidence is recognised too, so that `parse_yolo_results` can report
    that the confidence is missing.
    """
    first_line, _, _ = text.lstrip().partition("\n")
    values = first_line.split()
    if len(values) not in (5, 6):
        return False
    return values[0].isdecimal() and values[-1].startswith(("0.", "1.0"))


def read_yolo_folder(folder: Path) -> Iterator[ResultEntry]:
    """Yield an entry for each label file, keyed by its relative path without the suffix."""
    for path in sorted(folder.rglob("*.txt")):
        if is_label_file(path):
            image_key = path.relative_to(folder).with_suffix("").as_posix()
            yield ResultEntry(image_key, parse_yolo_results(read_text(path), path))


def parse_yolo_results(text: str, path: Path) -> list[float]:
    """Return the detections of one label file as a flat list, with six numbers for each.

    The order is cx, cy, w, h, confidence, class id, so the class id moves from first to last.
    """
    flat_rows = []
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            class_id, *box, confidence = line.split()
            flat_rows.extend(make_row(box, confidence, class_id))
        except ValueError:
            raise InputError(
                f"{path}, line {line_number}: expected class cx cy w h confidence, got {line!r}"
            ) from None
    return flat_rows
