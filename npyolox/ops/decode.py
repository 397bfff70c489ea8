"""The YOLOX formula that turns the raw box outputs of an anchor into a box in input pixels.

An anchor is one cell of one of the network's output maps. `npyolox.ops.grid` lists the position
and stride of every anchor.
"""

from __future__ import annotations

import numpy as np

from npyolox._base.arrays import Array

# The predicted logarithms of a box's width and height are capped at this value. A side of exp(30)
# cells is far larger than any image, and the area of such a box still fits in float32.
_MAX_LOG_SIZE = 30


def decode_boxes(raw_boxes: Array, grid: Array) -> Array:
    """Decode the boxes of N anchors, which may be any subset of a model's anchors.

        centre = (tx + column, ty + row) * stride
        size   = (exp(tw), exp(th)) * stride

    Args:
        raw_boxes: ``[N, 4]`` raw outputs tx, ty, tw, th. The pair (tx, ty) is the offset from the
            cell's top-left corner to the box's centre, in cells. The values tw and th are the
            logarithms of the box's width and height in cells.
        grid: ``[3, N]`` column, row and stride of the same anchors.

    Returns:
        ``[N, 4]`` centre x, centre y, width and height, in input pixels.
    """
    cell_positions = grid[:2]
    strides = grid[2]
    # The steps run in place on a [4, N] copy, because NumPy is fastest on long contiguous rows.
    # `centres` and `sizes` are views of that copy.
    boxes = raw_boxes.T.copy()
    centres = boxes[:2]
    sizes = boxes[2:]
    centres += cell_positions
    np.exp(np.minimum(sizes, _MAX_LOG_SIZE), out=sizes)
    boxes *= strides
    return boxes.T
