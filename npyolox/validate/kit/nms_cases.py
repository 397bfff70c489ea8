"""Build the conformance kit's ``nms``, ``weighted-nms`` and ``iou`` cases.

The kit is a folder of test cases for a port, which is another implementation of the YOLOX pipeline.
Each case has a rule, which says in words what the case tests.

NMS sorts the boxes into groups, each consisting of a kept box and the boxes that it suppresses.
Hard NMS, the usual kind, returns the indices of the kept boxes. Weighted NMS also returns the
weighted mean of each group's boxes. Most of the inputs come from
`npyolox.validate.kit.nms_edge_cases`, and the expected results come from `npyolox.reference`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from npyolox import reference
from npyolox._base.arrays import Array, as_floats
from npyolox.validate.kit.case import Case, NamedArrays, make_case
from npyolox.validate.kit.nms_edge_cases import NMS_EDGE_CASES, NmsInput

# The boxes of these NMS inputs are also used for an ``iou`` case.
_IOU_INPUT_NAMES = ("plain-iou", "normalised", "half-precision", "degenerate", "crowd")
# An ``iou`` case expects an ``[N, N]`` matrix, so N is limited to keep the kit small.
_MAX_IOU_BOXES = 50


def nms_cases() -> Iterator[Case]:
    """Yield the cases for each NMS edge case, for unusual weights, and for a crowd of boxes."""
    for name, (rule, nms_input) in NMS_EDGE_CASES.items():
        yield from _cases_for_input(name, rule, nms_input)

    # This input has three boxes in a row. The first suppresses the second, and the third is kept.
    chain = NMS_EDGE_CASES["chain"].nms_input
    rule = "if all the weights in a group are 0, the merged box is the group's best box"
    yield _weighted_nms_case("zero-weights", rule, chain, weights=np.zeros(3, np.float32))
    rule = "a box with a NaN or infinite weight is left out, and does not affect other boxes"
    non_finite_weights = np.array([np.nan, 1, np.inf], np.float32)
    yield _weighted_nms_case("non-finite-weight", rule, chain, weights=non_finite_weights)

    yield from _cases_for_input("crowd", "600 boxes in overlapping clusters", _make_crowd())


def _make_crowd() -> NmsInput:
    """Return random boxes of three classes in tight clusters, all with different scores."""
    cluster_count = 30
    boxes_per_cluster = 20
    box_count = cluster_count * boxes_per_cluster
    rng = np.random.default_rng(0)
    cluster_positions = rng.integers(0, 300, size=(cluster_count, 2))
    jitter = rng.integers(-8, 9, size=(box_count, 2))
    top_lefts = cluster_positions.repeat(boxes_per_cluster, axis=0) + jitter
    box_sizes = rng.integers(30, 50, size=(box_count, 2))
    boxes = np.hstack([top_lefts, top_lefts + box_sizes]).astype(np.float32)
    scores = (rng.permutation(box_count) / box_count).astype(np.float32)
    class_ids = rng.integers(3, size=box_count)
    # If an IoU equalled the threshold, rounding would decide whether a box is kept. Hence 0.4501:
    # boxes with small integer corners cannot have that IoU, although they can have exactly 0.45.
    return NmsInput(boxes, scores, iou_threshold=0.4501, class_ids=class_ids)


def _cases_for_input(name: str, rule: str, nms_input: NmsInput) -> Iterator[Case]:
    """Yield a hard and a weighted NMS case, and an IoU case for the `_IOU_INPUT_NAMES`."""
    yield _hard_nms_case(name, rule, nms_input)
    # The weights differ from the scores, so a port that uses the scores as weights fails.
    weights = as_floats("scores", nms_input.scores) ** 2
    yield _weighted_nms_case(name, rule, nms_input, weights)
    if name in _IOU_INPUT_NAMES:
        boxes = as_floats("boxes", nms_input.boxes)
        yield _iou_case(name, rule, boxes[:_MAX_IOU_BOXES])


def _hard_nms_case(name: str, rule: str, nms_input: NmsInput) -> Case:
    inputs = _to_case_inputs(nms_input)

    def compute_expected() -> NamedArrays:
        groups = reference.nms(
            inputs["boxes"], inputs["scores"], inputs["class_ids"], nms_input.iou_threshold
        )
        return {"keep": _kept_indices(groups)}

    return make_case("nms", name, rule, inputs, compute_expected)


def _weighted_nms_case(name: str, rule: str, nms_input: NmsInput, weights: Array) -> Case:
    inputs = {**_to_case_inputs(nms_input), "weights": weights}
    boxes = inputs["boxes"]

    def compute_expected() -> NamedArrays:
        groups = reference.nms(
            boxes, inputs["scores"], inputs["class_ids"], nms_input.iou_threshold, weights
        )
        merged_boxes = [reference.merge(boxes[group], weights[group]) for group in groups]
        return {
            "keep": _kept_indices(groups),
            "boxes": np.array(merged_boxes, np.float32).reshape(-1, 4),
        }

    return make_case("weighted-nms", name, rule, inputs, compute_expected)


def _iou_case(name: str, rule: str, boxes: Array) -> Case:
    def compute_expected() -> NamedArrays:
        ious = [[reference.iou(row_box, column_box) for column_box in boxes] for row_box in boxes]
        return {"iou": np.array(ious, np.float32)}

    return make_case("iou", name, rule, {"boxes": boxes}, compute_expected)


def _to_case_inputs(nms_input: NmsInput) -> dict[str, Any]:
    """Return an NMS case's inputs. float16 becomes float32, and the class ids default to 0."""
    class_ids = nms_input.class_ids
    if class_ids is None:
        class_ids = np.zeros(len(nms_input.boxes), int)
    return {
        "boxes": as_floats("boxes", nms_input.boxes),
        "scores": as_floats("scores", nms_input.scores),
        "class_ids": class_ids,
        "iou_threshold": float(nms_input.iou_threshold),
    }


def _kept_indices(groups: list[list[int]]) -> Array:
    """Return the index of each group's kept box, which `reference.nms` lists first."""
    return np.array([group[0] for group in groups], int)
