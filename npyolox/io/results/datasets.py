"""Turn detection results into YOLO and COCO data sets that other tools can train on.

The registry in `formats` renders ``--format yolo-dataset`` and ``--format coco-dataset`` with these
functions. A record is the dict that `Detections.to_dict` returns for one photo. This module also
names the folder of each class for ``--crops``.
"""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from npyolox.io.datasets.annotation_table import (
    DATASET_VERSION,
    PRELABEL_COCO_DESCRIPTION,
    PRELABEL_YAML_HEADER,
)
from npyolox.io.results.writers import PIXEL_DECIMALS, Record, to_coco_bbox, yolo_lines

# Matches, within a relative path, a folder whose name is "images" plus any number of underscores.
_IMAGES_FOLDER = re.compile(r"(^|(?<=/))(?P<folder>images_*)/")

_UNSAFE_IN_FOLDER_NAME = re.compile(
    r'[\x00-\x1f<>:"/\\|?*]'  # characters that Windows forbids
    r"|[\ud800-\udfff]"  # surrogates, which UTF-8 cannot encode
    r"|^[. ]+|[. ]+$"  # dots and spaces at either end
)
_WINDOWS_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)

# Common file systems limit a name to 255 bytes, and a character takes up to four bytes in UTF-8.
# This chosen length, in characters, stays below that limit even with a class id in front.
_MAX_FOLDER_NAME_LENGTH = 50


def dataset_stems(relative_names: dict[str, str]) -> dict[str, str]:
    """Return each photo's unique path, without a suffix, under ``images/`` and ``labels/``.

    Args:
        relative_names: Maps each photo's path to its path relative to the folder that holds all
            the photos. The data set has the same subfolders as that folder.
    """
    # Data loaders find a label by replacing the last "images" folder in the photo's path with
    # "labels", so no subfolder may be called "images". Such a folder becomes "images_", and an
    # existing "images_" becomes "images__" so that the two stay distinct.
    safe_names = {
        path: _IMAGES_FOLDER.sub(r"\g<folder>_/", name) for path, name in relative_names.items()
    }

    # Stems are compared without letter case, because some file systems ignore it.
    stem_counts = Counter(os.path.splitext(name)[0].casefold() for name in safe_names.values())
    used_stems = set(stem_counts)
    stems = {}
    for path in sorted(safe_names, key=lambda path: safe_names[path]):
        stem, _ = os.path.splitext(safe_names[path])
        if stem_counts[stem.casefold()] > 1:
            # Photos such as a.jpg and a.png would share a label file, so they keep their suffixes.
            stem = safe_names[path]
            while stem.casefold() in used_stems:
                stem += "_"
            used_stems.add(stem.casefold())
        stems[path] = stem
    return stems


def restore_source_folders(stem: str) -> str:
    """Undo the renaming of ``images`` folders in a stem that `dataset_stems` returned."""
    return _IMAGES_FOLDER.sub(lambda match: match["folder"].removesuffix("_") + "/", stem)


def class_folders(names: Sequence[str]) -> list[str]:
    """Return a folder name for each class name that is valid on every operating system.

    The class id is put in front of a name that two classes would share, or that Windows reserves.
    If another class already has the resulting name, underscores are appended.
    """
    safe_names = [
        _UNSAFE_IN_FOLDER_NAME.sub("_", name[:_MAX_FOLDER_NAME_LENGTH]) or "_" for name in names
    ]
    name_counts = Counter(name.casefold() for name in safe_names)
    used_names = set(name_counts)
    folders = []
    for class_id, name in enumerate(safe_names):
        folder = name
        if name_counts[name.casefold()] > 1 or _WINDOWS_DEVICE_NAME.fullmatch(name):
            folder = f"{class_id}_{name}"
            while folder.casefold() in used_names:
                folder += "_"
            used_names.add(folder.casefold())
        folders.append(folder)
    return folders


def label_text(record: Record, num_classes: int) -> str:
    """Return the text of one photo's YOLO label file, with a ``class cx cy w h`` line per box."""
    trainable_record = {**record, "detections": _trainable_detections(record, num_classes)}
    lines = yolo_lines(trainable_record, with_confidence=False)
    unique_lines = dict.fromkeys(lines)
    return "".join(unique_lines)


