"""Ground-truth annotations, and the reader for COCO's JSON format.

`Annotations` is the form in which ``npyolox eval`` uses ground truth, whether it was read here or
by `yolo_dataset`. Labelling tools write COCO files in slightly different ways. `read_coco` accepts
harmless differences, such as numbers written as text, and rejects anything ambiguous.
"""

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

# The columns of `Annotations.boxes`, which are the fields of `AnnotatedBox` in order.
LTWH_COLUMNS = slice(0, 4)  # left, top, width, height
AREA_COLUMN = 4
IS_CROWD_COLUMN = 5
IMAGE_INDEX_COLUMN = 6
CATEGORY_INDEX_COLUMN = 7

# The accepted values of "iscrowd", as lower-case text. A missing or null value becomes "none".
_FALSE_TEXTS = ("0", "0.0", "false", "none", "")
_TRUE_TEXTS = ("1", "1.0", "true")

# These limits only reject absurd values. All three are chosen, not measured.
_MAX_PIXEL_VALUE = 1e10  # for coordinates and sizes in pixels, and for areas in square pixels
_MAX_CATEGORY_ID_DIGITS = 15  # float64 holds every integer of this length exactly
_MAX_IMAGE_ID_DIGITS = 30  # a longer image id is kept as text


class AnnotatedImage(NamedTuple):
    """An image's id, its file name, and its (height, width) if the annotations state the size."""

    id: int | str
    name: str
    shape: Shape | None


class Category(NamedTuple):
    """A class of objects, with the id that the annotations use for the class."""

    id: int
    name: str


class AnnotatedBox(NamedTuple):
    """One row of `Annotations.boxes`. Positions and sizes are in pixels.

    Attributes:
        is_crowd: Whether the box surrounds a group of objects instead of a single object.
        image_index: The position of the box's image in `Annotations.images`.
        category_index: The position of the box's category in `Annotations.categories`.
    """

    left: float
    top: float
    width: float
    height: float
    area: float
    is_crowd: bool
    image_index: int
    category_index: int


@dataclass
class Annotations:
    """The images, categories and ground-truth boxes of a data set.

    Attributes:
        images: The annotated images.
        categories: The categories, sorted by id.
        boxes: A float64 array of shape ``[N, 8]``, whose columns are the fields of `AnnotatedBox`.
        notes: Sentences that tell the user what was left out or assumed.
    """

    images: list[AnnotatedImage]
    categories: list[Category]
    boxes: Array
    notes: list[str] = field(default_factory=list)

    @property
    def box_counts(self) -> Array:
        """The number of boxes in each category, in the order of `categories`."""
        category_indices = self.boxes[:, CATEGORY_INDEX_COLUMN].astype(np.intp)
        return np.bincount(category_indices, minlength=len(self.categories))

    def possible_first_class_indices(self) -> tuple[int, ...]:
        """Return the indices of the categories that could be a model's class 0.

        Roboflow's exports start with a dummy category that has no boxes. If the first category is
        empty, the model may therefore have been trained either with or without that category.
        """
        if len(self.categories) > 1 and self.box_counts[0] == 0:
            return (0, 1)
        return (0,)

    def category_index_by_name(self) -> dict[str, int]:
        """Map each normalised category name to the category's index.

        If two categories have the same name, the name refers to the category with more boxes.
        """
        # Later entries of the dict replace earlier ones, so the largest category must come last.
        indices_by_box_count = np.argsort(self.box_counts, kind="stable").tolist()
        return {
            normalize_class_name(self.categories[index].name): index
            for index in indices_by_box_count
        }


def stack_boxes(boxes: Sequence[AnnotatedBox]) -> Array:
    """Return boxes as the ``[N, 8]`` array that `Annotations.boxes` holds."""
    return np.array(boxes, np.float64).reshape(-1, len(AnnotatedBox._fields))


class _CocoFile(NamedTuple):
    """The path of a COCO annotations file, and the file's three lists of JSON objects."""

    path: PathLike
    images: list[dict[str, Any]]
    categories: list[dict[str, Any]]
    annotations: list[dict[str, Any]]


