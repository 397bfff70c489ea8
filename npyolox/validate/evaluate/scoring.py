"""COCO's precision and matches, from hotcoco, and the thresholds that follow from them.

Boxes here are the ``[N, 8]`` of `Annotations`, and detections ``[M, 7]``: left, top, width, height,
confidence, and the indices of image and category. Both are sorted by image.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npyolox._base.arrays import Array
from npyolox._base.extras import import_optional

MATCH_IOU = 0.5
_DETECTIONS_AT_ONCE = 50_000  # the library hands its matches over as dicts, of 600 bytes a box


@dataclass(frozen=True)
class Threshold:
    """The confidence with the best F1, at IoU 0.5, and what it gives in percent."""

    instances: int
    precision: float
    recall: float
    f1: float
    conf: float | None


class Matches(NamedTuple):
    """Who found what, at IoU 0.5.

    Attributes:
        verdicts: ``[M]``: 1 for a hit, 0 for a false alarm, and -1 for what COCO ignores.
        found_at: ``[N]`` the confidence with which each box was found, or -1.
    """

    verdicts: Array
    found_at: Array


def precision_table(boxes: Array, detections: Array, classes: int, cap: int) -> Array:
    """Return precision by ``[IoU, recall, category, size]``; -1 if nothing is annotated."""
    evaluator = _evaluated(boxes, detections, classes, cap)
    evaluator.accumulate()
    return np.array(evaluator.eval["precision"][..., -1])


def match(boxes: Array, detections: Array, classes: int, cap: int) -> Matches:
    """Return the library's matches."""
    verdicts, found_at = np.full(len(detections), -1), np.full(len(boxes), -1.0)
    images = [0, *np.unique(detections[_DETECTIONS_AT_ONCE::_DETECTIONS_AT_ONCE, 5]), np.inf]
    box_edges, edges = boxes[:, 6].searchsorted(images), detections[:, 5].searchsorted(images)
    for first, last, start, stop in zip(box_edges, box_edges[1:], edges, edges[1:], strict=False):
        if start == stop:
            continue
        evaluator = _evaluated(boxes[first:last], detections[start:stop], classes, cap)
        report = evaluator.image_diagnostics(MATCH_IOU, 2.0)  # no score reaches 2: no label advice
        status, partners = report["dt_status"], report["gt_match"]
        verdicts[start - 1 + np.fromiter(status, int)] = [own == "tp" for own in status.values()]
        scores = detections[start - 1 + np.fromiter(partners.values(), int), 4]
        found_at[first - 1 + np.fromiter(partners, int)] = scores
    return Matches(verdicts, found_at)


def confusion(boxes: Array, detections: Array, classes: int, conf: float) -> Array:
    """Return ``[C+1, C+1]`` counts by annotated and detected category; background is last."""
    confident = detections[(detections[:, 4] >= conf) & (detections[:, 6] < classes)]
    evaluator = _evaluator(boxes[boxes[:, 7] < classes], confident, classes)
    return np.array(evaluator.confusion_matrix(MATCH_IOU, max(len(confident), 1))["matrix"], int)


def best_threshold(confidence: Array, verdicts: Array, instances: int) -> Threshold:
    """Return the confidence at which these detections have their best F1."""
    counted = verdicts >= 0
    order = np.argsort(-confidence[counted], kind="stable")
    scores, hits = confidence[counted][order], verdicts[counted][order].cumsum()
    if not len(scores) or not hits[-1]:
        return Threshold(instances, 0.0, 0.0, 0.0, None)
    kept = np.arange(1, len(scores) + 1)
    f1 = 2 * hits / (kept + instances)
    f1[:-1][scores[:-1] == scores[1:]] = -1  # no threshold parts equal scores
    best = int(f1.argmax())
    below = scores[best + 1] if best + 1 < len(scores) else -1
    # The shortest number that keeps exactly those detections.
    shortened = (math.floor(scores[best] * 10**places) / 10**places for places in range(2, 9))
    conf = next((own for own in shortened if below < own <= scores[best]), float(scores[best]))
    figures = hits[best] / kept[best], hits[best] / instances, f1[best]
    precision, recall, harmonic = (round(100 * float(own), 2) for own in figures)
    return Threshold(instances, precision, recall, harmonic, conf)


def _evaluator(boxes: Array, detections: Array, classes: int) -> Any:
    """Ids start at 1: of images, of categories, and of boxes in the order given."""
    hotcoco = import_optional("hotcoco", "eval")
    images = np.union1d(boxes[:, 6], detections[:, 5]).astype(int) + 1
    truth = hotcoco.COCO.from_arrays(
        [{"id": own, "file_name": "", "width": 0, "height": 0} for own in images.tolist()],
        [{"id": own + 1, "name": str(own)} for own in range(classes)],
        boxes[:, 6].astype(int) + 1,
        boxes[:, 7].astype(int) + 1,
        boxes[:, :4],
        area=boxes[:, 4],
        iscrowd=boxes[:, 5].astype(int),
    )
    rows = np.c_[detections[:, 5] + 1, detections[:, :5], detections[:, 6] + 1]
    return hotcoco.COCOeval(truth, truth.load_res(rows), "bbox")


def _evaluated(boxes: Array, detections: Array, classes: int, cap: int) -> Any:
    evaluator = _evaluator(boxes, detections, classes)
    evaluator.params.max_dets = [cap]
    evaluator.evaluate()
    return evaluator
