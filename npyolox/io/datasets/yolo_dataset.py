"""Read a YOLO data set as ground truth, for ``npyolox eval``.

In a YOLO data set, each photo has a ``.txt`` label file with one row for each object. The user
gives either the file that describes the data set (see `yolo_config`) or a folder of labels. This
module finds the photos and their label files, and `yolo_labels` parses the files.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from npyolox._base.files import common_folder
from npyolox.conventions.class_names import MAX_CLASSES
from npyolox.errors import InputError
from npyolox.io.datasets.annotation_table import AnnotatedImage, Annotations, Category, stack_boxes
from npyolox.io.datasets.label_files import (
    check_unlabelled_photos,
    find_labels_by_convention,
    find_labels_by_name,
    glob_ignoring_case,
    has_suffix,
    list_files,
    list_photos_if_any,
    mirrored_labels_folder,
    mirrored_photo_folder,
    name_label_files,
)
from npyolox.io.datasets.splits import (
    SPLIT_NAMES,
    choose_split,
    find_photos_in_splits,
    split_folders_of,
)
from npyolox.io.datasets.yolo_config import (
    MissingSplitError,
    YoloConfig,
    find_config_file,
    read_config,
)
from npyolox.io.datasets.yolo_labels import (
    LongRowFormat,
    holds_labels,
    prove_long_rows_are_polygons,
    read_label_rows,
    to_annotated_box,
)
from npyolox.io.names import read_name_lists
from npyolox.io.results.datasets import restore_source_folders
from npyolox.photos.images import read_image_shape

# The names that labelImg and Label Studio, darknet and CVAT, and Roboflow give to a class list.
_CLASS_LIST_PATTERNS = ("classes.txt", "*.names", "_darknet.labels")


class _LabelledPhotos(NamedTuple):
    """The photos to score, the label file of each photo that has one, and notes for the user."""

    photos: list[str]
    label_files: dict[str, str]
    notes: list[str]


def read_yolo_dataset(
    path: Path, photos: list[str] | None, split: str | None, long_row_format: LongRowFormat | None
) -> Annotations:
    """Read the labels of a YOLO data set. A photo without a label file has no objects.

    Args:
        path: A ``data.yaml``, a darknet ``.data`` file, or a folder that holds label files.
        photos: The paths of the photos, or ``None`` to take them from the data set.
        split: The split that the user asked for, if any.
        long_row_format: How to read a row with more than five numbers, if the user said so.
    """
    if path.is_dir():
        labels_folder = path / "labels" if (path / "labels").is_dir() else path
        config = _describe_folder(path, labels_folder)
        if config.split_paths or split:
            split, photos = _select_split(config, photos, split)
        photos = photos or _find_photos_of_folder(labels_folder)
        labelled_photos = _find_labels_in_folder(photos, labels_folder, config)
    else:
        config = read_config(path)
        if photos and split is None and _are_originals_of_prelabels(photos, config):
            labelled_photos = _find_labels_in_folder(photos, path.parent / "labels", config)
        else:
            split, photos = _select_split(config, photos, split)
            label_files = find_labels_by_convention(photos)
            labelled_photos = _check_conventional_labels(photos, label_files, path)

    annotations = _read_labels(labelled_photos, config, long_row_format)
    annotations.split = split
    return annotations


def _describe_folder(folder: Path, labels_folder: Path) -> YoloConfig:
    """Return the class names and the splits of a folder that has no ``data.yaml`` of its own."""
    config = _find_class_names(folder)
    config.location = folder
    config.split_paths = {}
    photo_folder = mirrored_photo_folder(labels_folder)
    config.base_folders = [Path(photo_folder or folder)]
    # The pre-labels of npyolox have the subfolders of their sources, which are not splits.
    if photo_folder and not config.started_as_prelabels:
        splits = [split for split in SPLIT_NAMES if Path(photo_folder, split).is_dir()]
        config.split_paths = {split: [split] for split in splits}
    return config


def _find_class_names(folder: Path) -> YoloConfig:
    """Read the nearest file that names the classes of a folder's labels."""
    absolute_folder = Path(os.path.abspath(folder))
    # The data set's root is two levels above ROOT/val/labels and ROOT/labels/val, and one level
    # above any other folder, such as ROOT/val or CVAT's ROOT/obj_train_data.
    is_labels_folder = "labels" in (absolute_folder.name, absolute_folder.parent.name)
    parents = list(absolute_folder.parents)[: 2 if is_labels_folder else 1]
    for search_folder in [folder, folder / "labels", *parents]:
        config_file = find_config_file(search_folder)
        if config_file:
            return read_config(config_file)
        for pattern in _CLASS_LIST_PATTERNS:
            files = glob_ignoring_case(search_folder, pattern)
            name_lists = {read_name_lists(file)[0] for file in files}
            if len(name_lists) > 1:
                raise InputError(
                    f"{search_folder} holds different class lists, such as {min(files).name} and "
                    f"{max(files).name}; copy the right one to {folder / 'classes.txt'}"
                )
            if name_lists:
                return YoloConfig(folder, name_lists.pop())
    return YoloConfig(folder)


