"""Read a YOLO data set as ground truth, for ``npyolox eval``.

In a YOLO data set, each photo has a ``.txt`` label file with one line for each object. The class
names are in a ``data.yaml`` or in a plain list. The photos are often divided into splits, such as
``train`` and ``val``, and the labels are then in ``labels/val/`` or in ``val/labels/``.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npyolox._base.arrays import Shape
from npyolox._base.files import read_text
from npyolox.conventions.class_names import MAX_CLASSES
from npyolox.errors import InputError
from npyolox.io.annotations import AnnotatedBox, AnnotatedImage, Annotations, Category, stack_boxes
from npyolox.io.names import name_lists_from_data, read_name_lists, read_yaml
from npyolox.io.pairing import pair_names
from npyolox.io.results.yolo_results import is_label_file
from npyolox.photos.images import read_image_shape

# The largest accepted size or centre coordinate of a box, as a fraction of the photo's size. The
# limit allows a box to be slightly too large, but rejects labels that are in pixels. The margin
# above 1 is chosen, not measured.
_MAX_FRACTION = 1.05

_MIN_POLYGON_POINTS = 3


class _YoloLabel(NamedTuple):
    """One object from a label file. The box is in fractions of the photo's size."""

    class_id: int
    left: float
    top: float
    width: float
    height: float


def read_yolo_dataset(path: Path, photos: list[str]) -> Annotations:
    """Read the labels of the given photos. A photo without a label file has no objects.

    Args:
        path: A ``data.yaml`` file, the data set's folder, or its ``labels/`` folder.
        photos: The paths of the photos.
    """
    class_names = _read_yaml_class_names(path) if path.is_file() else _find_class_names(path)
    label_files = _find_label_files(path, photos)
    if not label_files:
        raise InputError(f"{path}: the data set has a label file for none of the photos")

    images = []
    boxes = []
    for image_index, photo in enumerate(photos):
        shape = read_image_shape(photo)
        images.append(AnnotatedImage(id=image_index + 1, name=photo, shape=shape))
        if photo in label_files:
            for label in _read_label_file(label_files[photo], class_names):
                boxes.append(_to_annotated_box(label, shape, image_index))

    if not class_names:  # Each class is then named by its id.
        max_class_id = max((box.category_index for box in boxes), default=0)
        class_names = tuple(str(class_id) for class_id in range(max_class_id + 1))
    categories = [Category(class_id, name) for class_id, name in enumerate(class_names)]

    annotations = Annotations(images, categories, stack_boxes(boxes))
    unlabelled_count = len(photos) - len(label_files)
    if unlabelled_count:
        annotations.notes.append(
            f"{unlabelled_count} photo(s) have no label file, and count as empty."
        )
    return annotations


def _read_yaml_class_names(path: Path) -> tuple[str, ...]:
    """Return the class names in a ``data.yaml``, or ``()`` if it gives only a class count."""
    settings = read_yaml(path)
    if isinstance(settings, dict):
        if "kpt_shape" in settings:
            raise InputError(f"{path}: this is a keypoint data set; give a data set of boxes")
        if "nc" in settings and "names" not in settings:
            return ()
    # Label files use the ids in data.yaml directly, even if those ids have gaps. The longest
    # candidate is the list that keeps the gaps, so that each name stays at the index of its id.
    return max(name_lists_from_data(settings, path), key=len)


def _find_class_names(folder: Path) -> tuple[str, ...]:
    """Return the class names from a file in or near the folder, or ``()`` if there is no file."""
    for search_folder in _folders_to_search_for_names(folder):
        for file_name in ("data.yaml", "data.yml", "dataset.yaml"):
            if (search_folder / file_name).is_file():
                return _read_yaml_class_names(search_folder / file_name)
        for file_name in ("classes.txt", "obj.names"):
            if (search_folder / file_name).is_file():
                return read_name_lists(search_folder / file_name)[0]
    return ()


def _folders_to_search_for_names(folder: Path) -> list[Path]:
    """Return the folder, its ``labels/``, and the parents that could be the data set's root."""
    absolute_folder = Path(os.path.abspath(folder))
    if folder.name == "labels" or absolute_folder.parent.name == "labels":
        parent_count = 2  # The folder may be ROOT/val/labels or ROOT/labels/val.
    elif (folder / "labels").is_dir():
        parent_count = 1  # The folder may be ROOT/val.
    else:
        parent_count = 0
    return [folder, folder / "labels", *absolute_folder.parents[:parent_count]]


