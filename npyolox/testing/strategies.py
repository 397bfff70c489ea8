"""Hypothesis strategies for boxes, NMS inputs and raw heads."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox._base.extras import import_optional
from npyolox.validate.kit.nms_edge_cases import NmsInput

if TYPE_CHECKING:
    from hypothesis import strategies as st
else:
    st = import_optional("hypothesis.strategies", "testing")


def boxes(
    min_count: int = 0, max_count: int = 12, *, lowest: int = 0, min_side: int = 1
) -> st.SearchStrategy[Array]:
    """Return float32 ``[N, 4]`` corners on a small whole-pixel grid, where overlaps are common.

    ``lowest`` is the least coordinate. A ``min_side`` of 0 or less adds empty and inverted boxes.
    """
    corner, side = st.integers(lowest, 12), st.integers(min_side, 16)
    box = st.builds(lambda x, y, w, h: (x, y, x + w, y + h), corner, corner, side, side)
    rows = st.lists(box, min_size=min_count, max_size=max_count)
    return rows.map(lambda listed: np.array(listed, np.float32).reshape(-1, 4))


@st.composite
def nms_inputs(
    draw: st.DrawFn,
    corners: st.SearchStrategy[Array] | None = None,
    thresholds: tuple[float, ...] = (0, 0.25, 0.3, 0.45, 0.5, 0.65, 1),
    *,
    ties: bool = True,
    classes: int = 3,
) -> NmsInput:
    """Return boxes, scores, a threshold and class ids. Without ``ties``, scores all differ."""
    drawn = draw(boxes(lowest=-12, min_side=-2) if corners is None else corners)
    count = len(drawn)
    ranks = st.lists(st.integers(0, 3), min_size=count, max_size=count)
    scores = 0.9 - 0.8 * np.array(draw(ranks if ties else st.permutations(range(count)))) / max(
        count, 4
    )
    ids = draw(st.lists(st.integers(0, classes - 1), min_size=count, max_size=count))
    threshold = draw(st.sampled_from(thresholds))
    return NmsInput(drawn, scores.astype(np.float32), threshold, np.array(ids, np.int64))


@st.composite
def heads(draw: st.DrawFn, max_batch: int = 2, max_classes: int = 4) -> tuple[list[Array], Shape]:
    """Return three crowded logit maps ``[B, 5+C, h, w]``, and their input shape."""
    height, width = (32 * draw(st.integers(1, 3)) for _ in range(2))
    batch, channels = draw(st.integers(1, max_batch)), 5 + draw(st.integers(1, max_classes))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    mean = np.array([0.5, 0.5, 1, 1, draw(st.integers(-4, 0))] + [0] * (channels - 5))
    spread = np.array([0.7, 0.7, 0.4, 0.4] + [2.5] * (channels - 4))
    shapes = ((batch, channels, height // stride, width // stride) for stride in (8, 16, 32))
    maps = [rng.normal(mean[:, None, None], spread[:, None, None], shape) for shape in shapes]
    return [level.astype(np.float32) for level in maps], (height, width)
