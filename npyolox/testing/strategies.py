"""Hypothesis strategies that generate boxes, NMS inputs and raw YOLOX outputs for property tests.

The generated inputs are small and crowded on purpose, so that overlaps and ties are common and a
failing example is easy to read. All ranges in this module are chosen for that purpose, not measured
from real models.
"""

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

_MAX_TOP_LEFT = 12  # the largest x1 and y1 of a generated box, in pixels
_MAX_SIDE = 16  # the largest width and height of a generated box, in pixels
# When ties are wanted, the scores take only this many different values.
_NUM_TIED_SCORE_VALUES = 4

_STRIDES = (8, 16, 32)
# These are the means and standard deviations of the raw box predictions: tx and ty, the offset of
# the centre in cells, and tw and th, the logarithms of the size in cells. A typical box is centred
# in its cell and is exp(1) = 2.7 cells wide, so neighbouring boxes overlap.
_BOX_MEANS = (0.5, 0.5, 1, 1)
_BOX_STDS = (0.7, 0.7, 0.4, 0.4)
# This is the standard deviation of the objectness logit and of the class logits.
_LOGIT_STD = 2.5


def boxes(
    min_count: int = 0, max_count: int = 12, *, lowest: int = 0, min_side: int = 1
) -> st.SearchStrategy[Array]:
    """Return a strategy for float32 ``[N, 4]`` boxes with small integer corners x1, y1, x2, y2.

    Args:
        min_count: The minimum number of boxes.
        max_count: The maximum number of boxes.
        lowest: The minimum of x1 and y1. Their maximum is always 12, so the boxes often overlap.
        min_side: The minimum of the width and the height, whose maximum is always 16. A minimum of
            0 allows empty boxes, and a negative one also allows inverted boxes, with x2 below x1
            or y2 below y1.
    """
    coordinates = st.integers(lowest, _MAX_TOP_LEFT)
    sides = st.integers(min_side, _MAX_SIDE)
    single_boxes = st.builds(_xywh_to_xyxy, coordinates, coordinates, sides, sides)
    box_lists = st.lists(single_boxes, min_size=min_count, max_size=max_count)
    return box_lists.map(lambda box_list: np.array(box_list, np.float32).reshape(-1, 4))


def _xywh_to_xyxy(x: int, y: int, width: int, height: int) -> tuple[int, int, int, int]:
    return x, y, x + width, y + height


@st.composite
def nms_inputs(
    draw: st.DrawFn,
    corners: st.SearchStrategy[Array] | None = None,
    thresholds: tuple[float, ...] = (0, 0.25, 0.3, 0.45, 0.5, 0.65, 1),
    *,
    ties: bool = True,
    classes: int = 3,
) -> NmsInput:
    """Return a strategy for named tuples of ``(boxes, scores, iou_threshold, class_ids)``.

    Args:
        corners: The strategy for the boxes. The default includes negative coordinates, and empty
            and inverted boxes.
        thresholds: The IoU thresholds to choose from.
        ties: If true, equal scores are common. If false, all scores differ.
        classes: The number of classes to choose from.
    """
    if corners is None:
        corners = boxes(lowest=-_MAX_TOP_LEFT, min_side=-2)
    drawn_boxes = draw(corners)
    box_count = len(drawn_boxes)

    def draw_integer_per_box(value_count: int) -> list[int]:
        values = st.integers(0, value_count - 1)
        return draw(st.lists(values, min_size=box_count, max_size=box_count))

    if ties:
        ranks = draw_integer_per_box(_NUM_TIED_SCORE_VALUES)
    else:
        ranks = draw(st.permutations(range(box_count)))
    # Rank 0 gets the score 0.9, and the other ranks get evenly spaced scores that stay above 0.1.
    scores = 0.9 - 0.8 * np.array(ranks) / max(box_count, _NUM_TIED_SCORE_VALUES)
    class_ids = np.array(draw_integer_per_box(classes), np.int64)
    iou_threshold = draw(st.sampled_from(thresholds))
    return NmsInput(drawn_boxes, scores.astype(np.float32), iou_threshold, class_ids)


@st.composite
def heads(draw: st.DrawFn, max_batch: int = 2, max_classes: int = 4) -> tuple[list[Array], Shape]:
    """Return a strategy for ``(outputs, input_shape)``: the raw outputs of a small YOLOX network.

    ``outputs`` is a list of three float32 logit maps ``[batch, 5 + classes, h, w]``, for the
    strides 8, 16 and 32. They contain many overlapping boxes. Each side of ``input_shape`` is 32,
    64 or 96 pixels.

    Args:
        max_batch: The maximum number of images in the batch.
        max_classes: The maximum number of classes.
    """
    height = max(_STRIDES) * draw(st.integers(1, 3))
    width = max(_STRIDES) * draw(st.integers(1, 3))
    batch_size = draw(st.integers(1, max_batch))
    class_count = draw(st.integers(1, max_classes))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    objectness_mean = draw(st.integers(-4, 0))

    # The channels are tx, ty, tw, th, the objectness and the classes.
    channel_means = np.array([*_BOX_MEANS, objectness_mean] + [0] * class_count)
    channel_stds = np.array([*_BOX_STDS, _LOGIT_STD] + [_LOGIT_STD] * class_count)
    outputs = []
    for stride in _STRIDES:
        map_shape = (batch_size, len(channel_means), height // stride, width // stride)
        logits = rng.normal(channel_means[:, None, None], channel_stds[:, None, None], map_shape)
        outputs.append(logits.astype(np.float32))
    return outputs, (height, width)
