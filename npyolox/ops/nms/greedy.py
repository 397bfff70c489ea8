"""The one greedy routine behind hard and weighted NMS.

The rule: walk the boxes by falling score. One that is still free becomes a leader, and claims
every free box of its class whose IoU with it is above the threshold.

`npyolox.reference.nms` is that loop. Here the same answer comes from the overlapping pairs, so
that NumPy does the work. Boxes arrive sorted, so a lower index is a better box.
``leaders[i] == i`` means "not claimed". Pairs of boxes are ``[2, P]`` arrays of indices.
"""

from __future__ import annotations

import functools

import numpy as np

from npyolox._base.arrays import Array
from npyolox.ops.boxes import corner_area_table, rescale_to_avoid_overflow, table_iou
from npyolox.ops.nms.sweep import Sweep, make_sweep

# These three change the time taken, never the answer.
_FEW = 128  # boxes; trying every pair of so few is quicker than a sweep
_PAIRS_PER_ENTRY = 3  # a sweep with more pairs than this is settled in parts...
_SPARE_PAIRS = 12_000  # ...unless it is small anyway


def find_leaders(boxes: Array, threshold: float, class_ids: Array | None = None) -> Array:
    """Return ``[N]``: for each box, the index of the leader of its group.

    Args:
        boxes: ``[N, 4]`` finite corners, best first.
        threshold: IoU, from 0 to 1.
        class_ids: ``[N]`` small whole numbers, or ``None`` for one class.
    """
    count = len(boxes)
    leaders, table = np.arange(count), corner_area_table(rescale_to_avoid_overflow(boxes))
    if count <= _FEW:
        pairs = _all_pairs(count)
        if class_ids is not None:
            classes = class_ids.take(pairs)
            pairs = pairs.compress(classes[0] == classes[1], 1)
        _walk(leaders, _overlapping(table, threshold, pairs))
    elif threshold < 1:
        _settle(leaders, table, threshold, make_sweep(table[:4], threshold, class_ids))
    return leaders


def merge_groups(boxes: Array, leaders: Array, weights: Array, kept: Array) -> Array:
    """Return ``[K, 4]``: the weighted mean of the group of each of the ``kept`` leaders.

    The mean is taken of offsets from the leader, so a leader that stands alone, or whose group
    weighs nothing, keeps its box to the bit.
    """
    count, corners = len(boxes), boxes.T
    pulls = corners - corners.take(leaders, 1)
    pulls *= weights
    slots = np.arange(4 * count).reshape(4, count).take(leaders, 1)  # each corner's leader's
    sums = np.bincount(slots.ravel(), pulls.ravel(), 4 * count).reshape(4, count).take(kept, 1)
    totals = np.bincount(leaders, weights)[kept] + 1e-300
    merged = corners.take(kept, 1)
    merged += (sums / totals).astype(boxes.dtype)
    return merged.T.copy()


@functools.cache
def _all_pairs(count: int) -> Array:
    return np.array(np.triu_indices(count, 1))


def _overlapping(table: Array, threshold: float, pairs: Array) -> Array:
    """Keep the pairs whose IoU is above the threshold. No other line makes that decision."""
    return pairs.compress(
        table_iou(table.take(pairs[0], 1), table.take(pairs[1], 1)) > threshold, 1
    )


def _claim(leaders: Array, pairs: Array) -> None:
    """Give each worse box to the best of the better boxes that it is paired with."""
    np.minimum.at(leaders, pairs[1], pairs[0])


def _walk(leaders: Array, pairs: Array) -> None:
    """Apply the rule to all the overlapping (better, worse) pairs of some free boxes."""
    # A box that no better box overlaps is surely a leader, so its claims stand. In real scenes
    # that settles nearly everything at once.
    _claim(leaders, pairs)
    doubtful = leaders[leaders] != leaders
    if not np.count_nonzero(doubtful):
        return
    # Some boxes went to a box that was claimed too. Free them, and walk their pairs in order.
    pairs = pairs.compress(doubtful[pairs[1]], 1)
    leaders[pairs[1]] = pairs[1]
    pairs = pairs.compress(leaders[pairs[0]] == pairs[0], 1)
    claimed: dict[int, int] = {}
    for better, worse in zip(*pairs.take(pairs[0].argsort(), 1).tolist(), strict=True):
        if better not in claimed and worse not in claimed:
            claimed[worse] = better
    leaders.put(list(claimed), list(claimed.values()))


def _settle(leaders: Array, table: Array, threshold: float, sweep: Sweep) -> None:
    """Apply the rule to a sweep of free boxes."""
    # In a crowd, most pairs are of two boxes that some leader will claim. So settle the best
    # boxes first, let their leaders claim from the rest, and go on with what is still free.
    while sweep.count_pairs() > _PAIRS_PER_ENTRY * len(sweep.box) + _SPARE_PAIRS:
        best, worst = sweep.box.min(), sweep.box.max()
        early = sweep.box <= best + (worst - best) // 6
        _settle(leaders, table, threshold, sweep.only(early))
        leading = early & (leaders[sweep.box] == sweep.box)
        for pairs in sweep.pairs_between(leading, ~early):
            _claim(leaders, _overlapping(table, threshold, pairs))
        sweep = sweep.only(~early & (leaders[sweep.box] == sweep.box))
    batches = [_overlapping(table, threshold, pairs) for pairs in sweep.pairs()]
    _walk(leaders, np.concatenate(batches, 1))
