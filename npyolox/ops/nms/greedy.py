"""The greedy algorithm that both hard and weighted non-maximum suppression (NMS) use.

The algorithm visits the boxes from the highest score to the lowest. A box that has not been
suppressed becomes a *leader*, and suppresses every remaining box that has the same class and an IoU
with the leader above the threshold. Hard NMS returns the leaders. Weighted NMS averages each leader
with the boxes that it suppressed.

`npyolox.reference.nms` is that loop in plain Python. This module gets the same result from a few
large NumPy operations: it first lists the pairs of boxes that overlap above the threshold, and then
works out the leaders from those pairs. With few boxes, it computes the IoU of every pair. With many
boxes, it tests only the pairs that a *sweep* supplies. A sweep (see `npyolox.ops.nms.sweep`) is a
list of the boxes, sorted by position so that nearby boxes are quick to find. Each item of that list
is an *entry*. The same box may appear in the list more than once, and then has several entries.

All functions in this module share these conventions:

- The boxes are sorted by score, so the *better* of two boxes is the one with the lower index.
- ``leaders`` has one element for every box, not only for the kept boxes. ``leaders[i]`` is the
  index of the box that suppresses box ``i``, or ``i`` if no box does.
- ``pairs`` is a ``[2, P]`` array of box indices. Row `_BETTER` holds the better box of each pair,
  and row `_WORSE` the other box.
- ``table`` holds the corners and areas of the boxes, from `npyolox.ops.boxes.make_box_table`.

``array.take(indices)`` and ``array.compress(mask)`` are used as faster forms of ``array[indices]``
and ``array[mask]``.
"""

from __future__ import annotations

import functools

import numpy as np

from npyolox._base.arrays import Array
from npyolox.ops.boxes import CORNER_ROWS, make_box_table, rescale_to_avoid_overflow, table_iou
from npyolox.ops.nms.sweep import Sweep, make_sweep

_BETTER = 0
_WORSE = 1

# The next four values are chosen, not measured. They affect only speed, never the result.
#
# Up to this number of boxes, testing every pair is faster than building a sweep.
_MAX_BOXES_FOR_ALL_PAIRS = 128
# A sweep counts as crowded if it supplies more than this many pairs per entry, plus a fixed
# allowance. The allowance keeps small sweeps from counting as crowded.
_CROWDED_PAIRS_PER_ENTRY = 3
_CROWDED_PAIRS_ALLOWANCE = 12_000
# `_resolve_sweep` handles a crowded sweep in rounds. Each round takes the best of the remaining
# boxes: those in the first sixth of the range from the lowest remaining index to the highest.
_ROUND_SIZE_DIVISOR = 6

# `merge_groups` adds this number to each total weight, so that a total of 0 does not give 0 / 0.
_WEIGHT_EPSILON = 1e-300


def find_leaders(boxes: Array, iou_threshold: float, class_ids: Array | None = None) -> Array:
    """Run NMS on sorted boxes, and return the index of each box's leader.

    Args:
        boxes: ``[N, 4]`` finite corners, highest score first.
        iou_threshold: A number from 0 to 1.
        class_ids: ``[N]`` small non-negative integers. ``None`` puts all boxes in one class.

    Returns:
        ``[N]`` indices into ``boxes``. Box ``i`` is kept if element ``i`` equals ``i``.
    """
    box_count = len(boxes)
    leaders = np.arange(box_count)
    table = make_box_table(rescale_to_avoid_overflow(boxes))
    if box_count <= _MAX_BOXES_FOR_ALL_PAIRS:
        pairs = _list_all_pairs(box_count)
        if class_ids is not None:
            pair_classes = class_ids.take(pairs)
            pairs = pairs.compress(pair_classes[_BETTER] == pair_classes[_WORSE], axis=1)
        _resolve_pairs(leaders, _select_overlapping(table, iou_threshold, pairs))
    elif iou_threshold < 1:  # No IoU is above 1, so a threshold of 1 suppresses nothing.
        sweep = make_sweep(table[CORNER_ROWS], iou_threshold, class_ids)
        _resolve_sweep(leaders, table, iou_threshold, sweep)
    return leaders


def merge_groups(boxes: Array, leaders: Array, weights: Array, kept_indices: Array) -> Array:
    """Return the weighted mean of each group, that is, of a leader and the boxes it suppressed.

    The function averages each box's offset from its leader, and adds the mean offset to the leader.
    A leader therefore keeps exactly its own corners if it suppressed no box, or if all weights in
    its group are 0.

    Args:
        boxes: ``[N, 4]`` corners.
        leaders: ``[N]`` result of `find_leaders`.
        weights: ``[N]`` non-negative weight of each box.
        kept_indices: ``[K]`` indices of the leaders.

    Returns:
        ``[K, 4]`` corners, in the order of ``kept_indices``.
    """
    box_count = len(boxes)
    corners = boxes.T
    weighted_offsets = corners - corners.take(leaders, axis=1)
    weighted_offsets *= weights

    # A single `bincount` sums the offsets of all groups. Its bins form a [4, N] array, and the
    # offset of coordinate c of box i is added to the bin [c, leaders[i]].
    bin_count = 4 * box_count
    leader_bins = np.arange(bin_count).reshape(4, box_count).take(leaders, axis=1)
    bin_sums = np.bincount(leader_bins.ravel(), weighted_offsets.ravel(), bin_count)
    offset_sums = bin_sums.reshape(4, box_count).take(kept_indices, axis=1)
    weight_sums = np.bincount(leaders, weights)[kept_indices] + _WEIGHT_EPSILON

    merged_corners = corners.take(kept_indices, axis=1)
    merged_corners += (offset_sums / weight_sums).astype(boxes.dtype)
    return merged_corners.T.copy()


