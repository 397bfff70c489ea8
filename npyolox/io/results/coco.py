"""Translate between npyolox's photos and classes and the ids of the COCO results format.

npyolox identifies a photo by its path, and a class by its index in the model's output. COCO
results have an ``image_id`` and a ``category_id`` instead. `writers` uses `CocoIds` to write such
results, and `readers` uses it to translate them back.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from npyolox.conventions.class_names import COCO_IDS
from npyolox.errors import InputError
from npyolox.io.datasets.annotation_table import Annotations
from npyolox.io.datasets.class_pairing import ModelClasses, pair_classes
from npyolox.io.datasets.coco_dataset import match_photos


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
            category_ids = default_category_ids(len(names) if names else num_classes)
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


def default_category_ids(class_count: int | None) -> Sequence[int] | None:
    """Return `CocoIds.category_ids` for results that are written without annotations."""
    return COCO_IDS if class_count == len(COCO_IDS) else None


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
    image_index_by_photo = match_photos(photos, annotations)
    for photo in photos:
        if photo not in image_index_by_photo:
            raise InputError(f"{photo}: the annotations list no such image")
    return {photo: annotations.images[index].id for photo, index in image_index_by_photo.items()}


def _category_ids_from_annotations(
    annotations: Annotations, num_classes: int | None, class_names: Sequence[str]
) -> list[int | None]:
    """Return the category id of each class, or ``None`` for a class that has no category."""
    # A model with built-in NMS does not show its number of classes.
    class_count = len(class_names) or num_classes or len(annotations.categories)
    model_classes = ModelClasses(dict(enumerate(class_names)), class_count)
    pairing = pair_classes(model_classes, annotations, can_use_map_option=False)

    # If classes and categories are both left over, they may be the same objects under different
    # names. Writing the results would then silently drop the detections of those classes.
    paired_categories = set(pairing.category_by_class.values())
    if len(pairing.category_by_class) < class_count:
        has_boxes = annotations.box_counts > 0
        for index, merged_index in enumerate(pairing.scored_as):
            # In annotations without any boxes, every category must have a class.
            needs_class = has_boxes[index] or not has_boxes.any()
            if needs_class and merged_index not in paired_categories:
                raise InputError(
                    f"the model has no class for the category {annotations.categories[index].name}"
                    "; give --names with the categories' names in training order"
                )

    category_ids: list[int | None] = [None] * class_count
    for class_id, category_index in pairing.category_by_class.items():
        category_ids[class_id] = annotations.categories[category_index].id
    return category_ids
