"""A YOLO data set as ground truth."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from npyolox._base.files import read_text
from npyolox.conventions.class_names import MAX_CLASSES
from npyolox.errors import InputError
from npyolox.io.annotations import AnnotatedImage, Annotations, Category
from npyolox.io.names import name_lists_from_data, read_name_lists, read_yaml
from npyolox.io.pairing import pair_names
from npyolox.io.results.readers import is_label_file
from npyolox.photos.images import read_image_shape

_SLACK = 0.05  # of the photo: how far a label may reach beyond it


def read_yolo_dataset(path: Path, photos: list[str]) -> Annotations:
    """Read the labels of these photos. ``path`` is a ``data.yaml``, its folder, or ``labels/``."""
    folder = path if path.is_dir() else path.parent
    names = _names(path) if path.is_file() else _names_near(folder)
    labels = _beside(photos, folder.parent if folder.name == "labels" else folder)
    labels = labels or _by_name(
        photos, folder / "labels" if (folder / "labels").is_dir() else folder
    )
    # A data.yaml may lie anywhere, and then the photos' own place leads to their labels.
    labels = labels or (_beside(photos, None) if path.is_file() else {})
    if not labels:
        raise InputError(f"{path}: it has a label file for none of the photos")

    images, rows = [], []
    for index, photo in enumerate(photos):
        height, width = shape = read_image_shape(photo)
        images.append(AnnotatedImage(index + 1, photo, shape))
        for class_id, *fractions in _read_label(labels[photo], names) if photo in labels else ():
            box = np.multiply(fractions, (width, height) * 2)
            rows.append((*box, box[2] * box[3], 0, index, class_id))
    boxes = np.array(rows, np.float64).reshape(-1, 8)
    names = names or tuple(map(str, range(int(boxes[:, 7].max(initial=0)) + 1)))
    truth = Annotations(images, [Category(*pair) for pair in enumerate(names)], boxes)
    if unlabelled := len(photos) - len(labels):
        truth.notes.append(f"{unlabelled} photo(s) have no label file, and count as empty.")
    return truth


def _names(path: Path) -> tuple[str, ...]:
    settings = read_yaml(path)
    if isinstance(settings, dict) and "kpt_shape" in settings:
        raise InputError(f"{path}: a keypoint data set; give one of boxes")
    if isinstance(settings, dict) and "names" not in settings and "nc" in settings:
        return ()
    readings = name_lists_from_data(settings, path)
    return max(readings, key=len)  # here an id is a class's own number, whatever the gaps


def _names_near(folder: Path) -> tuple[str, ...]:
    """Look for names from ``labels/`` up to the root of a set with splits."""
    above = Path(os.path.abspath(folder)).parents
    steps = 2 if "labels" in (folder.name, above[0].name if above else "") else 1
    is_split = (folder / "labels").is_dir() or steps == 2
    for place in folder, folder / "labels", *(list(above)[:steps] if is_split else ()):
        for name in "data.yaml", "data.yml", "dataset.yaml":
            if (place / name).is_file():
                return _names(place / name)
        for name in "classes.txt", "obj.names":
            if (place / name).is_file():
                return read_name_lists(place / name)[0]
    return ()


def _beside(photos: list[str], within: Path | None) -> dict[str, Path]:
    """Find labels as trainers do: in ``labels`` for the last ``images`` of a photo's path."""
    found = {}
    for photo in photos:
        before, _, after = os.path.abspath(photo).rpartition(f"{os.sep}images{os.sep}")
        label = Path(before, "labels", after).with_suffix(".txt")
        inside = within is None or label.is_relative_to(os.path.abspath(within))
        if before and inside and label.is_file():
            found[photo] = label
    return found


def _by_name(photos: list[str], folder: Path) -> dict[str, Path]:
    files = filter(is_label_file, folder.rglob("*.txt"))
    named = {
        file.relative_to(folder).as_posix().replace("/labels/", "/")[:-4]: file for file in files
    }
    labels = {photo: named[name] for photo, name in pair_names(photos, named).items()}
    # Splits reuse stems. Where a folder of photos has one of labels of its name, no other counts.
    splits = {split for label in named.values() for split in label.relative_to(folder).parts[:-1]}
    return {
        photo: label
        for photo, label in labels.items()
        if (split := Path(photo).parent.name) not in splits
        or split in label.relative_to(folder).parts
    }


def _read_label(path: Path, names: tuple[str, ...]) -> list[tuple[float, ...]]:
    """Return each line's class, and its left, top, width and height as fractions."""
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            class_id, *values = map(float, line.split())
        except ValueError:
            values = []
        if len(values) == 4:
            size = np.array(values[2:])
            corner = values[:2] - size / 2
        elif len(values) >= 6 and len(values) % 2 == 0:  # a polygon
            points = np.reshape(values, (-1, 2))
            corner, size = points.min(0), np.ptp(points, 0)
        else:
            raise InputError(f"{where}: expected class cx cy w h, got {line!r}")
        if not class_id.is_integer() or not 0 <= class_id < (len(names) or MAX_CLASSES):
            raise InputError(f"{where}: the data set has no class {class_id:g}")
        if not all(0 <= value <= 1 + _SLACK for value in (*size, *(corner + size / 2))):
            raise InputError(f"{where}: a box must be given in fractions of the photo, 0 to 1")
        rows.append((class_id, *corner, *size))
    return rows
