"""Translate between npyolox's photos and classes and the ids of the COCO results format.

npyolox identifies a photo by its path, and a class by its index in the model's output. COCO
results have an ``image_id`` and a ``category_id`` instead. `writers` uses `CocoIds` to write such
results, and `readers` uses it to translate them back.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from npyolox.conventions.class_names import COCO_IDS, normalize_class_name
from npyolox.errors import InputError
from npyolox.io.annotations import Annotations
from npyolox.io.pairing import pair_names


@dataclass(frozen=True)
class CocoIds:
    """The COCO ids of a set of photos and of a model's classes.

    Attributes:
        image_ids: The image id of each photo, by the photo's path.
        category_ids: The category id of each class, in class order, with ``None`` for a class that
            the annotations do not have. If the attribute itself is ``None``, each category id
            equals the class id.
    """

    image_ids: dict[str, int | str]
    category_ids: Sequence[int | None] | None

    @classmethod
    def assign(
        cls,
        stems: dict[str, str],
        num_classes: int | None,
        names: Sequence[str] | None,
        annotations: Annotations | None = None,
    ) -> CocoIds:
        """Choose the ids for a set of photos and a model.

        With annotations, the ids are taken from the annotations. Without them, the image id is the
        photo's stem, and a model with 80 classes gets the category ids of the COCO data set.

        Args:
            stems: Maps each photo's path to its unique file name without a suffix.
            num_classes: How many classes the model has, if that is known.
            names: The model's class names, if they are known.
            annotations: The ground truth whose ids the results should use.
        """
        if annotations is None:
            class_count = len(names) if names else num_classes
            category_ids = COCO_IDS if class_count == len(COCO_IDS) else None
            return cls(_image_ids_from_stems(stems), category_ids)
        return cls(
            _image_ids_from_annotations(list(stems), annotations),
            _category_ids_from_annotations(annotations, num_classes, names or ()),
        )

    def to_category_id(self, class_id: int) -> int | None:
        """Return the category id of a class, or ``None`` if the class has no category."""
        if self.category_ids is None:
            return class_id
        if 0 <= class_id < len(self.category_ids):
            return self.category_ids[class_id]
        return None

    def to_class_ids(self, category_ids: list[int]) -> list[int]:
        """Return the class id for each category id."""
        if self.category_ids is None:
            return category_ids
        class_id_by_category = {
            category_id: class_id for class_id, category_id in enumerate(self.category_ids)
        }
        unknown_ids = set(category_ids) - set(class_id_by_category)
        if unknown_ids:
            raise InputError(
                f"category_id {min(unknown_ids)} belongs to no class of the model; COCO results "
                "hold category ids (for COCO itself 1 to 90, with gaps), not class indices"
            )
        return [class_id_by_category[category_id] for category_id in category_ids]


def _image_ids_from_stems(stems: dict[str, str]) -> dict[str, int | str]:
    """Use the stems as ids: as integers if every stem is a different number, otherwise as text."""
    numeric_ids = {path: int(stem) for path, stem in stems.items() if stem.isdecimal()}
    # Counting distinct values also catches 7.jpg and 007.jpg, which would get the same integer.
    if len(set(numeric_ids.values())) == len(stems):
        return dict(numeric_ids)
    return dict(stems)


def _image_ids_from_annotations(
    photos: list[str], annotations: Annotations
) -> dict[str, int | str]:
    id_by_name = {image.name: image.id for image in annotations.images}
    name_by_photo = pair_names(photos, id_by_name)
    for photo in photos:
        if photo not in name_by_photo:
            raise InputError(f"{photo}: the annotations list no such image")
    return {photo: id_by_name[name] for photo, name in name_by_photo.items()}


def _category_ids_from_annotations(
    annotations: Annotations, num_classes: int | None, class_names: Sequence[str]
) -> list[int | None]:
    """Return the category id of each class, matched by name if possible and otherwise by order."""
    category_ids = [category.id for category in annotations.categories]
    index_by_name = annotations.category_index_by_name()
    # For each class, the index of the category with the same name, or None if there is none.
    name_matches = [index_by_name.get(normalize_class_name(name)) for name in class_names]
    if _are_name_matches_sufficient(name_matches, annotations):
        return [None if index is None else category_ids[index] for index in name_matches]

    # YOLOX's training code numbers the classes in the order of their category ids.
    class_count = num_classes or len(class_names) or None
    for first_index in annotations.possible_first_class_indices():
        order_agrees_with_names = all(
            category_index is None or category_index == first_index + class_id
            for class_id, category_index in enumerate(name_matches)
        )
        category_count = len(category_ids) - first_index
        count_agrees = class_count is None or category_count in (class_count, len(class_names))
        if order_agrees_with_names and count_agrees:
            return list(category_ids[first_index:])
    raise InputError(
        f"cannot match the model's {class_count} classes to the {len(category_ids)} categories of "
        "the annotations; give --names with the categories' names in training order"
    )


def _are_name_matches_sufficient(name_matches: list[int | None], annotations: Annotations) -> bool:
    """Return whether the names match every class, or every category that has boxes."""
    matched_categories = {index for index in name_matches if index is not None}
    if not matched_categories:
        return False
    if None not in name_matches:
        return True
    required_categories = {index for index, count in enumerate(annotations.box_counts) if count}
    if not required_categories:  # In annotations without boxes, every category must be matched.
        required_categories = set(annotations.category_index_by_name().values())
    return required_categories.issubset(matched_categories)
