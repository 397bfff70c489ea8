"""Result files. Each format is made from the same records, one for each image or frame."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from npyolox.io.results.coco import CocoIds

CSV_COLUMNS = ("source", "x1", "y1", "x2", "y2", "confidence", "class_id", "class_name")
# A spreadsheet would run a cell that starts so. The quotes make the escape reversible.
SPREADSHEET_FORMULA = re.compile(r"'*[=+\-@\t\r]")

Record = dict[str, Any]


def jsonl_line(record: Record) -> str:
    """Return a record as one line of ASCII JSON."""
    return json.dumps(record) + "\n"


def csv_lines(
    records: Iterable[Record], frames: bool = False, bom: bool = False, live: bool = False
) -> Iterator[str]:
    """Yield the header, then each record's rows. ``frames`` and ``live`` add their columns.

    Without a ``bom``, Excel takes UTF-8 for the system's own code page.
    """
    timing = ("frame", "timestamp") * frames + ("time",) * live
    yield "\ufeff" * bom + ",".join(CSV_COLUMNS + timing) + "\n"
    for record in records:
        source, when = _as_text(record["source"]), [record.get(column) for column in timing]
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerows(
            [
                source,
                *row["box"],
                row["confidence"],
                row["class_id"],
                _as_text(row["class_name"]),
                *when,
            ]
            for row in record["detections"]
        )
        yield buffer.getvalue()


def needs_bom(texts: Iterable[str]) -> bool:
    """Whether a CSV that may hold these sources and class names needs a BOM."""
    return not all(map(str.isascii, texts))


def coco_rows(record: Record, ids: CocoIds) -> list[Record]:
    """Return a record's detections as COCO results, without classes that have no category."""
    rows = []
    for row in record["detections"]:
        if (category := ids.category(row["class_id"])) is not None:
            x1, y1, x2, y2 = row["box"]
            rows.append(
                {
                    "image_id": ids.images[record["source"]],
                    "category_id": category,
                    "bbox": [x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)],
                    "score": row["confidence"],
                }
            )
    return rows


def coco_lines(records: Iterable[Record], ids: CocoIds) -> Iterator[str]:
    """Yield one JSON list, an image at a time."""
    yield "["
    separator = "\n"
    for record in records:
        if rows := coco_rows(record, ids):
            yield separator + json.dumps(rows)[1:-1]
            separator = ",\n"
    yield "\n]\n"


def yolo_lines(record: Record, scores: bool = True) -> Iterator[str]:
    """Yield ``class cx cy w h confidence``, as fractions of the photo's size."""
    width, height = record["width"], record["height"]
    for row in record["detections"]:
        x1, y1, x2, y2 = row["box"]
        score = f" {row['confidence']:.6f}" if scores else ""
        yield (
            f"{row['class_id']} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} "
            f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}{score}\n"
        )


def _as_text(cell: str) -> str:
    return "'" + cell if SPREADSHEET_FORMULA.match(cell) else cell