def _are_originals_of_prelabels(photos: list[str], config: YoloConfig) -> bool:
    """Return whether npyolox wrote this ``data.yaml``, and the photos are not the copies in it.

    The copies may have been converted or deleted, so such photos find their labels by name.
    """
    has_original_splits = config.split_paths == {"val": ["images"], "train": ["images"]}
    if not config.started_as_prelabels or not has_original_splits:
        return False
    copies_folder = config.location.parent / "images"
    return not any(_is_inside(photo, copies_folder) for photo in photos)


def _select_split(
    config: YoloConfig, photos: list[str] | None, requested_split: str | None
) -> tuple[str | None, list[str]]:
    """Return the split and the photos to score. The split is ``None`` for photos outside all."""
    if photos is None:
        return _list_entire_split(config, requested_split)

    existing_splits = []

    def list_split_if_it_exists(split: str) -> list[str]:
        try:
            split_photos = config.list_photos(split)
        except MissingSplitError:
            if requested_split:
                raise
            return []
        if any(os.path.isfile(photo) for photo in split_photos):
            existing_splits.append(split)
        return split_photos

    split_and_photos = find_photos_in_splits(
        photos, config.split_paths, list_split_if_it_exists, requested_split, config.location
    )
    if split_and_photos:
        return split_and_photos

    # The photos may be in a part of the data set that has no entry in data.yaml, or the paths in
    # that file may be those of another machine. In both cases the photos keep their own labels.
    are_in_dataset = any(_is_inside(photos[0], folder) for folder in config.base_folders)
    if existing_splits and not are_in_dataset:
        raise InputError(
            f"{config.location}: the data set contains none of these photos, such as {photos[0]}; "
            "leave the photos out, or give the folder that directly holds their labels"
        )
    if len(split_folders_of(photos)) > 1:
        raise InputError(
            f"{config.location}: its paths do not lead to these photos, which are in several "
            "splits; correct the paths in the file, or give the photos of one split"
        )
    return None, photos


def _list_entire_split(config: YoloConfig, requested_split: str | None) -> tuple[str, list[str]]:
    """Return the name of the split to score and all its photos, which must exist."""
    if not config.split_paths and requested_split is None:
        raise InputError(
            f"{config.location} does not say where its photos are; give their folder as the "
            "first argument"
        )
    split = choose_split(config.split_paths, requested_split, config.location)
    photos = config.list_photos(split)
    if not photos:
        raise InputError(f"{config.location}: the split {split} lists no photos")
    for photo in photos:
        if not os.path.isfile(photo):
            raise InputError(
                f"{config.location}: the split {split} lists {photo}, which does not exist; "
                "correct the list, or give the photos and their labels folder"
            )
    return split, photos


def _find_photos_of_folder(labels_folder: Path) -> list[str]:
    """Return the photos that mirror a folder of labels, or that lie beside the labels."""
    photos = list_photos_if_any(mirrored_photo_folder(labels_folder) or labels_folder)
    if not photos:
        raise InputError(
            f"{labels_folder} has no photos with its labels; give their folder as the first "
            "argument"
        )
    return photos


