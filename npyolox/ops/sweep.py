"""Find the pairs of boxes that could overlap above a threshold, without trying every pair.

This file only saves time. It may offer too many pairs, or one twice, but never misses one; the
exact IoU in `nms` decides.

Two boxes with IoU above t share more than t / (1 + t) of their summed widths, and so of their
heights. Shrink each about its centre by (1 - t) / (1 + t), and these *cores* still touch. Cores
are dealt into lanes, one for each class and horizontal strip, and sorted by left edge. The cores
that one touches are then among the run that starts before its right edge.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from npyolox.ops.checks import Array

_STRIPS_FROM = 2000  # boxes; with fewer, making strips takes longer than it saves
_MOST_STRIPS = 1 << 22  # leaves a float64 key enough bits for x
_PAIRS_AT_ONCE = 1 << 15  # bounds memory


class Sweep(NamedTuple):
    """Cores in order of lane, then left edge. A box has an entry in each strip that it crosses.

    Attributes:
        box: ``[E]`` the box that each entry stands for.
        reach: ``[E]`` entry ``i`` may touch the entries from ``i + 1`` up to ``reach[i]``.
    """

    box: Array
    reach: Array

    def count_pairs(self) -> int:
        """Return how many pairs `pairs` would give."""
        entries = len(self.box)
        return int(self.reach.sum()) - entries * (entries + 1) // 2

    def pairs(self) -> tuple[Array, Array]:
        """Return every pair, as two ``[P]`` arrays of boxes."""
        entry, partner = expand_ranges(np.arange(1, len(self.box) + 1), self.reach)
        return self.box.take(entry), self.box.take(partner)

    def pairs_between(self, these: Array, those: Array) -> Iterator[tuple[Array, Array]]:
        """Yield, in batches, the pairs with one entry from each of two disjoint ``[E]`` masks."""
        for left, right in ((these, those), (those, these)):
            seen, entries = right.cumsum(), left.nonzero()[0]
            starts, stops = seen.take(entries), seen.take(self.reach.take(entries) - 1)
            boxes, partners = self.box.take(entries), self.box.compress(right)
            batch = (stops - starts).cumsum() // _PAIRS_AT_ONCE
            cuts = ((batch[1:] != batch[:-1]).nonzero()[0] + 1).tolist()
            for part in map(slice, [0, *cuts], [*cuts, None]):
                entry, partner = expand_ranges(starts[part], stops[part])
                yield boxes[part].take(entry), partners.take(partner)

    def only(self, mask: Array) -> Sweep:
        """Return the sweep of the entries in an ``[E]`` mask."""
        return Sweep(self.box.compress(mask), mask.cumsum().take(self.reach.compress(mask) - 1))


def make_sweep(corners: Array, threshold: float, class_ids: Array | None) -> Sweep:
    """Index ``[4, N]`` finite corners. ``class_ids`` are ``[N]`` small whole numbers."""
    loose = threshold - 1e-4  # so that an IoU which rounding lifts over the threshold is found
    low, high = corners[:2].astype(np.float64), corners[2:].astype(np.float64)
    sides = high - low
    box = ((sides[0] > 0) & (sides[1] > 0)).nonzero()[0]  # the others overlap nothing
    if len(box) < 2:
        return Sweep(box[:0], box[:0])
    margin = sides * (loose / (1 + loose))
    (left, top), (right, bottom) = (low + margin).take(box, 1), (high - margin).take(box, 1)

    lane = np.zeros(len(box)) if class_ids is None else class_ids.take(box)
    left, right = _to_unit(left, right)
    if len(box) >= _STRIPS_FROM:
        top, bottom = _to_unit(top, bottom)
        strips = int(1 / max(3 * float((bottom - top).mean()), 1 / _MOST_STRIPS))
        entry, strip = expand_ranges(
            (top * strips).astype(np.intp), (bottom * strips).astype(np.intp) + 1
        )
        box, left, right = box.take(entry), left.take(entry), right.take(entry)
        lane = lane.take(entry) * (strips + 1) + strip

    lane = lane * 2.0  # x lies within 0..1, so lanes cannot meet
    left, right = lane + left, lane + right
    order = left.argsort()
    return Sweep(box.take(order), left.take(order).searchsorted(right.take(order), "right"))


def _to_unit(low: Array, high: Array) -> tuple[Array, Array]:
    """Map intervals into 0..1 so that those which touch still do.

    Ends beyond all other intervals are cut off, or one vast box would squash the rest together.
    """
    first, last = sorted((high.min(), low.max()))
    span = last - first or 1.0
    ends = (np.minimum(np.maximum((low, high), first), last) - first) / span
    return ends[0], ends[1]


def expand_ranges(starts: Array, stops: Array) -> tuple[Array, Array]:
    """Return every ``(i, j)`` with ``starts[i] <= j < stops[i]``, as two arrays."""
    counts = stops - starts
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) + (stops - counts.cumsum()).take(owner)
