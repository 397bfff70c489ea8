"""Read stored detections from JSON text, for `readers.read_results`.

The text may be one list, JSON Lines, pretty-printed objects, or several such files joined
together. The items are in one of three formats:

- npyolox's JSONL records: one object for each image, with a list of ``"detections"``;
- COCO results: one object for each detection, with an ``"image_id"``;
- any other objects or lists, one for each detection, which are read as the rows of a table.
"""

from __future__ import annotations

import functools
import json
import re
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from npyolox.detections import RECORD_VERSION
from npyolox.errors import InputError
from npyolox.io.results.form import PortFormat
from npyolox.io.results.rows import COMPUTED_CORNER_DECIMALS, ResultEntry, ResultStream, make_row
from npyolox.io.results.table import read_item_table

JsonObject = dict[str, Any]

# The exceptions that parsing raises when an entry lacks a key or has a value of the wrong type.
MALFORMED_ENTRY_ERRORS = (KeyError, TypeError, ValueError, AttributeError, OverflowError)

_NON_SPACE = re.compile(r"\S")
_NON_SPACE_OR_BRACKET = re.compile(r"[^\s\[\]]")


def read_json_results(
    text: str, path: Path, form: PortFormat, class_names: Sequence[str] | None
) -> ResultStream:
    """Recognise the format from the keys of the first object, and return the file's entries.

    An item is one JSON object or list, and an entry is the `ResultEntry` that is parsed from it.
    ``form`` holds the ``--form`` option, in which the user describes the columns and boxes.
    ``form`` and ``class_names`` are used only for the rows of a table; see `table.read_text_table`.
    """
    if not text.strip() and path.suffix.lower() == ".json":
        raise InputError(f"{path}: not valid JSON: the file is empty; write [] for no detections")

    first_object = _decode_first_object(text, path)
    if "detections" in first_object:
        parse_record = functools.partial(_parse_jsonl_record, path=path)
        return ResultStream("jsonl", _read_entries(text, path, "detections", parse_record))
    if "image_id" in first_object:
        return ResultStream("coco", _read_entries(text, path, "image_id", _parse_coco_result))

    items = list(_decode_items(text, path, json.JSONDecoder()))
    if not items:  # An empty list is what COCO results look like when nothing was detected.
        return ResultStream("coco", iter([]))
    # The format name "csv" stands for any table of detections, even one that is stored as JSON.
    return ResultStream("csv", read_item_table(items, path, form, class_names))


def _decode_first_object(text: str, path: Path) -> JsonObject:
    """Return the first item of the text if that item is an object, and an empty dict otherwise."""
    match = _NON_SPACE_OR_BRACKET.search(text)
    if match is None or match[0] != "{":
        return {}
    first_object, _ = _decode_value(text, match.start(), path, json.JSONDecoder())
    return dict(first_object)


def _read_entries(
    text: str, path: Path, identifying_key: str, parse_entry: Callable[[JsonObject], ResultEntry]
) -> Iterator[ResultEntry]:
    """Yield ``parse_entry(item)`` for each item of the text.

    The json module decodes a whole list at once, and a long list of dicts needs a lot of memory.
    Each object that has ``identifying_key`` is therefore replaced by its much smaller `ResultEntry`
    as soon as the object is decoded. For 500,000 COCO detections in a 53 MB file, the process then
    peaks at 219 MB, compared with 331 MB for a plain ``json.load``.

    If an object is malformed, the error is ignored during decoding, and the object stays a dict. It
    is parsed again when its turn comes to be yielded, and this time the error is raised. The caller
    has counted the entries before it, and so can report which entry is malformed.
    """

    def parse_if_entry(json_object: JsonObject) -> ResultEntry | JsonObject:
        if identifying_key not in json_object:
            return json_object
        try:
            return parse_entry(json_object)
        except MALFORMED_ENTRY_ERRORS:
            return json_object

    for item in _decode_items(text, path, json.JSONDecoder(object_hook=parse_if_entry)):
        yield item if isinstance(item, ResultEntry) else parse_entry(item)


def _decode_items(text: str, path: Path, decoder: json.JSONDecoder) -> Iterator[Any]:
    """Yield each top-level JSON value of the text. For a list, yield its items instead."""
    position = 0
    while match := _NON_SPACE.search(text, position):
        value, position = _decode_value(text, match.start(), path, decoder)
        if isinstance(value, list):
            yield from value
        else:
            yield value


def _decode_value(text: str, start: int, path: Path, decoder: json.JSONDecoder) -> tuple[Any, int]:
    """Return the JSON value that begins at index ``start``, and the index just after its end."""
    try:
        return decoder.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None


def _parse_jsonl_record(record: JsonObject, path: Path) -> ResultEntry:
    """Parse one image's record, as `Detections.to_dict` returns it."""
    if int(record.get("version", RECORD_VERSION)) > RECORD_VERSION:
        raise InputError(
            f"{path}: the file has the newer format version {record['version']}; upgrade npyolox"
        )
    if record.get("frame") is not None:
        raise InputError(f"{path}: the file holds video frames; give the results of still images")
    source = record.get("source")
    if source is not None and not isinstance(source, str):
        raise TypeError(f"the source must be a string or null, got {source!r}")

    flat_rows = array("d")  # Each detection adds x1, y1, x2, y2, confidence and class id.
    class_names = {}
    for detection in record["detections"]:
        if detection.get("class_name"):
            class_names[int(detection["class_id"])] = str(detection["class_name"])
        flat_rows.extend(make_row(detection["box"], detection["confidence"], detection["class_id"]))

    image_shape = None
    if record.get("height") and record.get("width"):
        image_shape = (int(record["height"]), int(record["width"]))
    return ResultEntry(source, flat_rows, class_names, image_shape)


def _parse_coco_result(result: JsonObject) -> ResultEntry:
    """Parse one COCO detection. Its category id is stored in place of a class id."""
    left, top, width, height, score, category_id = make_row(
        result["bbox"], result["score"], result["category_id"]
    )
    right = round(left + width, COMPUTED_CORNER_DECIMALS)
    bottom = round(top + height, COMPUTED_CORNER_DECIMALS)

    image_id = result["image_id"]
    if isinstance(image_id, float):
        image_id = int(image_id)
    image_key = sys.intern(str(image_id))  # One shared string for each image saves memory.
    return ResultEntry(image_key, array("d", [left, top, right, bottom, score, category_id]))
