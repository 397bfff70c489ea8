"""Read results back: ours in any format, or a port's."""

from __future__ import annotations

import filecmp
import itertools
import json
import os
import re
from array import array as packed
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from npyolox._base.arrays import Array, Shape, as_floats
from npyolox._base.files import PathLike, parse_json, read_text
from npyolox.detections import RECORD_VERSION, Detections
from npyolox.errors import InputError
from npyolox.io.pairing import pair_names
from npyolox.io.results.coco import CocoIds
from npyolox.io.results.form import Form
from npyolox.io.results.run_files import SHARD, RunFiles, check_finished
from npyolox.io.results.table import Row, read_objects, read_table
from npyolox.io.results.writers import Record
from npyolox.io.tensors import TENSOR_SUFFIXES, read_tensor
from npyolox.ops.boxes import cxcywh_to_xyxy

Kind = Literal["csv", "jsonl", "coco", "yolo"]
Rows = dict[str | None, Array]
RESULT_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", *TENSOR_SUFFIXES)
_OUR_STEM = re.compile(rf"detections({SHARD.pattern})?", re.IGNORECASE)
_SPACE, _COMMA = re.compile(r"\s*"), re.compile(r"\s*(,?)\s*")


@dataclass
class Results:
    """The rows of a results file, by the file's own name for each image.

    Attributes:
        rows: ``[N, 6]``: box, confidence, class. The key is ``None`` if the file
            names no image. For ``yolo`` the box is normalised cxcywh, and for ``coco`` the
            class is a category id.
        names: The class names that the file gives, by class id.
        shapes: The (height, width) that it gives for each image.
    """

    path: str
    kind: Kind
    rows: Rows
    names: dict[int, str]
    shapes: dict[str | None, Shape]

    def __post_init__(self) -> None:
        for rows in self.rows.values():
            if not (np.isfinite(rows[:, 5]) & (rows[:, 5] == rows[:, 5].round())).all():
                raise InputError(
                    f"{self.path}: a class id is not a whole number; the order of the columns "
                    "should be x1,y1,x2,y2,confidence,class_id (compare takes another with "
                    "--form columns=...)"
                )

    def keys_of(self, sources: list[str], ids: CocoIds) -> dict[str, str]:
        """Return this file's name for each photo that it mentions."""
        if self.kind == "coco":
            return {s: key for s in sources if (key := str(ids.images[s])) in self.rows}
        pairs = pair_names(sources, (name for name in self.rows if name is not None))
        return {source: key for source, key in pairs.items() if not is_other_file(key, source)}

    def detections(self, key: str | None, image_shape: Shape, ids: CocoIds) -> Detections:
        """Return one image's rows in the photo's pixels. An absent image has none."""
        table = np.array(self.rows.get(key, []), np.float64).reshape(-1, 6)
        if self.kind == "yolo":
            table[:, :4] = cxcywh_to_xyxy(table[:, :4]) * (image_shape[::-1] * 2)
        if self.kind == "coco":
            table[:, 5] = ids.class_ids(table[:, 5].astype(int).tolist())
        return Detections.from_table(table)


def is_label_file(path: Path) -> bool:
    """Whether a text file in a labels folder is a photo's, and not hidden or the list of names."""
    return not path.name.startswith(".") and path.name != "classes.txt"


def is_other_file(name: str, photo: str) -> bool:
    """Whether a name in the results is a file here, and not this photo or a copy of it."""
    return os.path.isfile(name) and os.path.isfile(photo) and not filecmp.cmp(name, photo)


def as_detections(found: Any) -> Detections:
    """Take `Detections`, or ``[N, 6]`` rows of x1, y1, x2, y2, confidence, class."""
    if isinstance(found, Detections):
        return found
    table = as_floats("detections", found).astype(np.float64)
    table = table.reshape(0, 6) if table.shape == (0,) else table
    if table.ndim != 2 or table.shape[1] != 6 or (table[:, 5] != table[:, 5].round()).any():
        raise InputError(
            "detections must be [N, 6] rows of x1, y1, x2, y2, confidence and a whole class id, "
            f"got shape {list(table.shape)}"
        )
    return Detections.from_table(table)


