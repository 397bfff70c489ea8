"""Read detection results back from disk, for ``npyolox compare`` and ``npyolox eval``.

The results may have been written by npyolox, or by a port (a user's own implementation of the
YOLOX pipeline). `read_results` is the entry point. It finds the files, passes each to the reader
of its format (`json_results`, `yolo_results` or `table`), and gathers the rows in a `Results`.
"""

from __future__ import annotations

import filecmp
import os
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from npyolox._base.arrays import Array, Shape, as_floats
from npyolox._base.files import PathLike, read_text
from npyolox.detections import Detections
from npyolox.errors import InputError
from npyolox.io.pairing import pair_names
from npyolox.io.results.coco import CocoIds
from npyolox.io.results.form import PortFormat
from npyolox.io.results.json_results import MALFORMED_ENTRY_ERRORS, read_json_results
from npyolox.io.results.rows import (
    BOX_COLUMNS,
    CLASS_ID_COLUMN,
    ROW_LENGTH,
    ResultEntry,
    ResultFormat,
    ResultStream,
)
from npyolox.io.results.run_files import SHARD_TAG, RunFiles, check_finished
from npyolox.io.results.table import read_tensor_table, read_text_table
from npyolox.io.results.yolo_results import (
    looks_like_yolo_labels,
    parse_yolo_results,
    read_yolo_folder,
)
from npyolox.io.tensors import TENSOR_SUFFIXES
from npyolox.ops.boxes import cxcywh_to_xyxy

RESULT_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", *TENSOR_SUFFIXES)

# Matches "detections", and a shard's "detections-0-of-4".
_STANDARD_STEM = re.compile(rf"detections({SHARD_TAG.pattern})?", re.IGNORECASE)


@dataclass
class Results:
    """The contents of a results file or folder.

    Each image is identified by its key, which is the name or id that the file uses for the image.
    Rows that do not say which image they belong to have the key ``None``.

    Attributes:
        path: The file or folder that was read.
        format: The format of the results.
        rows: For each image key, an ``[N, 6]`` array of x1, y1, x2, y2, confidence and class id.
            In the ``yolo`` format, the box is cx, cy, w, h in fractions of the photo instead.
            In the ``coco`` format, the last column is a category id instead.
        class_names: The class names that the file states, by class id.
        image_shapes: The (height, width) of each image whose size the file states, by image key.
        has_megvii_rows: Whether the rows were converted from Megvii's seven columns, whose boxes
            are normally in the pixels of the model's input.
    """

    path: str
    format: ResultFormat
    rows: dict[str | None, Array]
    class_names: dict[int, str]
    image_shapes: dict[str | None, Shape]
    has_megvii_rows: bool = False

    def __post_init__(self) -> None:
        for image_rows in self.rows.values():
            class_ids = image_rows[:, CLASS_ID_COLUMN]
            is_integer = np.isfinite(class_ids) & (class_ids == class_ids.round())
            if not is_integer.all():
                raise InputError(
                    f"{self.path}: a class id is not a whole number; the order of the columns "
                    "should be x1,y1,x2,y2,confidence,class_id (compare accepts another order "
                    "with --form columns=...)"
                )

    def image_keys_for(self, sources: list[str], ids: CocoIds) -> dict[str, str]:
        """Map each photo's path to its image key, omitting photos that are not in the results."""
        if self.format == "coco":
            keys = {source: str(ids.image_ids[source]) for source in sources}
            return {source: key for source, key in keys.items() if key in self.rows}
        keys = pair_names(sources, [key for key in self.rows if key is not None])
        return {source: key for source, key in keys.items() if not is_different_file(key, source)}

    def detections(self, key: str | None, image_shape: Shape, ids: CocoIds) -> Detections:
        """Return one image's detections, with boxes in pixels and with the model's class ids.

        The detections are empty if the results do not have the key.
        """
        rows = np.array(self.rows.get(key, []), np.float64).reshape(-1, ROW_LENGTH)
        if self.format == "yolo":
            height, width = image_shape
            corner_fractions = cxcywh_to_xyxy(rows[:, BOX_COLUMNS])
            rows[:, BOX_COLUMNS] = corner_fractions * (width, height, width, height)
        if self.format == "coco":
            category_ids = rows[:, CLASS_ID_COLUMN].astype(int).tolist()
            rows[:, CLASS_ID_COLUMN] = ids.to_class_ids(category_ids)
        return Detections.from_table(rows)


def read_results(
    path: PathLike,
    form: PortFormat | None = None,
    class_names: Sequence[str] | None = None,
    *,
    allow_megvii_rows: bool = False,
) -> Results:
    """Read a results file in any supported format, or the results in a folder.

    Args:
        path: The file or folder.
        form: What the user stated about a table's columns and boxes with ``--form``.
        class_names: The model's class names, for a table that has names in place of class ids.
        allow_megvii_rows: Whether the caller can handle the unit of Megvii's seven columns.
    """
    collector = _EntryCollector()
    for result_path in _paths_to_read(path):
        stream = _open_results(result_path, form or PortFormat(), class_names)
        collector.add_stream(stream, result_path)
    if collector.has_megvii_rows and not allow_megvii_rows:
        raise InputError(
            f"{path}: only compare reads Megvii's seven columns; write boxes in the photo's pixels "
            "with one confidence, and add a header"
        )
    rows = {
        key: np.frombuffer(flat_rows).reshape(-1, ROW_LENGTH)
        for key, flat_rows in collector.flat_rows.items()
    }
    return Results(
        os.fspath(path),
        stream.format,
        rows,
        collector.class_names,
        collector.image_shapes,
        collector.has_megvii_rows,
    )