@functools.cache
def _list_all_pairs(box_count: int) -> Array:
    return np.array(np.triu_indices(box_count, k=1))


def _select_overlapping(table: Array, iou_threshold: float, pairs: Array) -> Array:
    """Return the pairs whose IoU is above the threshold. This is the module's only IoU test."""
    ious = table_iou(table.take(pairs[_BETTER], axis=1), table.take(pairs[_WORSE], axis=1))
    return pairs.compress(ious > iou_threshold, axis=1)


def _assign_leaders(leaders: Array, pairs: Array) -> None:
    """Give the worse box of each pair a leader: the best of the boxes that it is paired with.

    A box that already has an even better leader keeps that leader.
    """
    np.minimum.at(leaders, pairs[_WORSE], pairs[_BETTER])


def _resolve_pairs(leaders: Array, pairs: Array) -> None:
    """Run NMS on boxes that are not suppressed so far, and write the result into ``leaders``.

    ``pairs`` must hold every pair of those boxes whose IoU is above the threshold.
    """
    # Step 1: assume that each box is suppressed by the best box that overlaps it. The assumption is
    # correct if that better box is not suppressed itself, which is nearly always so in real scenes.
    # A box is unresolved if its assumed leader has in turn been assigned to another box.
    _assign_leaders(leaders, pairs)
    is_unresolved = leaders[leaders] != leaders
    if not np.count_nonzero(is_unresolved):
        return

    # Step 2: a suppressed box must suppress nothing, so undo the assignments of the unresolved
    # boxes. Keep only the pairs that can still matter: the worse box is unresolved, and the better
    # box is not known to be suppressed.
    pairs = pairs.compress(is_unresolved[pairs[_WORSE]], axis=1)
    leaders[pairs[_WORSE]] = pairs[_WORSE]
    pairs = pairs.compress(leaders[pairs[_BETTER]] == pairs[_BETTER], axis=1)

    # Step 3: run the plain greedy loop on the remaining pairs, starting with the best box.
    better_indices, worse_indices = pairs.take(pairs[_BETTER].argsort(), axis=1).tolist()
    suppressed_by: dict[int, int] = {}
    for better, worse in zip(better_indices, worse_indices, strict=True):
        if better not in suppressed_by and worse not in suppressed_by:
            suppressed_by[worse] = better
    leaders.put(list(suppressed_by.keys()), list(suppressed_by.values()))


def _resolve_sweep(leaders: Array, table: Array, iou_threshold: float, sweep: Sweep) -> None:
    """Run NMS on the boxes of a sweep, and write the result into ``leaders``.

    None of the boxes may have been suppressed so far.

    In a crowded scene, most pairs consist of two boxes that some better box suppresses anyway, so
    computing their IoU would be wasted work. A crowded sweep is therefore thinned out in rounds.
    Each round finds the leaders among the best boxes, lets those leaders suppress lower-scoring
    boxes, and leaves the unsuppressed lower-scoring boxes to the next round.
    """
    while _is_crowded(sweep):
        # Each mask in this loop has one element for each entry of the sweep.
        box_indices = sweep.box_indices
        best_index = box_indices.min()
        round_size = (box_indices.max() - best_index) // _ROUND_SIZE_DIVISOR
        is_in_round = box_indices <= best_index + round_size
        is_after_round = ~is_in_round
        _resolve_sweep(leaders, table, iou_threshold, sweep.select(is_in_round))

        is_new_leader = is_in_round & (leaders[box_indices] == box_indices)
        for pairs in sweep.iter_pairs_between(is_new_leader, is_after_round):
            _assign_leaders(leaders, _select_overlapping(table, iou_threshold, pairs))

        is_unsuppressed = leaders[box_indices] == box_indices
        sweep = sweep.select(is_after_round & is_unsuppressed)

    pair_batches = [
        _select_overlapping(table, iou_threshold, pairs) for pairs in sweep.iter_pairs()
    ]
    _resolve_pairs(leaders, np.concatenate(pair_batches, axis=1))


def _is_crowded(sweep: Sweep) -> bool:
    max_pairs = _CROWDED_PAIRS_PER_ENTRY * len(sweep.box_indices) + _CROWDED_PAIRS_ALLOWANCE
    return sweep.count_pairs() > max_pairs