def find_results(folder: Path) -> list[Path]:
    """Return the results in a folder: ``detections.*``, all shards of it, or ``labels/``."""
    check_finished(folder)
    if runs := RunFiles.all_in(folder):
        return list(dict.fromkeys(run.best_results() for run in runs))
    names = sorted(path for path in folder.iterdir() if path.name.lower().startswith("detections"))
    files = [path for path in names if path.suffix.lower() in RESULT_SUFFIXES]
    files = [path for path in files if _OUR_STEM.fullmatch(path.stem)] or files
    if len({SHARD.sub("", path.stem) + path.suffix for path in files}) > 1:
        raise InputError(f"{folder}: it holds {files[0].name} and {files[-1].name}; name one file")
    labels = folder if folder.name == "labels" else folder / "labels"
    return files or ([labels] if labels.is_dir() else [])


def read_results(
    path: PathLike, form: Form | None = None, class_names: Sequence[str] | None = None
) -> Results:
    """Read a port's results, or a file in any of our formats, or the folder that a run wrote.

    ``class_names`` are the model's, for a file that gives classes by name.
    """
    parts = find_results(Path(path)) if os.path.isdir(path) else [Path(path)]
    if not parts and any(Path(path).glob("*.txt")):  # YOLO's files, in a folder of any name
        parts = [Path(path)]
    if not parts:
        raise InputError(f"{path}: no detections.csv, .json, .jsonl or labels/ in this folder")
    numbers: dict[str | None, packed[float]] = {}  # lists of floats would take five times the room
    names: dict[int, str] = {}
    shapes: dict[str | None, Shape] = {}
    for part in parts:
        kind, entries = _read(part, names, shapes, form or Form(), class_names)
        done = 0
        try:
            for key, more in entries:
                if key not in numbers:
                    numbers[key] = packed("d")
                elif kind == "jsonl" and key is not None:
                    raise InputError(f"{part}: it has {key} twice; were two runs joined?")
                for row in more:
                    numbers[key].extend(row)
                done += 1
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            what = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{part}, entry {done + 1}: not a {kind} result ({what})") from error
    rows = {key: np.frombuffer(own).reshape(-1, 6) for key, own in numbers.items()}
    return Results(os.fspath(path), kind, rows, names, shapes)


Entries = Iterator[tuple[str | None, list[list[float]]]]


def _read(
    path: Path,
    names: dict[int, str],
    shapes: dict[str | None, Shape],
    form: Form,
    class_names: Sequence[str] | None,
) -> tuple[Kind, Entries]:
    """Return a file's format and entries. Reading those adds to ``names`` and ``shapes``."""
    if path.is_dir():
        files = (file for file in sorted(path.rglob("*.txt")) if is_label_file(file))
        return "yolo", (
            (file.relative_to(path).as_posix()[:-4], _yolo_rows(read_text(file), file))
            for file in files
        )
    if path.suffix.lower() in TENSOR_SUFFIXES:
        width = len(form.columns.split(":")) if form.columns else 6
        if (array := read_tensor(path)).size % width or array.shape[1:][-1:] not in ((), (width,)):
            raise InputError(
                f"{path}: expected rows of {width} numbers, got shape {list(array.shape)}; name "
                "other columns with --form columns=..."
            )
        rows = read_objects(array.reshape(-1, width).tolist(), path, form, class_names)
        return "csv", _table_entries(rows, names)
    text = read_text(path, "surrogateescape")  # a file's name need not be valid text
    if path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith(("[", "{")):
        if not text.strip() and path.suffix.lower() == ".json":
            parse_json(text, path)
        rest = _json_items(text, path)
        first = list(itertools.islice(rest, 1))
        items, keys = itertools.chain(first, rest), first[0] if first else {"image_id": None}
        if isinstance(keys, dict) and "detections" in keys:
            return "jsonl", (_jsonl_entry(item, path, names, shapes) for item in items)
        if isinstance(keys, dict) and "image_id" in keys:
            return "coco", map(_coco_entry, items)
        return "csv", _table_entries(read_objects(list(items), path, form, class_names), names)
    if path.suffix.lower() == ".txt" and not form.columns and _looks_like_yolo(text):
        return "yolo", iter([(path.stem, _yolo_rows(text, path))])
    return "csv", _table_entries(read_table(text, path, form, class_names), names)