def find_results(folder: Path) -> list[Path]:
    """Return the paths of the results in a folder, or an empty list if there are none.

    The results are a ``detections.*`` file or a ``labels/`` folder. A run that was split into
    shards, which are parts that run separately, has one file for each shard.
    """
    check_finished(folder)
    runs = RunFiles.all_in(folder)
    if runs:
        # Shards share one labels/ folder, which must be listed only once.
        return list(dict.fromkeys(run.most_detailed_results() for run in runs))
    files = _find_detections_files(folder)
    if files:
        return files
    labels_folder = folder if folder.name == "labels" else folder / "labels"
    return [labels_folder] if labels_folder.is_dir() else []


def is_different_file(name: str, photo: str) -> bool:
    """Return whether an image name from the results is an existing file that is not this photo.

    The contents are compared, so a copy of the photo counts as the same photo.
    """
    return os.path.isfile(name) and os.path.isfile(photo) and not filecmp.cmp(name, photo)


def as_detections(detections: Any) -> Detections:
    """Convert ``[N, 6]`` rows of x1, y1, x2, y2, confidence and class id to `Detections`.

    A `Detections` object is returned unchanged.
    """
    if isinstance(detections, Detections):
        return detections
    rows = as_floats("detections", detections).astype(np.float64)
    if rows.shape == (0,):
        rows = rows.reshape(0, ROW_LENGTH)
    if rows.ndim == 2 and rows.shape[1] == ROW_LENGTH:
        class_ids = rows[:, CLASS_ID_COLUMN]
        if (class_ids == class_ids.round()).all():
            return Detections.from_table(rows)
    raise InputError(
        "detections must be [N, 6] rows of x1, y1, x2, y2, confidence and an integer class id, "
        f"got shape {list(rows.shape)}"
    )


def _find_detections_files(folder: Path) -> list[Path]:
    """Return the one ``detections*`` file of a folder, or all shards of that file."""
    files = [
        path
        for path in sorted(folder.iterdir())
        if path.name.lower().startswith("detections") and path.suffix.lower() in RESULT_SUFFIXES
    ]
    # A name such as detections_old.csv is used only if no file has the standard name.
    standard_files = [path for path in files if _STANDARD_STEM.fullmatch(path.stem)]
    if standard_files:
        files = standard_files

    names_without_shard = {SHARD_TAG.sub("", path.stem) + path.suffix for path in files}
    if len(names_without_shard) > 1:
        raise InputError(
            f"{folder}: the folder holds both {files[0].name} and {files[-1].name}; name one file"
        )
    return files


def _paths_to_read(path: PathLike) -> list[Path]:
    """Return the files, or the folder of YOLO labels, that a path from the user refers to."""
    if not os.path.isdir(path):
        return [Path(path)]
    folder = Path(path)
    result_paths = find_results(folder)
    if result_paths:
        return result_paths
    if any(folder.glob("*.txt")):  # A folder of YOLO labels does not have to be called "labels".
        return [folder]
    raise InputError(f"{path}: no detections.csv, .json, .jsonl or labels/ in this folder")


def _open_results(path: Path, form: PortFormat, class_names: Sequence[str] | None) -> ResultStream:
    """Recognise the format of a file or labels folder, and pass it to that format's reader."""
    if path.is_dir():
        return ResultStream("yolo", read_yolo_folder(path))
    suffix = path.suffix.lower()
    if suffix in TENSOR_SUFFIXES:
        return ResultStream("csv", read_tensor_table(path, form, class_names))

    # The results contain the paths of photos, and a path does not have to be valid UTF-8.
    text = read_text(path, errors="surrogateescape")
    if suffix in (".json", ".jsonl") or text.lstrip().startswith(("[", "{")):
        return read_json_results(text, path, form, class_names)
    if suffix == ".txt" and not form.columns and looks_like_yolo_labels(text):
        entry = ResultEntry(path.stem, parse_yolo_results(text, path))
        return ResultStream("yolo", iter([entry]))
    return ResultStream("csv", read_text_table(text, path, form, class_names))


class _EntryCollector:
    """Gathers the entries of one or more results files, and groups their rows by image key."""

    def __init__(self) -> None:
        # An array takes 8 bytes for each number, whereas a list of floats takes 32.
        self.flat_rows: dict[str | None, array[float]] = {}
        self.class_names: dict[int, str] = {}
        self.image_shapes: dict[str | None, Shape] = {}
        self.has_megvii_rows = False

    def add_stream(self, stream: ResultStream, path: Path) -> None:
        """Add all entries of one file. A malformed entry is reported with its number."""
        entry_number = 1
        try:
            for entry in stream.entries:
                # JSONL has exactly one record for each image. Other formats repeat the key.
                is_repeated = entry.image_key is not None and entry.image_key in self.flat_rows
                if is_repeated and stream.format == "jsonl":
                    raise InputError(
                        f"{path}: {entry.image_key} is listed twice; were two runs joined?"
                    )
                self._add_entry(entry)
                entry_number += 1
        except InputError:  # An InputError is also a ValueError, but its message is complete.
            raise
        except MALFORMED_ENTRY_ERRORS as error:
            reason = f"the entry has no {error}" if isinstance(error, KeyError) else str(error)
            raise InputError(
                f"{path}, entry {entry_number}: not a {stream.format} result ({reason})"
            ) from error

    def _add_entry(self, entry: ResultEntry) -> None:
        if entry.image_key not in self.flat_rows:
            self.flat_rows[entry.image_key] = array("d")
        self.flat_rows[entry.image_key].extend(entry.flat_rows)
        self.has_megvii_rows |= entry.is_megvii_row
        if entry.class_names:
            self.class_names.update(entry.class_names)
        if entry.image_shape:
            self.image_shapes[entry.image_key] = entry.image_shape
