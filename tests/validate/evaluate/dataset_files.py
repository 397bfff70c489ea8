"""Helpers that write small data sets in each format, and the detections to score on them.

A data set is a dict from each photo's stem to a list of `LabelledObject`. The photos are blank,
because the detections come from a results file and not from a model.
"""

import json
from pathlib import Path
from typing import NamedTuple

import yaml
from PIL import Image

# With sides that are powers of two, a box converts to fractions and back without rounding errors.
WIDTH = 256
HEIGHT = 128
NAMES = ["cat", "dog"]


class LabelledObject(NamedTuple):
    name: str
    left: float
    top: float
    width: float
    height: float


PETS = {
    "1": [LabelledObject("cat", 16, 16, 64, 32), LabelledObject("dog", 128, 64, 32, 48)],
    "2": [LabelledObject("dog", 64, 32, 96, 64)],
}
# These photos have the same names, but their objects are elsewhere.
OTHER_PETS = {
    "1": [LabelledObject("cat", 200, 8, 40, 20), LabelledObject("dog", 8, 96, 24, 24)],
    "2": [LabelledObject("dog", 208, 96, 32, 24)],
}


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def write_photos(folder, stems, colour="grey"):
    for stem in stems:
        path = Path(folder, f"{stem}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (WIDTH, HEIGHT), colour).save(path)


def write_yolo_labels(folder, dataset, names=NAMES, row_ending=""):
    for stem, objects in dataset.items():
        rows = [
            f"{names.index(name)} {(left + width / 2) / WIDTH} {(top + height / 2) / HEIGHT} "
            f"{width / WIDTH} {height / HEIGHT}{row_ending}\n"
            for name, left, top, width, height in objects
        ]
        write_text(Path(folder, f"{stem}.txt"), "".join(rows))


def write_data_yaml(file, /, names=NAMES, **settings):
    write_text(file, yaml.safe_dump({**settings, "names": names}))


def write_coco(path, dataset, names=NAMES, name_prefix=""):
    images = []
    annotations = []
    for image_id, (stem, objects) in enumerate(dataset.items(), 100):
        images.append({"id": image_id, "file_name": f"{name_prefix}{stem}.png"})
        for name, *bbox in objects:
            category_id = names.index(name) + 1
            annotations.append({"image_id": image_id, "category_id": category_id, "bbox": bbox})
    categories = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    contents = {"images": images, "categories": categories, "annotations": annotations}
    write_text(path, json.dumps(contents))


def write_voc_labels(folder, dataset, difficult_objects=()):
    for stem, objects in dataset.items():
        lines = [f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"]
        for labelled_object in objects:
            name, left, top, width, height = labelled_object
            is_difficult = labelled_object in difficult_objects
            lines.append(
                f"<object><name>{name}</name><difficult>{int(is_difficult)}</difficult><bndbox>"
                f"<xmin>{left + 1}</xmin><ymin>{top + 1}</ymin>"
                f"<xmax>{left + width}</xmax><ymax>{top + height}</ymax></bndbox></object>"
            )
        write_text(Path(folder, f"{stem}.xml"), "\n".join([*lines, "</annotation>"]))


def write_results(dataset, names=NAMES, path="results.jsonl"):
    """Write one detection for each object. Later objects get lower confidences."""
    lines = []
    confidence = 1.0
    for stem, objects in dataset.items():
        detections = []
        for name, left, top, width, height in objects:
            confidence *= 0.95
            detections.append(
                {
                    "box": [left, top, left + width, top + height],
                    "confidence": confidence,
                    "class_id": names.index(name),
                    "class_name": name,
                }
            )
        lines.append(json.dumps({"source": f"{stem}.png", "detections": detections}) + "\n")
    write_text(path, "".join(lines))


def read_report(command_result):
    """Return the JSON report of an `eval` command, which must have succeeded."""
    assert command_result.status == 0, command_result.err
    return json.loads(command_result.out)
