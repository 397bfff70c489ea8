"""Results as data sets that other tools train on, and the folders that crops go to."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from npyolox.io.results.writers import Record, yolo_lines

FORMAT_VERSION = 1
_UNSAFE = re.compile(r'[\x00-\x1f<>:"/\\|?*\ud800-\udfff]|^[. ]+|[. ]+$')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)  # on Windows
_LONGEST_FOLDER = 50  # characters, each of up to four bytes


def mirrored_stems(names: dict[str, str]) -> dict[str, str]:
    """Return each photo's place within ``images/`` and ``labels/``, without a suffix."""
    # Loaders find a label by replacing the last "images" in its photo's path.
    names = {path: re.sub(r"(?<![^/])(images_*)/", r"\1_/", own) for path, own in names.items()}
    sharing = Counter(os.path.splitext(name)[0].casefold() for name in names.values())
    stems, taken = {}, set(sharing)
    for path, name in sorted(names.items(), key=lambda item: item[1]):
        stem = os.path.splitext(name)[0]
        if sharing[stem.casefold()] > 1:  # a.jpg and a.png
            stem = name
            while stem.casefold() in taken:
                stem += "_"
            taken.add(stem.casefold())
        stems[path] = stem
    return stems


def class_folders(names: Sequence[str]) -> list[str]:
    """Return a folder's name for each class: one of its own, and safe on any system."""
    safe = [_UNSAFE.sub("_", name[:_LONGEST_FOLDER]) or "_" for name in names]
    counts = Counter(name.casefold() for name in safe)
    return [
        f"{index}_{name}" if counts[name.casefold()] > 1 or _DEVICE.fullmatch(name) else name
        for index, name in enumerate(safe)
    ]


def label_text(record: Record, classes: int) -> str:
    """Return a YOLO data set's five-column label file."""
    return "".join(dict.fromkeys(yolo_lines(_as_labels(record, classes), scores=False)))


def data_yaml(names: Sequence[str]) -> str:
    """Return a YOLO data set's settings. Without ``path``, loaders start from the file's folder."""
    import yaml

    settings = {"train": "images", "val": "images", "nc": len(names), "names": list(names)}
    # Escaped to ASCII, since loaders open it in the system's own encoding.
    return f"# npyolox data set, version {FORMAT_VERSION}\n" + yaml.safe_dump(
        settings, sort_keys=False
    )


def annotation_lines(
    records: Iterable[Record], files: dict[str, str], names: Sequence[str], shard: tuple[int, int]
) -> Iterator[str]:
    """Yield COCO annotations, whose ids no other shard uses.

    Args:
        files: The file name of every source of every shard.
    """
    ids = {source: number for number, source in enumerate(sorted(files, key=files.__getitem__), 1)}
    info = {"description": "Model-labelled by npyolox", "version": str(FORMAT_VERSION)}
    categories = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    yield f'{{"info": {json.dumps(info)}, "licenses": [],\n'
    yield f'"categories": {json.dumps(categories)},\n"annotations": ['
    images, separator, number = [], "\n", shard[0] + 1
    for record in records:
        image = {"id": ids[record["source"]], "file_name": files[record["source"]]}
        images.append(json.dumps({**image, "width": record["width"], "height": record["height"]}))
        for row in _as_labels(record, len(names))["detections"]:
            x1, y1, x2, y2 = row["box"]
            annotation = {
                "id": number,
                "image_id": image["id"],
                "category_id": row["class_id"] + 1,
                "bbox": [x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)],
                "area": round((x2 - x1) * (y2 - y1), 3),
                "iscrowd": 0,
                "segmentation": [],
                "score": row["confidence"],
            }
            yield separator + json.dumps(annotation)
            separator, number = ",\n", number + shard[1]
    yield '\n],\n"images": [\n' + ",\n".join(images) + "\n]}\n"


def _as_labels(record: Record, classes: int) -> Record:
    """Clip a record's boxes to its photo, and leave out what no loader takes."""
    rows = []
    for row in record["detections"]:
        sides = (record["width"], record["height"]) * 2
        box = [min(max(value, 0), side) for value, side in zip(row["box"], sides, strict=True)]
        if box[0] < box[2] and box[1] < box[3] and row["class_id"] < classes:
            rows.append({**row, "box": box})
    return {**record, "detections": rows}