def read_coco(*paths: PathLike) -> Annotations:
    """Read a COCO annotations file, or several files that each hold part of one data set."""
    files = [_load_coco_file(path) for path in paths]
    images = _read_images(files)
    categories = _read_categories(files)
    boxes = _read_boxes(files, images, categories)
    annotations = Annotations(images, categories, stack_boxes(boxes))
    _merge_categories_with_same_name(annotations)

    skipped_count = sum(len(file.annotations) for file in files) - len(boxes)
    if skipped_count:
        if not boxes:
            raise InputError(f"{paths[0]}: no annotation's image_id is the id of a listed image")
        annotations.notes.append(
            f"{skipped_count} box(es) of unlisted images or categories were left out."
        )
    return annotations


def _load_coco_file(path: PathLike) -> _CocoFile:
    contents = parse_json(read_text(path), path)
    if not isinstance(contents, dict):
        contents = {}
    contents.setdefault("annotations", [])  # COCO's test sets have no annotations.
    for key in ("images", "categories", "annotations"):
        entries = contents.get(key)
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise InputError(f"{path}: not COCO annotations, which have a list of {key}")
    return _CocoFile(path, contents["images"], contents["categories"], contents["annotations"])


def _read_images(files: list[_CocoFile]) -> list[AnnotatedImage]:
    """Return the images of all files. An image may be listed again, but only identically."""
    image_by_id: dict[str, AnnotatedImage] = {}
    id_by_name: dict[str, str] = {}
    for file in files:
        for number, entry in enumerate(file.images, 1):
            location = f"{file.path}: image {number}"
            image = _parse_image(entry, location)
            image_id = _id_as_text(image.id)

            first_image = image_by_id.setdefault(image_id, image)
            if first_image != image:
                raise InputError(
                    f"{location} has the id {image_id}, which {first_image.name} already has"
                )
            first_id = id_by_name.setdefault(image.name, image_id)
            if first_id != image_id:
                raise InputError(
                    f"{location}: {image.name} is listed under two ids, {first_id} and "
                    f"{image_id}; keep the boxes of only one id"
                )
    return _unify_id_types(image_by_id)


def _unify_id_types(image_by_id: dict[str, AnnotatedImage]) -> list[AnnotatedImage]:
    """Return the images with ids that are either all integers or all text.

    The ids are text if the file wrote all of them as text, or if any id is not a plain integer.
    """
    were_all_text = all(isinstance(image.id, str) for image in image_by_id.values())
    if were_all_text or not all(_is_plain_integer(image_id) for image_id in image_by_id):
        return [image._replace(id=image_id) for image_id, image in image_by_id.items()]
    return [image._replace(id=int(image_id)) for image_id, image in image_by_id.items()]


def _is_plain_integer(text: str) -> bool:
    """Return whether text survives conversion to an integer and back: "7" does, "007" does not."""
    return text.isdecimal() and len(text) <= _MAX_IMAGE_ID_DIGITS and str(int(text)) == text


def _read_categories(files: list[_CocoFile]) -> list[Category]:
    """Return the categories of all files, sorted by id."""
    category_by_id: dict[int, Category] = {}
    for file in files:
        for number, entry in enumerate(file.categories, 1):
            location = f"{file.path}: category {number}"
            category = _parse_category(entry, location)
            first_category = category_by_id.setdefault(category.id, category)
            if first_category != category:
                raise InputError(
                    f"{location} has the id {category.id}, which {first_category.name} already has"
                )
    return sorted(category_by_id.values())


def _read_boxes(
    files: list[_CocoFile], images: list[AnnotatedImage], categories: list[Category]
) -> list[AnnotatedBox]:
    """Return the boxes whose image and category are both listed.

    People often make a subset of COCO by shortening only the lists of images and categories. A box
    is therefore skipped if its image is not listed, or if its category is an unlisted category of
    COCO. Any other unlisted category is an error.
    """
    image_indices = {str(image.id): index for index, image in enumerate(images)}
    category_indices = {str(category.id): index for index, category in enumerate(categories)}
    valid_category_ids = set(category_indices)
    if _are_coco_categories(categories):
        valid_category_ids.update(str(category_id) for category_id in COCO_IDS)

    boxes = []
    for file in files:
        for number, entry in enumerate(file.annotations, 1):
            location = f"{file.path}: annotation {number}"
            category_id = _id_as_text(entry.get("category_id"))
            if category_id not in valid_category_ids:
                raise InputError(
                    f"{location}: category_id {category_id} is not among the categories"
                )
            if entry.get("image_id") is None:
                raise InputError(f"{location} has no image_id")
            image_index = image_indices.get(_id_as_text(entry["image_id"]))
            category_index = category_indices.get(category_id)
            if image_index is not None and category_index is not None:
                boxes.append(_parse_box(entry, image_index, category_index, location))
    return boxes


