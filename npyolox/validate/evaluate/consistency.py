"""Refuse to score detections whose classes or photos clearly contradict the ground truth.

Class ids and image ids are only numbers, so a file can use them in another way than npyolox reads
them. The AP would then be meaningless. These checks notice that from where the boxes lie. They only
ever refuse: choosing the interpretation that fits the boxes best would inflate the score.

All limits in this module are chosen, not measured.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npyolox._base.arrays import Array
from npyolox.errors import InputError
from npyolox.io.datasets.annotation_table import Annotations
from npyolox.io.datasets.class_pairing import ClassPairing, ModelClasses
from npyolox.io.results.form import to_corners
from npyolox.io.results.rows import BOX_COLUMNS, CLASS_ID_COLUMN, CONFIDENCE_COLUMN
from npyolox.ops.boxes import box_iou
from npyolox.validate.evaluate.scoring import MATCH_IOU

# To save time, the checks look at no more than this many photos, spread evenly over the data set.
_MAX_SAMPLED_PHOTOS = 300

# Even a poor model gives the right class to this share of the objects that it finds. The share is
# checked only if the model found at least the given number of objects.
_MIN_CORRECT_SHARE = 0.3
_MIN_FOUND_OBJECTS = 10

# A class clearly stands for a category if the two coincide at least this many times, and in at
# least this share of the occurrences of each.
_MIN_COINCIDENCES = 5
_MIN_COINCIDENCE_SHARE = 0.75

# The image ids are checked only with at least this many photos, and at least this many detections
# of the given confidence. With fewer, a weak model cannot be told from wrong ids.
_MIN_PHOTOS = 5
_MIN_CONFIDENT_DETECTIONS = 20
_CONFIDENT_SCORE = 0.5
# With the right photos, more than this share of the confident detections lie on an object.
_MIN_SHARE_ON_OBJECTS = 0.25


class _FoundObject(NamedTuple):
    """An annotated object that a detection lies on: the detected class, and the true category."""

    class_id: int
    category_index: int


def check_class_pairing(
    truth: Annotations,
    rows_by_image: Sequence[Array],
    model_classes: ModelClasses,
    pairing: ClassPairing,
    remedy: str = "give --names with the classes in training order, or pair them with --map",
) -> None:
    """Raise `InputError` if the detections show that their classes are paired wrongly."""
    found_objects = [
        _FoundObject(class_id, pairing.merged_categories[category_index])
        for class_id, category_index in _find_objects(truth, rows_by_image)
    ]
    counts = Counter(found_objects)
    wrong_counts = {
        found: count
        for found, count in counts.items()
        if pairing.category_by_class.get(found.class_id) != found.category_index
    }
    correct_count = len(found_objects) - sum(wrong_counts.values())
    are_most_wrong = len(
        found_objects
    ) >= _MIN_FOUND_OBJECTS and correct_count < _MIN_CORRECT_SHARE * len(found_objects)

    # A frequent class that is paired correctly can hide two rare classes that are swapped, so each
    # wrong combination is also judged separately.
    count_by_class = Counter(found.class_id for found in found_objects)
    count_by_category = Counter(found.category_index for found in found_objects)
    paired_categories = set(pairing.category_by_class.values())
    for found in sorted(wrong_counts, key=lambda found: wrong_counts[found], reverse=True):
        occurrences = max(count_by_class[found.class_id], count_by_category[found.category_index])
        is_systematic = counts[found] >= max(
            _MIN_COINCIDENCES, _MIN_COINCIDENCE_SHARE * occurrences
        )
        # If neither has a partner, both are merely left out of the score.
        has_other_partner = (
            found.class_id in pairing.category_by_class or found.category_index in paired_categories
        )
        if are_most_wrong or (is_systematic and has_other_partner):
            class_name = model_classes.names.get(found.class_id, found.class_id)
            category_name = truth.categories[found.category_index].name
            raise InputError(
                f"the boxes contradict the pairing of classes {pairing.description}: "
                f"{counts[found]} detection(s) of the class {class_name} lie on objects annotated "
                f"as {category_name}; {remedy}"
            )


def are_on_wrong_photos(truth: Annotations, rows_by_image: list[Array]) -> bool:
    """Return whether the detections fit their photos no better than they fit any other photos."""
    confident_count = 0
    for image_index in _sample_image_indices(truth):
        confidences = rows_by_image[image_index][:, CONFIDENCE_COLUMN]
        confident_count += int((confidences >= _CONFIDENT_SCORE).sum())
    if len(truth.images) < _MIN_PHOTOS or confident_count < _MIN_CONFIDENT_DETECTIONS:
        return False

    found_count = len(_find_objects(truth, rows_by_image))
    # Giving each photo the detections of the next photo shows how many objects are hit by chance.
    shifted_rows = [*rows_by_image[1:], rows_by_image[0]]
    chance_count = len(_find_objects(truth, shifted_rows))
    is_clearly_above_chance = found_count > 2 * chance_count + 1
    return not is_clearly_above_chance and found_count <= _MIN_SHARE_ON_OBJECTS * confident_count


def _sample_image_indices(truth: Annotations) -> range:
    image_count = len(truth.images)
    return range(0, image_count, image_count // _MAX_SAMPLED_PHOTOS + 1)


def _find_objects(truth: Annotations, rows_by_image: Sequence[Array]) -> list[_FoundObject]:
    """Return the objects in the sampled photos that a detection of any class lies on."""
    # The boxes are sorted by image, so the boxes of each image form one slice.
    box_starts = truth.boxes["image_index"].searchsorted(np.arange(len(truth.images) + 1))
    found_objects = []
    for image_index in _sample_image_indices(truth):
        boxes = truth.boxes[box_starts[image_index] : box_starts[image_index + 1]]
        rows = rows_by_image[image_index]
        # Among many weak detections, some lie on an object by chance. Only the most confident are
        # used, as many as the photo has objects.
        most_confident_first = np.argsort(-rows[:, CONFIDENCE_COLUMN], kind="stable")
        best_rows = rows[most_confident_first[: len(boxes)]]
        if len(best_rows) == 0:
            continue
        ious = box_iou(best_rows[:, BOX_COLUMNS], to_corners(boxes["ltwh"], "ltwh"))
        for row, ious_with_boxes in zip(best_rows, ious, strict=True):
            if ious_with_boxes.max() >= MATCH_IOU:
                category_index = boxes["category_index"][ious_with_boxes.argmax()]
                found_objects.append(_FoundObject(int(row[CLASS_ID_COLUMN]), int(category_index)))
    return found_objects