def data_yaml(names: Sequence[str]) -> str:
    """Return the text of a YOLO data set's ``data.yaml``.

    The file has no ``path`` key, so data loaders look for ``images`` next to the file itself. It
    has no ``nc`` key either, because CVAT takes every key that it does not know for a split.
    """
    import yaml

    settings = {"train": "images", "val": "images", "names": list(names)}
    # safe_dump escapes characters outside ASCII, which matters because data loaders open the file
    # in the system's default encoding.
    settings_text = yaml.safe_dump(settings, sort_keys=False)
    return f"{PRELABEL_YAML_HEADER}{DATASET_VERSION}\n{settings_text}"


def classes_text(names: Sequence[str]) -> str:
    """Return the text of ``classes.txt``, from which Label Studio reads one name per line."""
    return "".join(" ".join(name.splitlines()) + "\n" for name in names)


def annotation_lines(
    records: Iterable[Record],
    files: dict[str, str],
    names: Sequence[str],
    shard: tuple[int, int],
    copies: dict[str, str],
) -> Iterator[str]:
    """Yield the text of a COCO annotations file in pieces.

    A run may be split into shards, each of which processes some of the photos and writes a separate
    file. The image ids and annotation ids are unique across all shards, so the files can be merged.

    Args:
        records: The results of this shard.
        files: Maps each photo's path to its name in the data set, for the photos of all shards.
        names: The class names.
        shard: The index of this shard, and the number of shards.
        copies: Maps each photo's path to the name of its copy in ``images/``, if the run makes
            copies. The file then lists the copies, because trainers can read all of those.
    """
    sorted_sources = sorted(files, key=lambda source: files[source])
    image_ids = {source: image_id for image_id, source in enumerate(sorted_sources, 1)}
    # Shard 0 of 3 uses the annotation ids 1, 4, 7, ..., shard 1 uses 2, 5, 8, ..., and so on.
    shard_index, shard_count = shard
    annotation_id = shard_index + 1

    info = {"description": PRELABEL_COCO_DESCRIPTION, "version": str(DATASET_VERSION)}
    categories = [{"id": class_id + 1, "name": name} for class_id, name in enumerate(names)]
    yield f'{{"info": {json.dumps(info)}, "licenses": [],\n'
    yield f'"categories": {json.dumps(categories)},\n"annotations": ['

    # The images come last in the file, so that the records have to be read only once.
    image_lines = []
    separator = "\n"
    for record in records:
        image_id = image_ids[record["source"]]
        original_name = files[record["source"]]
        image = {
            "id": image_id,
            "file_name": copies.get(record["source"], original_name),
            "width": record["width"],
            "height": record["height"],
        }
        if image["file_name"] != original_name:
            image["original_name"] = original_name
        image_lines.append(json.dumps(image))
        for detection in _trainable_detections(record, len(names)):
            yield separator + json.dumps(_to_coco_annotation(detection, annotation_id, image_id))
            separator = ",\n"
            annotation_id += shard_count
    yield '\n],\n"images": [\n' + ",\n".join(image_lines) + "\n]}\n"


def _to_coco_annotation(
    detection: dict[str, Any], annotation_id: int, image_id: int
) -> dict[str, Any]:
    x1, y1, x2, y2 = detection["box"]
    return {
        "id": annotation_id,
        "image_id": image_id,
        "category_id": detection["class_id"] + 1,
        "bbox": to_coco_bbox(detection["box"]),
        "area": round((x2 - x1) * (y2 - y1), PIXEL_DECIMALS),
        "iscrowd": 0,
        "segmentation": [],
        "score": detection["confidence"],
    }


def _trainable_detections(record: Record, num_classes: int) -> list[dict[str, Any]]:
    """Return a record's detections, clipped to the photo.

    Empty boxes and class ids that have no name are omitted, because data loaders reject them.
    """
    detections = []
    for detection in record["detections"]:
        x1, y1, x2, y2 = detection["box"]
        left = _clip(x1, record["width"])
        top = _clip(y1, record["height"])
        right = _clip(x2, record["width"])
        bottom = _clip(y2, record["height"])
        has_area = left < right and top < bottom
        if has_area and detection["class_id"] < num_classes:
            detections.append({**detection, "box": [left, top, right, bottom]})
    return detections


def _clip(coordinate: float, max_coordinate: int) -> float:
    return min(max(coordinate, 0), max_coordinate)
