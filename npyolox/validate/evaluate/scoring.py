"""Match detections with annotated boxes by COCO's rules, and compute precision and thresholds.

The hotcoco library does the matching. The functions here take two structured arrays, which are both
sorted by image: ``boxes``, as in `Annotations.boxes`, and ``detections``, of `DETECTION_DTYPE`.
A *category* is a class of the ground truth, and each detection already has the index of one.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npyolox._base.arrays import Array
from npyolox._base.extras import import_optional

DETECTION_DTYPE = np.dtype(
    [
        ("ltwh", np.float64, 4),  # left, top, width and height, in pixels
        ("confidence", np.float64),
        ("image_index", np.intp),
        ("category_index", np.intp),
    ]
)

# A detection finds an object if the IoU of their boxes reaches this value. AP is the exception,
# because it averages over ten IoU thresholds.
MATCH_IOU = 0.5

# The outcomes of a detection. COCO ignores, for example, a detection that lies within a crowd.
HIT = 1
FALSE_ALARM = 0
IGNORED = -1

# This stands in for the confidence with which an object was found, if no detection found it.
_NOT_FOUND = -1.0

# hotcoco returns its matches as dicts, which take about 600 bytes for each detection. To limit the
# memory, the photos are matched in batches of about this many detections.
_DETECTIONS_PER_BATCH = 50_000

# hotcoco's diagnostics also search for labelling mistakes among the detections above a given
# confidence. That search is not needed, and a confidence that no detection reaches turns it off.
_UNREACHABLE_CONFIDENCE = 2.0

# COCO ignores an object whose area is outside the size range that is being scored, and also the
# detection that finds it. Pascal VOC's "difficult" objects get this area, which is in no range.
_IGNORED_AREA = 1e12

# A suggested confidence threshold has as few decimals as possible within this range.
_MIN_THRESHOLD_DECIMALS = 2
_MAX_THRESHOLD_DECIMALS = 8


@dataclass(frozen=True)
class Threshold:
    """The confidence threshold with the best F1 score at IoU 0.5, and the results there.

    Attributes:
        instances: The number of annotated objects.
        precision, recall, f1: The results at the threshold, in percent.
        conf: The threshold, or ``None`` if no detection found an object.
    """

    instances: int
    precision: float
    recall: float
    f1: float
    conf: float | None


class Matches(NamedTuple):
    """The result of matching detections with boxes at `MATCH_IOU`.

    Attributes:
        outcomes: For each detection, `HIT`, `FALSE_ALARM` or `IGNORED`.
        found_confidences: For each box, the confidence of the detection that found it, or -1.
    """

    outcomes: Array
    found_confidences: Array


def is_required(boxes: Array) -> Array:
    """Return, for each box, whether a model must find it.

    A model need not find a box around a crowd, or an object that Pascal VOC marks as difficult.
    """
    is_optional: Array = boxes["is_crowd"] | boxes["is_difficult"]
    return ~is_optional


def compute_precision(
    boxes: Array, detections: Array, category_count: int, max_detections: int
) -> Array:
    """Return the precision by ``[IoU threshold, recall, category, size range]``.

    An entry is -1 if there is no object of that category and size. Only the ``max_detections`` most
    confident detections of each category in each photo count.
    """
    evaluator = _make_evaluator(boxes, detections, category_count)
    evaluator.params.max_dets = [max_detections]
    evaluator.evaluate()
    evaluator.accumulate()
    # The last axis has one entry for each limit on the detections, and there is only one limit.
    return np.array(evaluator.eval["precision"][..., 0])


def match_detections(
    boxes: Array, detections: Array, category_count: int, max_detections: int
) -> Matches:
    """Return which detections are hits, and with which confidence each box was found."""
    outcomes = np.full(len(detections), IGNORED)
    found_confidences = np.full(len(boxes), _NOT_FOUND)
    for box_slice, detection_slice in _split_into_batches(boxes, detections):
        batch = detections[detection_slice]
        evaluator = _make_evaluator(boxes[box_slice], batch, category_count)
        evaluator.params.max_dets = [max_detections]
        evaluator.params.iou_thrs = [MATCH_IOU]  # The other thresholds would only cost time.
        evaluator.evaluate()
        diagnostics = evaluator.image_diagnostics(MATCH_IOU, _UNREACHABLE_CONFIDENCE)

        # hotcoco's ids count from 1 within the batch. "tp" is its word for a true positive.
        # Ignored detections are not listed, so they keep the outcome IGNORED.
        status_by_detection_id = diagnostics["dt_status"]
        judged_detections = np.fromiter(status_by_detection_id, np.intp) - 1
        outcomes[detection_slice.start + judged_detections] = [
            HIT if status == "tp" else FALSE_ALARM for status in status_by_detection_id.values()
        ]
        detection_id_by_box_id = diagnostics["gt_match"]
        matched_boxes = np.fromiter(detection_id_by_box_id, np.intp) - 1
        matched_detections = np.fromiter(detection_id_by_box_id.values(), np.intp) - 1
        found_confidences[box_slice.start + matched_boxes] = batch["confidence"][matched_detections]
    return Matches(outcomes, found_confidences)


def count_confusions(boxes: Array, detections: Array, category_count: int) -> Array:
    """Return the confusion matrix of the first ``category_count`` categories.

    It has a row for each annotated category, and a column for each detected category. An extra last
    row counts the false alarms, and an extra last column counts the missed objects. Boxes and
    detections of any later category are left out.
    """
    counted_boxes = boxes[(boxes["category_index"] < category_count) & ~boxes["is_difficult"]]
    counted_detections = detections[detections["category_index"] < category_count]
    evaluator = _make_evaluator(counted_boxes, counted_detections, category_count)
    max_detections = max(len(counted_detections), 1)
    return np.array(evaluator.confusion_matrix(MATCH_IOU, max_detections)["matrix"], int)


def find_best_threshold(confidences: Array, outcomes: Array, object_count: int) -> Threshold:
    """Return the confidence threshold at which these detections have their best F1 score."""
    is_judged = outcomes != IGNORED
    most_confident_first = np.argsort(-confidences[is_judged], kind="stable")
    sorted_confidences = confidences[is_judged][most_confident_first]
    is_hit = outcomes[is_judged][most_confident_first] == HIT
    if not is_hit.any():
        return Threshold(object_count, precision=0.0, recall=0.0, f1=0.0, conf=None)

    # Entry i of these arrays describes the threshold that keeps the detections 0 to i.
    hit_counts = is_hit.cumsum()
    kept_counts = np.arange(1, len(is_hit) + 1)
    f1_scores = 2 * hit_counts / (kept_counts + object_count)
    first_dropped_confidences = np.append(sorted_confidences[1:], -np.inf)
    # No threshold can separate two detections that have the same confidence.
    is_possible = sorted_confidences > first_dropped_confidences
    best_index = int(np.where(is_possible, f1_scores, -1).argmax())

    return Threshold(
        object_count,
        precision=_to_percent(hit_counts[best_index] / kept_counts[best_index]),
        recall=_to_percent(hit_counts[best_index] / object_count),
        f1=_to_percent(f1_scores[best_index]),
        conf=_shortest_threshold(
            sorted_confidences[best_index], first_dropped_confidences[best_index]
        ),
    )


def _shortest_threshold(lowest_kept: float, highest_dropped: float) -> float:
    """Return the number with the fewest decimals that separates the two confidences."""
    for decimals in range(_MIN_THRESHOLD_DECIMALS, _MAX_THRESHOLD_DECIMALS + 1):
        threshold: float = math.floor(lowest_kept * 10**decimals) / 10**decimals
        if highest_dropped < threshold <= lowest_kept:
            return threshold
    return float(lowest_kept)


def _to_percent(fraction: float) -> float:
    return round(100 * float(fraction), 2)


def _split_into_batches(boxes: Array, detections: Array) -> list[tuple[slice, slice]]:
    """Return a slice of the boxes and a slice of the detections for each batch of whole photos."""
    # The photo of every Nth detection starts a batch, which ends where the next batch starts.
    first_images = np.unique(detections["image_index"][::_DETECTIONS_PER_BATCH])
    batches = []
    for start_and_stop_image in itertools.pairwise([*first_images, np.inf]):
        box_start, box_stop = boxes["image_index"].searchsorted(start_and_stop_image)
        start, stop = detections["image_index"].searchsorted(start_and_stop_image)
        batches.append((slice(box_start, box_stop), slice(start, stop)))
    return batches


def _make_evaluator(boxes: Array, detections: Array, category_count: int) -> Any:
    """Return a ``hotcoco.COCOeval``, whose image and category ids are our indices plus 1."""
    hotcoco = import_optional("hotcoco", "eval")
    image_ids = np.union1d(boxes["image_index"], detections["image_index"]) + 1
    images = [
        {"id": image_id, "file_name": "", "width": 0, "height": 0}
        for image_id in image_ids.tolist()
    ]
    categories = [{"id": index + 1, "name": str(index)} for index in range(category_count)]
    ground_truth = hotcoco.COCO.from_arrays(
        images,
        categories,
        boxes["image_index"] + 1,
        boxes["category_index"] + 1,
        np.ascontiguousarray(boxes["ltwh"]),
        area=np.where(boxes["is_difficult"], _IGNORED_AREA, boxes["area"]),
        iscrowd=boxes["is_crowd"].astype(int),
    )
    result_rows = np.column_stack(
        [
            detections["image_index"] + 1,
            detections["ltwh"],
            detections["confidence"],
            detections["category_index"] + 1,
        ]
    )
    return hotcoco.COCOeval(ground_truth, ground_truth.load_res(result_rows), "bbox")
