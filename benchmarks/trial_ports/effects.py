"""Measure how large a fault is, as a multiple of the port's noise. Nothing here uses npyolox.

Two runs are compared by pairing the boxes that have the same photo, anchor and class.

The *noise* is the change from an exact run (float32, unrounded corners, no fault) to a run with the
port's precision and rounding and no fault. It is never taken to be smaller than the noise of fp16
or of another JPEG decoder on the same model and photos. `compare` must accept those two without
being told which a port has, and without this floor every float32 ratio would be infinite.

A fault's *effect* is the change between two float32 runs with unrounded corners, without the fault
and with it. If a port has two faults, the other fault is present in both runs.

A fault's *ratio* is the largest of three ratios, each a median over the boxes that it affects:

1. Boxes: the largest movement of a box's four edges, in input pixels, divided by the noise.
2. Scores: the change of a box's score, divided by the noise.
3. Removed, added and relabelled boxes: how many times larger the noise would have to be to flip the
   box. That is the smallest of its distance from the confidence threshold, the distance of its IoU
   with a neighbour from the NMS threshold, and the gap to the score of a box that took its place,
   each divided by the noise in that quantity. A fault that changes scores flips a few boxes in
   passing, as noise does. For such a fault, this ratio counts only if at least a quarter of the
   boxes of the two runs are unpaired.

The noise in a quantity is its median over all boxes, or over the affected boxes if that is larger.
If fewer than five boxes are affected, the 95th percentile over all boxes replaces the first median,
since noise alone moves a few boxes that far.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from opencv_port import ANCHOR, BOX, CLASS_ID, SCORE, compute_ious

from .port import Results

# The thresholds of the preset `megvii`.
CONF_THRESHOLD = 0.25
IOU_THRESHOLD = 0.45

# These values were chosen, not measured, before `compare` had been run on any trial.
MIN_BOXES_FOR_MEDIAN = 5
HIGH_PERCENTILE = 95
MIN_UNPAIRED_SHARE = 0.25
MIN_CHANGE = 1e-5  # the last decimal of the CSV file; anything less is no change
MAX_RATIO = 1e6  # stands in for the infinite ratio of a NaN

BoxKey = tuple[Path, int, int]  # photo, anchor index and class id
Changes = dict[BoxKey, float]


class Noise(NamedTuple):
    """How far one kind of noise changes each box."""

    edges: Changes  # in input pixels
    scores: Changes
    ious: Changes  # 1 - IoU with the exact box, before rounding, because NMS comes before rounding


def index_boxes(results: Results) -> dict[BoxKey, np.ndarray]:
    return {
        (photo, int(detection[ANCHOR]), int(detection[CLASS_ID])): detection
        for photo, detections in results.items()
        for detection in detections
    }


def pair_boxes(before: Results, after: Results) -> dict[BoxKey, tuple[np.ndarray, np.ndarray]]:
    old_boxes = index_boxes(before)
    new_boxes = index_boxes(after)
    return {key: (old, new_boxes[key]) for key, old in old_boxes.items() if key in new_boxes}


def measure_ious(detection: np.ndarray, other_detections: np.ndarray) -> np.ndarray:
    """Return the IoU of one detection with each of ``[N, 7]`` others."""
    ltwh = np.vstack([detection, other_detections])[:, BOX]
    ltwh[:, 2:] -= ltwh[:, :2]
    with np.errstate(invalid="ignore"):  # two empty boxes give 0 / 0
        return np.nan_to_num(compute_ious(ltwh[0], ltwh[1:]))


def measure_edge_changes(before: Results, after: Results, scales: dict[Path, float]) -> Changes:
    """Return each box's movement. ``scales`` has the input pixels per pixel of each photo."""
    changes = {}
    for key, (old, new) in pair_boxes(before, after).items():
        photo, _, _ = key
        distance = np.abs(new[BOX] - old[BOX]).max() * scales[photo]
        changes[key] = np.inf if np.isnan(distance) else distance
    return changes


def measure_score_changes(before: Results, after: Results) -> Changes:
    pairs = pair_boxes(before, after)
    return {key: abs(new[SCORE] - old[SCORE]) for key, (old, new) in pairs.items()}


def measure_noise(
    exact: Results, noisy: Results, noisy_and_rounded: Results, scales: dict[Path, float]
) -> Noise:
    pairs = pair_boxes(exact, noisy)
    return Noise(
        edges=measure_edge_changes(exact, noisy_and_rounded, scales),
        scores=measure_score_changes(exact, noisy),
        ious={key: 1 - measure_ious(old, new[None])[0] for key, (old, new) in pairs.items()},
    )