def _table_entries(rows: Iterator[Row], names: dict[int, str]) -> Entries:
    for source, row, name in rows:
        if name and float(row[5]).is_integer():
            names[int(row[5])] = name
        yield source, [row]


def _json_items(text: str, path: Path) -> Iterator[Any]:
    """Yield the JSON values that follow one another in a text; of a list, its items, one by one."""
    decode = json.JSONDecoder().raw_decode

    def after(pattern: re.Pattern[str], position: int) -> re.Match[str]:
        match = pattern.match(text, position)
        assert match, "both patterns match nothing at all, too"
        return match

    try:
        position = 0
        while (position := after(_SPACE, position).end()) < len(text):
            if text[position] != "[":
                value, position = decode(text, position)
                yield value
                continue
            position = after(_SPACE, position + 1).end()
            more = not text.startswith("]", position)
            while more:
                value, position = decode(text, position)
                yield value
                gap = after(_COMMA, position)
                more, position = bool(gap[1]), gap.end()
            if not text.startswith("]", position):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
            position += 1
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None


def _record_rows(record: Record) -> list[list[float]]:
    return [_six(*row["box"], row["confidence"], row["class_id"]) for row in record["detections"]]


def _jsonl_entry(
    record: Record, path: Path, names: dict[int, str], shapes: dict[str | None, Shape]
) -> tuple[str | None, list[list[float]]]:
    if int(record.get("version", RECORD_VERSION)) > RECORD_VERSION:
        raise InputError(f"{path}: it has format version {record['version']}; upgrade npyolox")
    if record.get("frame") is not None:
        raise InputError(f"{path}: it holds video frames; give the results of still images")
    named = (row for row in record["detections"] if row.get("class_name"))
    names.update((int(row["class_id"]), str(row["class_name"])) for row in named)
    if record.get("height") and record.get("width"):
        shapes[record.get("source")] = int(record["height"]), int(record["width"])
    return record.get("source"), _record_rows(record)


def _coco_entry(row: Record) -> tuple[str, list[list[float]]]:
    left, top, width, height, score, category = _six(*row["bbox"], row["score"], row["category_id"])
    image = row["image_id"]
    key = str(int(image) if isinstance(image, float) else image)
    return key, [[left, top, round(left + width, 9), round(top + height, 9), score, category]]


def _six(*values: Any) -> list[float]:
    if len(values) != 6:
        raise ValueError(f"a box has {len(values) - 2} numbers, not 4")
    if None in values:
        raise ValueError("a number is null")
    return list(map(float, values))


def _looks_like_yolo(text: str) -> bool:
    """Its rows start with a whole class and end with a fraction; a table's do the opposite."""
    cells = text.lstrip().partition("\n")[0].split()
    return len(cells) in (5, 6) and cells[0].isdecimal() and cells[-1].startswith(("0.", "1.0"))


def _yolo_rows(text: str, path: Path) -> list[list[float]]:
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        if cells := line.split():
            try:
                rows.append(_six(*cells[1:], cells[0]))
            except ValueError:
                raise InputError(
                    f"{path}, line {number}: expected class cx cy w h confidence, got {line!r}"
                ) from None
    return rows
