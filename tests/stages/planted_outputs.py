"""Made-up model outputs with known content, for the tests of post-processing.

The outputs have three classes. Every anchor is background, except for those that a test *plants*
by giving their eight raw values: tx and ty (the offset of the box's centre, in cells), tw and th
(the logarithms of its size in cells), the objectness logit and three class logits.

A *layout* is an arrangement of those values in output tensors. The ``heads`` layout has one map per
stride. The ``megvii`` layout, which the original YOLOX code exports, has one row per anchor.
"""

import numpy as np
import pytest

from npyolox import sigmoid

# The positions among the raw values of an anchor. The box consists of tx, ty, tw and th.
BOX = slice(0, 4)
OBJECTNESS = 4
SCORES = slice(4, None)  # the objectness and the classes
NUM_CHANNELS = 8

# A row from npyolox.non_max_suppression holds the box and the objectness, then the two columns
# with these indices.
NMS_CLASS_PROBABILITY_COLUMN = 5
NMS_CLASS_ID_COLUMN = 6


def make_anchor(tx=0.5, ty=0.5, tw=0, th=0, objectness=9, classes=(9, -9, -9)):
    """Return an anchor's raw values. The default is a confident class-0 box that fills its cell."""
    return [tx, ty, tw, th, objectness, *classes]


def make_maps(input_shape, planted_anchors, strides=(8, 16, 32)):
    """Return one ``[1, 8, h, w]`` logit map per stride.

    ``planted_anchors`` is ``{anchor index: raw values}``. Anchors are numbered row by row, starting
    with the map of the first stride.
    """
    height, width = input_shape
    map_shapes = [(height // stride, width // stride) for stride in strides]
    anchor_counts = [map_height * map_width for map_height, map_width in map_shapes]

    background = make_anchor(tx=0, ty=0, objectness=-20, classes=(-9, -9, -9))
    rows = np.tile(np.float32(background), (sum(anchor_counts), 1))
    for anchor_index, values in planted_anchors.items():
        rows[anchor_index] = values

    rows_per_level = np.split(rows, np.cumsum(anchor_counts)[:-1])
    return [
        level_rows.T.reshape(1, NUM_CHANNELS, *map_shape).copy()
        for level_rows, map_shape in zip(rows_per_level, map_shapes, strict=True)
    ]


def to_heads_layout(maps):
    """Return logit maps unchanged, because they are already in the ``heads`` layout."""
    return maps


def to_megvii_layout(maps):
    """Convert logit maps to a single ``[B, A, 5+C]`` output whose scores are probabilities."""
    batch_size, num_channels = maps[0].shape[:2]
    flattened_maps = [level_map.reshape(batch_size, num_channels, -1) for level_map in maps]
    rows = np.concatenate(flattened_maps, axis=2).swapaxes(1, 2).copy()
    rows[..., SCORES] = sigmoid(rows[..., SCORES])
    return [rows]


# This decorator runs a test once for each layout. The test gets the conversion as `to_layout`.
in_both_layouts = pytest.mark.parametrize("to_layout", [to_heads_layout, to_megvii_layout])
