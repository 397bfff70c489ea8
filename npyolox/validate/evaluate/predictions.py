"""The detections that are to be scored, and the function that gets them from a model.

`saved_results` builds the same `Predictions` from a results file. A *class* is an output of the
model, and a *category* is a class of the ground truth (``truth``).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from npyolox._base.arrays import Array
from npyolox.io.datasets.annotation_table import Annotations
from npyolox.io.datasets.class_pairing import ClassMap, ClassPairing, ModelClasses, pair_classes
from npyolox.io.results.rows import CLASS_ID_COLUMN
from npyolox.io.results.writers import PIXEL_DECIMALS
from npyolox.validate.evaluate.consistency import check_class_pairing

if TYPE_CHECKING:  # This import loads onnxruntime, which saved results do not need.
    from npyolox.deploy.detector import Detector

# Results files round a confidence to this many decimals.
_CONFIDENCE_DECIMALS = 7


class Predictions(NamedTuple):
    """Detections, and the meaning of their classes.

    Attributes:
        rows_by_image: For each image of the ground truth, an ``[N, 6]`` array of x1, y1, x2, y2,
            confidence and class id.
        model_classes: The names and the number of the model's classes.
        pairing: The category that each class belongs to.
        searched_classes: The ids of the classes that the model looked for. This is ``None`` if
            the model may have more classes than its detections show, as with a results file that
            does not list the model's classes.
        notes: Sentences for the user about the results.
    """

    rows_by_image: list[Array]
    model_classes: ModelClasses
    pairing: ClassPairing
    searched_classes: Iterable[int] | None
    notes: list[str]


def run_detector(detector: Detector, truth: Annotations, class_map: ClassMap | None) -> Predictions:
    """Run a model on the photos of the ground truth."""
    names = detector.info.names or ()
    class_count = len(names) or detector.info.num_classes
    if class_count:
        # Detection is slow, so classes that cannot be paired are refused before it starts.
        pair_classes(ModelClasses(dict(enumerate(names)), class_count), truth, class_map)

    rows_by_image = []
    for detections in detector.stream([image.name for image in truth.images]):
        # The numbers are rounded as in a results file, so that saved results get the same AP.
        boxes = detections.xyxy.astype(float).round(PIXEL_DECIMALS)
        confidences = detections.confidence.astype(float).round(_CONFIDENCE_DECIMALS)
        rows_by_image.append(np.column_stack([boxes, confidences, detections.class_id]))

    selected_classes = detector.pipeline.classes
    is_class_count_hidden = not class_count  # A model's built-in NMS can hide that number.
    class_count = class_count or _count_classes(rows_by_image, selected_classes or (), truth)
    model_classes = ModelClasses(dict(enumerate(names)), class_count)
    pairing = pair_classes(model_classes, truth, class_map)
    if pairing.is_by_order:
        check_class_pairing(truth, rows_by_image, model_classes, pairing)
    searched_classes: Iterable[int] | None = selected_classes or range(class_count)
    if is_class_count_hidden and pairing.is_by_order and not selected_classes:
        # The model may have more classes than it has detected, so the list of them is unknown.
        searched_classes = None
    return Predictions(rows_by_image, model_classes, pairing, searched_classes, notes=[])


def _count_classes(
    rows_by_image: Sequence[Array], selected_classes: Iterable[int], truth: Annotations
) -> int:
    """Return the highest detected or selected class id plus 1, as the model's number of classes.

    Without any detections the AP is 0 whatever the classes are. The number of categories is then
    returned, so that the pairing succeeds.
    """
    highest_ids = [rows[:, CLASS_ID_COLUMN].max() for rows in rows_by_image if len(rows)]
    return int(max([*highest_ids, *selected_classes])) + 1 if highest_ids else len(truth.categories)