def _are_coco_categories(categories: Sequence[Category]) -> bool:
    """Return whether every category has the id and the name of a category of the COCO data set."""
    coco_name_by_id = dict(zip(COCO_IDS, COCO_NAMES, strict=True))
    return all(
        coco_name_by_id.get(category.id) == normalize_class_name(category.name)
        for category in categories
    )


def _merge_categories_with_same_name(annotations: Annotations) -> None:
    """Where categories share a name, move all their boxes to the category with the most boxes."""
    index_by_name = annotations.category_index_by_name()
    new_indices = np.array(
        [index_by_name[normalize_class_name(category.name)] for category in annotations.categories]
    )
    old_indices = annotations.boxes[:, CATEGORY_INDEX_COLUMN].astype(np.intp)
    annotations.boxes[:, CATEGORY_INDEX_COLUMN] = new_indices[old_indices]


def _parse_image(entry: dict[str, Any], location: str) -> AnnotatedImage:
    name = entry.get("file_name")
    image_id = _integral_float_to_int(entry.get("id"))
    if not isinstance(name, str) or not name.strip() or not isinstance(image_id, int | str):
        raise InputError(f"{location} needs an id, and a file_name as text")
    height = round(_parse_pixels(entry.get("height") or 0, "height", location))
    width = round(_parse_pixels(entry.get("width") or 0, "width", location))
    shape = (height, width) if height and width else None
    return AnnotatedImage(image_id, name.strip(), shape)


def _parse_category(entry: dict[str, Any], location: str) -> Category:
    name = entry.get("name")
    if not isinstance(name, str | int) or not str(name).strip():
        raise InputError(f"{location} has no name")
    category_id = _id_as_text(entry.get("id"))
    if not category_id.isdecimal() or len(category_id) > _MAX_CATEGORY_ID_DIGITS:
        raise InputError(f"{location} needs a non-negative integer as its id, not {category_id}")
    return Category(int(category_id), str(name).strip())


def _parse_box(
    entry: dict[str, Any], image_index: int, category_index: int, location: str
) -> AnnotatedBox:
    bbox = entry.get("bbox")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise InputError(f"{location} needs four numbers as its bbox")
    left, top, width, height = [_parse_pixels(value, "bbox", location) for value in bbox]
    if width < 0 or height < 0:
        raise InputError(
            f"{location}: the bbox has a negative size; a bbox is left, top, width, height"
        )

    crowd_text = str(entry.get("iscrowd")).strip().lower()
    is_crowd = crowd_text in _TRUE_TEXTS
    if not is_crowd and crowd_text not in _FALSE_TEXTS:
        raise InputError(f"{location}: iscrowd is {entry['iscrowd']!r}, not 0 or 1")

    area = _parse_pixels(entry.get("area") or 0, "area", location)
    if area <= 0:
        area = width * height
    return AnnotatedBox(left, top, width, height, area, is_crowd, image_index, category_index)


def _parse_pixels(value: Any, field_name: str, location: str) -> float:
    """Return a coordinate, size or area, which the file may give as a number or as text."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or abs(number) >= _MAX_PIXEL_VALUE:
        raise InputError(f"{location}: {field_name} is not a number of pixels: {value!r:.50}")
    return number


def _id_as_text(value: Any) -> str:
    """Return an id as text, so that ``7``, ``7.0`` and ``"7"`` compare as equal."""
    return str(_integral_float_to_int(value)).strip()


def _integral_float_to_int(value: Any) -> Any:
    """Convert a float such as 7.0 to an int, and return any other value unchanged."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