def _find_labels_in_folder(photos: list[str], folder: Path, config: YoloConfig) -> _LabelledPhotos:
    """Find the photos' labels in a folder that the user named."""
    conventional_files = {
        photo: file
        for photo, file in find_labels_by_convention(photos).items()
        if _is_inside(file, folder)
    }
    if conventional_files:
        return _check_conventional_labels(photos, conventional_files, folder)

    files = list_files(folder, ".txt")
    file_by_name = name_label_files(files, folder)
    if config.started_as_prelabels:
        file_by_name = {restore_source_folders(name): file for name, file in file_by_name.items()}
    label_files = find_labels_by_name(photos, file_by_name)
    if not label_files:
        example = f"; it has files such as {files[0]}" if files else ""
        raise InputError(
            f"{folder}: the data set has a label file for none of the photos, such as "
            f"{photos[0]}{example}; name the folder that directly holds the labels of these photos"
        )
    notes = check_unlabelled_photos(
        photos, label_files, lambda: [file for file in files if holds_labels(file)]
    )
    return _LabelledPhotos(photos, label_files, notes)


def _check_conventional_labels(
    photos: list[str], label_files: dict[str, str], dataset: Path
) -> _LabelledPhotos:
    """Check the label files that were found beside the photos or in the mirrored folder."""
    if not label_files:
        raise InputError(
            f"{dataset}: the data set has a label file for none of the photos, such as "
            f"{photos[0]}; if the labels are elsewhere, give their folder instead"
        )
    notes = check_unlabelled_photos(photos, label_files, lambda: _list_labels_near(photos))
    return _LabelledPhotos(photos, label_files, notes)


def _list_labels_near(photos: list[str]) -> list[str]:
    """Return all label files in the places where the labels of these photos belong."""
    photo_folders = sorted({os.path.dirname(os.path.abspath(photo)) for photo in photos})
    labels_root = mirrored_labels_folder(common_folder(photo_folders))
    if labels_root:
        files = list_files(labels_root, ".txt")
    else:
        files = []
        for photo_folder in photo_folders:
            folder = mirrored_labels_folder(photo_folder) or photo_folder
            names = [name for name in sorted(os.listdir(folder)) if has_suffix(name, ".txt")]
            files += [os.path.join(folder, name) for name in names]
    return [file for file in files if holds_labels(file)]


def _is_inside(path: str, folder: Path) -> bool:
    return os.path.abspath(path).startswith(os.path.join(os.path.abspath(folder), ""))


def _read_labels(
    labelled_photos: _LabelledPhotos, config: YoloConfig, long_row_format: LongRowFormat | None
) -> Annotations:
    photos, label_files, notes = labelled_photos
    class_count = len(config.class_names) or MAX_CLASSES
    rows_by_photo = {
        photo: read_label_rows(file, class_count) for photo, file in label_files.items()
    }
    all_rows = [row for rows in rows_by_photo.values() for row in rows]
    if long_row_format is None and config.has_keypoints:
        long_row_format = "box"
    if long_row_format is None:
        prove_long_rows_are_polygons(all_rows)
        long_row_format = "polygon"

    images = []
    boxes = []
    for image_index, photo in enumerate(photos):
        shape = read_image_shape(photo)
        images.append(AnnotatedImage(id=photo, name=photo, shape=shape))
        for row in rows_by_photo.get(photo, []):
            boxes.append(to_annotated_box(row, long_row_format, shape, image_index))

    class_names = config.class_names
    if not class_names:  # Each class is then named by its id.
        max_class_id = max((row.class_id for row in all_rows), default=0)
        class_names = tuple(str(class_id) for class_id in range(max_class_id + 1))
    return Annotations(
        images,
        [Category(class_id, name) for class_id, name in enumerate(class_names)],
        stack_boxes(boxes),
        "YOLO",
        list(label_files.values()),
        started_as_prelabels=config.started_as_prelabels,
        notes=notes,
    )