def _find_label_files(path: Path, photos: list[str]) -> dict[str, Path]:
    """Map each photo to its label file, using the first of three methods that finds any labels."""
    folder = path if path.is_dir() else path.parent

    # First, the photos may be inside the data set, in an images/ folder next to labels/.
    conventional_files = _find_labels_by_convention(photos)
    dataset_root = os.path.abspath(folder.parent if folder.name == "labels" else folder)
    files_in_dataset = {
        photo: file
        for photo, file in conventional_files.items()
        if file.is_relative_to(dataset_root)
    }
    if files_in_dataset:
        return files_in_dataset

    # Second, the photos may be somewhere else, and have the same names as the label files.
    labels_folder = folder / "labels" if (folder / "labels").is_dir() else folder
    files_with_same_name = _find_labels_by_name(photos, labels_folder)
    if files_with_same_name:
        return files_with_same_name

    # Third, a data.yaml may be stored away from both the photos and their labels.
    return conventional_files if path.is_file() else {}


def _find_labels_by_convention(photos: list[str]) -> dict[str, Path]:
    """Find labels as YOLO trainers do: replace the last ``images`` in a path with ``labels``."""
    label_files = {}
    for photo in photos:
        prefix, _, relative_path = os.path.abspath(photo).rpartition(f"{os.sep}images{os.sep}")
        label_file = Path(prefix, "labels", relative_path).with_suffix(".txt")
        if prefix and label_file.is_file():
            label_files[photo] = label_file
    return label_files


def _find_labels_by_name(photos: list[str], folder: Path) -> dict[str, Path]:
    """Find the label file with each photo's name, in the folder or any of its subfolders."""
    file_by_name = {}
    for file in folder.rglob("*.txt"):
        if is_label_file(file):
            # val/labels/1.txt gets the name val/1, so that it matches the photo val/1.jpg.
            relative_stem = file.relative_to(folder).with_suffix("").as_posix()
            file_by_name[relative_stem.replace("/labels/", "/")] = file

    subfolder_names: set[str] = set()
    for file in file_by_name.values():
        subfolder_names.update(file.relative_to(folder).parent.parts)

    # Different splits often reuse file names. If a photo's folder is named after a split, such as
    # val/, a label file from any other split belongs to a different photo.
    label_files = {}
    for photo, name in pair_names(photos, file_by_name).items():
        file = file_by_name[name]
        photo_folder_name = Path(photo).parent.name
        is_photo_in_a_split = photo_folder_name in subfolder_names
        is_label_in_same_split = photo_folder_name in file.relative_to(folder).parts
        if is_label_in_same_split or not is_photo_in_a_split:
            label_files[photo] = file
    return label_files


def _read_label_file(path: Path, class_names: tuple[str, ...]) -> list[_YoloLabel]:
    class_count = len(class_names) if class_names else MAX_CLASSES
    return [
        _parse_label(line, class_count, f"{path}, line {line_number}")
        for line_number, line in enumerate(read_text(path).split("\n"), 1)
        if line.strip()
    ]


def _parse_label(line: str, class_count: int, location: str) -> _YoloLabel:
    """Parse ``class cx cy w h``, or a polygon ``class x y x y ...`` as its bounding box."""
    format_problem = f"{location}: expected class cx cy w h, got {line!r}"
    try:
        class_id, *coordinates = [float(value) for value in line.split()]
    except ValueError:
        raise InputError(format_problem) from None

    if len(coordinates) == 4:
        center_x, center_y, width, height = coordinates
        left = center_x - width / 2
        top = center_y - height / 2
    elif len(coordinates) % 2 == 0 and len(coordinates) >= 2 * _MIN_POLYGON_POINTS:
        points = np.reshape(coordinates, (-1, 2))
        left, top = points.min(axis=0)
        width, height = np.ptp(points, axis=0)
    else:
        raise InputError(format_problem)

    if not class_id.is_integer() or not 0 <= class_id < class_count:
        raise InputError(f"{location}: the data set has no class {class_id:g}")
    center_and_size = (left + width / 2, top + height / 2, width, height)
    if not all(0 <= value <= _MAX_FRACTION for value in center_and_size):
        raise InputError(f"{location}: a box must be given in fractions of the photo, 0 to 1")
    return _YoloLabel(int(class_id), left, top, width, height)


def _to_annotated_box(label: _YoloLabel, photo_shape: Shape, image_index: int) -> AnnotatedBox:
    """Convert a label from fractions of the photo to pixels."""
    photo_height, photo_width = photo_shape
    width = label.width * photo_width
    height = label.height * photo_height
    return AnnotatedBox(
        left=label.left * photo_width,
        top=label.top * photo_height,
        width=width,
        height=height,
        area=width * height,
        is_crowd=False,
        image_index=image_index,
        category_index=label.class_id,
    )
