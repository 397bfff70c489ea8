"""The one greedy routine behind hard and weighted NMS.

The rule: walk the boxes by falling score. One that is still free becomes a leader, and claims
every free box of its class whose IoU with it is above the threshold.

Boxes arrive sorted, so a lower index is a better box. ``leaders[i] == i`` means "not claimed".
"""

from __future__ import annotations

import numpy as np

from npyolox.ops.boxes import iou, with_areas
from npyolox.ops.checks import Array
from npyolox.ops.sweep import Sweep, make_sweep

# These three change the time taken, never the answer.
_FEW = 128  # boxes; trying every pair of so few is quicker than a sweep
_PAIRS_PER_ENTRY = 3  # a sweep with more pairs than this is settled in parts...
_SPARE_PAIRS = 8000  # ...unless it is small anyway

_BETTER = np.triu(np.ones((_FEW, _FEW), bool), 1)  # [i, j]: box i is better than box j
_CORNERS = np.arange(4)[:, None]


def find_leaders(boxes: Array, threshold: float, class_ids: Array | None = None) -> Array:
    """Return ``[N]``: for each box, the index of the leader of its group.

    Args:
        boxes: ``[N, 4]`` finite corners, best first.
        threshold: IoU, from 0 to 1.
        class_ids: ``[N]`` small whole numbers, or ``None`` for one class.
    """
    count = len(boxes)
    leaders, table = np.arange(count), with_areas(boxes)
    if count <= _FEW:
        rivals = _BETTER[:count, :count]
        if class_ids is not None:
            rivals = rivals & (class_ids[:, None] == class_ids)
        _walk(leaders, *_overlapping(table, threshold, *rivals.nonzero()))
    elif threshold < 1:
        _settle(leaders, table, threshold, make_sweep(table[:4], threshold, class_ids))
    return leaders


def merge_groups(boxes: Array, leaders: Array, weights: Array, kept: Array) -> Array:
    """Return ``[K, 4]``: the weighted mean of the group of each of the ``kept`` leaders.

    The mean is taken of offsets from the leader, so a leader that stands alone, or whose group
    weighs nothing, keeps its box to the bit.
    """
    count, corners = len(boxes), boxes.T
    pulls = (corners - corners.take(leaders, 1)) * weights
    slots = leaders + count * _CORNERS
    sums = np.bincount(slots.ravel(), pulls.ravel(), 4 * count).reshape(4, count).take(kept, 1)
    totals = np.maximum(np.bincount(leaders, weights).take(kept), 1e-300)
    merged: Array = (corners.take(kept, 1) + sums / totals).T.astype(boxes.dtype, order="C")
    return merged


def _overlapping(table: Array, threshold: float, one: Array, other: Array) -> tuple[Array, Array]:
    """Keep the pairs whose IoU is above the threshold. No other line makes that decision."""
    above = (iou(table.take(one, 1), table.take(other, 1)) > threshold).nonzero()[0]
    return one.take(above), other.take(above)


def _walk(leaders: Array, better: Array, worse: Array) -> None:
    """Apply the rule to overlapping pairs of free boxes, given in order of the better box."""
    claimed: dict[int, int] = {}
    for leader, rival in zip(better.tolist(), worse.tolist(), strict=True):
        if leader not in claimed and rival not in claimed:
            claimed[rival] = leader
    leaders.put(list(claimed), list(claimed.values()))


def _settle(leaders: Array, table: Array, threshold: float, sweep: Sweep) -> None:
    """Apply the rule to a sweep of free boxes."""
    # In a crowd, most pairs are of two boxes that some leader will claim. So settle the best
    # boxes first, let their leaders claim from the rest, and go on with what is still free.
    while sweep.count_pairs() > _PAIRS_PER_ENTRY * len(sweep.box) + _SPARE_PAIRS:
        best, worst = sweep.box.min(), sweep.box.max()
        early = sweep.box <= best + (worst - best) // 6
        _settle(leaders, table, threshold, sweep.only(early))
        leading = early & (leaders.take(sweep.box) == sweep.box)
        for pairs in sweep.pairs_between(leading, ~early):
            one, other = _overlapping(table, threshold, *pairs)
            np.minimum.at(leaders, np.maximum(one, other), np.minimum(one, other))
        sweep = sweep.only(~early & (leaders.take(sweep.box) == sweep.box))

    one, other = _overlapping(table, threshold, *sweep.pairs())
    better, worse = np.minimum(one, other), np.maximum(one, other)
    order = better.argsort()
    _walk(leaders, better.take(order), worse.take(order))