def find_noise_level(noises: Sequence[Changes], affected: Sequence[BoxKey]) -> float:
    """Return the level, in one quantity, that a change to the affected boxes is divided by."""
    percentile = 50 if len(affected) >= MIN_BOXES_FOR_MEDIAN else HIGH_PERCENTILE
    levels = [MIN_CHANGE]
    for noise in noises:
        levels.append(np.percentile(list(noise.values()), percentile))
        noise_of_affected = [noise[key] for key in affected if key in noise]
        if noise_of_affected:
            levels.append(np.median(noise_of_affected))
    return max(levels)


def measure_change_ratio(changes: Changes, noises: Sequence[Changes]) -> float:
    affected = [key for key, change in changes.items() if change >= MIN_CHANGE]
    if not affected:
        return 0
    return np.median([changes[key] for key in affected]) / find_noise_level(noises, affected)


def measure_flip_ratio(before: Results, after: Results, noises: Sequence[Noise]) -> float:
    """Return the third ratio of the module's docstring, for the boxes that only one run has."""
    pairs = pair_boxes(before, after)
    unpaired = [
        (key, detection, other_run)
        for run, other_run in [(before, after), (after, before)]
        for key, detection in index_boxes(run).items()
        if key not in pairs
    ]
    if not unpaired:
        return 0
    changes_scores = max(measure_score_changes(before, after).values(), default=0) >= MIN_CHANGE
    unpaired_share = len(unpaired) / (len(unpaired) + 2 * len(pairs))
    if changes_scores and unpaired_share < MIN_UNPAIRED_SHARE:
        return 0

    affected = [key for key, _, _ in unpaired]
    score_noise = find_noise_level([noise.scores for noise in noises], affected)
    iou_noise = find_noise_level([noise.ious for noise in noises], affected)

    ratios = []
    for (photo, _, class_id), detection, other_run in unpaired:
        neighbours = other_run[photo][other_run[photo][:, CLASS_ID] == class_id]
        ious = measure_ious(detection, neighbours)
        margins = [abs(detection[SCORE] - CONF_THRESHOLD) / score_noise]
        margins.extend(abs(ious[ious > 0] - IOU_THRESHOLD) / iou_noise)
        for neighbour in neighbours[ious > IOU_THRESHOLD]:
            is_replacement = (photo, int(neighbour[ANCHOR]), class_id) not in pairs
            if is_replacement:
                margins.append(abs(detection[SCORE] - neighbour[SCORE]) / score_noise)
        ratios.append(min(margins))
    return np.median(ratios)


def measure_ratios(
    before: Results, after: Results, noises: Sequence[Noise], scales: dict[Path, float]
) -> dict[str, float]:
    """Return the three ratios of a fault, and under the key ``ratio`` the largest of them."""
    edge_changes = measure_edge_changes(before, after, scales)
    score_changes = measure_score_changes(before, after)
    ratios = {
        "box_ratio": measure_change_ratio(edge_changes, [noise.edges for noise in noises]),
        "score_ratio": measure_change_ratio(score_changes, [noise.scores for noise in noises]),
        "flip_ratio": measure_flip_ratio(before, after, noises),
    }
    ratios["ratio"] = max(ratios.values())
    return {name: float(min(ratio, MAX_RATIO)) for name, ratio in ratios.items()}


def results_differ(before: Results, after: Results) -> bool:
    """Return whether any box is removed, added, relabelled, moved or rescored, however little."""
    if index_boxes(before).keys() != index_boxes(after).keys():
        return True
    pairs = pair_boxes(before, after).values()
    return not all(np.allclose(old, new, rtol=0, atol=MIN_CHANGE) for old, new in pairs)


def list_side_effects(before: Results, after: Results) -> list[str]:
    """Return the kinds of difference, besides `scatter`, that a changed input or network has.

    These are `missing` or `extra` if the number of boxes changes by a quarter, and `score` if four
    in five scores move the same way. Both limits are chosen, not measured.
    """
    kinds = []
    count_ratio = len(index_boxes(after)) / len(index_boxes(before))
    if count_ratio <= 0.75:
        kinds.append("missing")
    if count_ratio >= 1.25:
        kinds.append("extra")
    score_rose = [new[SCORE] > old[SCORE] for old, new in pair_boxes(before, after).values()]
    if len(score_rose) >= MIN_BOXES_FOR_MEDIAN and not 0.2 < np.mean(score_rose) < 0.8:
        kinds.append("score")
    return kinds
