"""Ground truth in one clean form, and COCO's files brought to it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox._base.files import PathLike, parse_json, read_text
from npyolox.conventions.class_names import COCO_IDS, COCO_NAMES, normalize_class_name
from npyolox.errors import InputError

_FLAGS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1, "none": 0, "": 0}


class AnnotatedImage(NamedTuple):
    id: int | str
    name: str
    shape: Shape | None


class Category(NamedTuple):
    id: int
    name: str


@dataclass
class Annotations:
    """Images, categories by rising id, and the boxes on them.

    Attributes:
        boxes: ``[N, 8]``: left, top, width and height in pixels, area, whether it is a crowd, and
            the indices of its image and its category.
        notes: What was left out.
    """

    images: list[AnnotatedImage]
    categories: list[Category]
    boxes: Array
    notes: list[str] = field(default_factory=list)

    @property
    def instances(self) -> Array:
        """How many boxes each category has."""
        return np.bincount(self.boxes[:, 7].astype(np.intp), minlength=len(self.categories))

    def first_classes(self) -> tuple[int, ...]:
        """Return where a model's classes may start: after Roboflow's dummy, which has no boxes."""
        return (0, 1) if len(self.categories) > 1 and not self.instances[0] else (0,)

    def by_name(self) -> dict[str, int]:
        """Return each name's category, by index. Of two with one name, it is the one in use."""
        order = np.argsort(self.instances, kind="stable").tolist()
        return {normalize_class_name(self.categories[index].name): index for index in order}


def read_coco(*paths: PathLike) -> Annotations:
    """Read a COCO annotations file, or the shards of one. What is ambiguous is refused."""
    files = [(path, _lists(path)) for path in paths]
    images: dict[str, AnnotatedImage] = {}
    ids_of: dict[str, str] = {}
    categories: dict[int, Category] = {}
    for path, lists in files:
        for number, entry in enumerate(lists["images"], 1):
            image = _image(entry, where := f"{path}: image {number}")
            if images.setdefault(key := _id_key(image.id), image) != image:
                raise InputError(f"{where} has the id {key}, as {images[key].name} has")
            if ids_of.setdefault(image.name, key) != key:
                raise InputError(
                    f"{where}: {image.name} is listed under two ids, {ids_of[image.name]} and "
                    f"{key}; keep the boxes of one"
                )
        for number, entry in enumerate(lists["categories"], 1):
            category = _category(entry, where := f"{path}: category {number}")
            if (first := categories.setdefault(category.id, category)) != category:
                raise InputError(f"{where} has the id {category.id}, as {first.name} has")

    truth = Annotations(_one_kind_of_id(images), sorted(categories.values()), np.empty((0, 8)))
    image_index = {key: index for index, key in enumerate(images)}
    category_index = {str(own.id): index for index, own in enumerate(truth.categories)}
    # A part of COCO is often made by shortening these two lists alone.
    others = set(map(str, COCO_IDS)) if is_coco(truth.categories) else set()
    rows, unlisted = [], 0
    for path, lists in files:
        for number, entry in enumerate(lists["annotations"], 1):
            where = f"{path}: annotation {number}"
            image_id, category_id = (_id_key(entry.get(own)) for own in ("image_id", "category_id"))
            if category_id not in category_index and category_id not in others:
                raise InputError(f"{where}: category_id {category_id} is not among the categories")
            if entry.get("image_id") is None:
                raise InputError(f"{where}: it has no image_id")
            if image_id in image_index and category_id in category_index:
                rows.append(
                    (*_box(entry, where), image_index[image_id], category_index[category_id])
                )
            else:
                unlisted += 1
    if unlisted:
        if not rows:
            raise InputError(f"{paths[0]}: no annotation's image_id is the id of one of its images")
        truth.notes.append(f"{unlisted} box(es) of unlisted images or categories were left out.")
    truth.boxes = np.array(rows, np.float64).reshape(-1, 8)
    named = truth.by_name()
    merged = np.array(
        [named[normalize_class_name(own.name)] for own in truth.categories], np.float64
    )
    truth.boxes[:, 7] = merged[truth.boxes[:, 7].astype(np.intp)]
    return truth


def is_coco(categories: Sequence[Category]) -> bool:
    """Whether these are some of COCO's categories, under its ids."""
    own = {(category.id, normalize_class_name(category.name)) for category in categories}
    return own <= set(zip(COCO_IDS, COCO_NAMES, strict=True))


def _lists(path: PathLike) -> dict[str, list[dict[str, Any]]]:
    dataset = parse_json(read_text(path), path)
    dataset = {"annotations": [], **dataset} if isinstance(dataset, dict) else {}
    for key in "images", "categories", "annotations":
        rows = dataset.get(key)
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise InputError(f"{path}: not COCO annotations, which have a list of {key}")
    return dataset


def _id_key(value: Any) -> str:
    """Spell an id so that 7, 7.0 and "7" are one."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _one_kind_of_id(images: dict[str, AnnotatedImage]) -> list[AnnotatedImage]:
    """Make all ids numbers, unless all are text or one is no number."""
    numbers = all(key.isdecimal() and key == str(int(key[:30])) for key in images)
    numbers &= not all(isinstance(image.id, str) for image in images.values())
    return [image._replace(id=int(key) if numbers else key) for key, image in images.items()]


def _image(entry: dict[str, Any], where: str) -> AnnotatedImage:
    name, image_id = entry.get("file_name"), entry.get("id")
    image_id = int(image_id) if isinstance(image_id, float) and image_id.is_integer() else image_id
    if not isinstance(name, str) or not name.strip() or not isinstance(image_id, int | str):
        raise InputError(f"{where} needs an id, and a file_name as text")
    height, width = (round(_number(entry.get(own) or 0, own, where)) for own in ("height", "width"))
    return AnnotatedImage(image_id, name.strip(), (height, width) if height and width else None)


def _category(entry: dict[str, Any], where: str) -> Category:
    name, key = entry.get("name"), _id_key(entry.get("id"))
    if not isinstance(name, str | int) or not str(name).strip():
        raise InputError(f"{where} has no name")
    if not key.isdecimal() or len(key) > 15:
        raise InputError(f"{where} needs a whole number from 0 as its id, not {key}")
    return Category(int(key), str(name).strip())


def _box(entry: dict[str, Any], where: str) -> tuple[float, ...]:
    bbox, crowd = entry.get("bbox"), str(entry.get("iscrowd")).strip().lower()
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise InputError(f"{where} needs four numbers as its bbox")
    left, top, width, height = (_number(own, "bbox", where) for own in bbox)
    if min(width, height) < 0:
        raise InputError(f"{where}: its bbox has a negative size; it is left, top, width, height")
    if crowd not in _FLAGS:
        raise InputError(f"{where}: iscrowd is {entry['iscrowd']!r}, not 0 or 1")
    area = _number(entry.get("area") or 0, "area", where)
    return left, top, width, height, area if area > 0 else width * height, _FLAGS[crowd]


def _number(value: Any, name: str, where: str) -> float:
    try:
        if math.isfinite(number := float(value)) and abs(number) < 1e10:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{where}: {name} is not a number of pixels: {value!r:.50}")
