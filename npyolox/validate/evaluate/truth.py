"""The annotations of the photos that are at hand."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from npyolox._base.files import PathLike
from npyolox.errors import ImageError, InputError
from npyolox.io.annotations import Annotations, read_coco
from npyolox.io.pairing import pair_names
from npyolox.io.results.run_files import RunFiles, check_finished
from npyolox.io.yolo_dataset import read_yolo_dataset
from npyolox.photos.images import read_image_shape

_OVERHANG = 0.1  # of the photo: a box that reaches further beyond it is in another form


def read_annotations(path: PathLike, photos: list[str]) -> Annotations:
    """Read COCO's file, a YOLO data set, or a folder that holds either."""
    path = Path(path)
    if path.is_dir():
        check_finished(path)
        files = [*path.glob("annotations.json"), *sorted(path.glob("annotations-*-of-*.json"))]
        if files and (path / "data.yaml").exists():  # one of the two may have been corrected
            raise InputError(f"{path} holds two data sets; name its {files[0].name} or data.yaml")
        if files:
            return read_coco(*files)
    if not path.is_dir() and path.suffix.lower() not in (".yaml", ".yml"):
        return read_coco(path)
    if RunFiles.all_in(path.parent):
        check_finished(path.parent)
    return read_yolo_dataset(path, photos)


def narrow(listed: Annotations, photos: list[str], path: PathLike) -> Annotations:
    """Return the annotations of these photos alone, with each image named by its path."""
    index = {image.name: number for number, image in enumerate(listed.images)}
    pairs = {photo: photo for photo in photos} if index.keys() == set(photos) else None
    pairs = dict(sorted((pairs or pair_names(photos, index)).items()))
    if not pairs:
        raise InputError(
            f"{path} lists none of these photos: it has names such as {next(iter(index), 'none')}, "
            f"not {photos[0]}"
        )
    notes = list(listed.notes)
    if absent := len(index) - len(pairs):
        notes.append(f"{absent} annotated image(s) are not in the folder and were not scored.")
    if unlisted := len(photos) - len(pairs):
        notes.append(f"{unlisted} photo(s) have no annotations and were not scored.")

    places = np.full(len(index), -1)
    places[[index[name] for name in pairs.values()]] = range(len(pairs))
    boxes = listed.boxes.copy()
    boxes[:, 6] = places[boxes[:, 6].astype(np.intp)]
    boxes = boxes[boxes[:, 6] >= 0]
    if not len(boxes):
        raise InputError(f"{path}: it has no annotations, with a bbox each, for these photos")

    images = []
    for photo, name in pairs.items():
        image = listed.images[index[name]]
        try:
            shape = read_image_shape(photo)
        except ImageError:
            if image.shape is None:  # with a size, results can do without the photo
                raise
            shape = image.shape
        if image.shape not in (None, shape):
            raise InputError(
                f"{photo} is {shape} upright, but annotated as {image.shape}; its boxes refer to "
                "a resized or unturned copy"
            )
        images.append(image._replace(name=photo, shape=shape))
    truth = replace(
        listed, images=images, boxes=boxes[boxes[:, 6].argsort(kind="stable")], notes=notes
    )
    _check_form(truth, os.fspath(path))
    return truth


def _check_form(truth: Annotations, path: str) -> None:
    """Converters write corners or fractions where COCO has a corner and a size in pixels."""
    ltwh, image = truth.boxes[:, :4], truth.boxes[:, 6].astype(np.intp)
    sizes = np.array([own.shape for own in truth.images])[image, ::-1]
    beyond = (ltwh[:, :2] + ltwh[:, 2:] > sizes * (1 + _OVERHANG)).any(1)
    if ltwh.max() <= 1:
        raise InputError(f"{path}: its boxes are fractions; COCO's are in pixels")
    if beyond.mean() > 0.2 and beyond.sum() > 2:
        raise InputError(
            f"{path}: {beyond.sum()} of {len(ltwh)} boxes reach far beyond their photos, as on "
            f"{truth.images[image[beyond.argmax()]].name}; a bbox is left, top, width, height"
        )
