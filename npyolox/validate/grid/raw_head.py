"""Plot the decoding of a raw head, for `plot_grid` when it is given no detector.

A model has one grid of cells, called a level, for each stride. A raw head is the output tensor of
one level, before any sigmoid or decoding. The tensor does not reveal its stride, so the plot is in
units of one cell. In shapes, B is the batch size, C the number of classes, and h and w are the
numbers of rows and columns of cells.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from npyolox._base.arrays import Array
from npyolox.errors import InputError
from npyolox.ops.boxes import cxcywh_to_xyxy
from npyolox.ops.decode import decode_boxes
from npyolox.ops.grid import make_grid
from npyolox.render.figures import new_figure
from npyolox.validate.grid.cells import (
    Cells,
    HighlightedCell,
    draw_level,
    to_flat_indices,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure


# The channels of a head are four box values, the objectness, and at least one class score.
_BOX_CHANNELS = slice(0, 4)
_OBJECTNESS_CHANNEL = 4
_MIN_CHANNEL_COUNT = 6

# If a head's shape does not show whether the channels are the first or the last axis, the axis with
# the larger `_objectness_gap` is taken, provided that the gaps differ by at least this much. The
# value is chosen, not measured.
_MIN_GAP_DIFFERENCE = 2

_DEFAULT_CELL_COUNT = 3  # how many cells are highlighted if the user names none
_FIGURE_INCHES = (6.5, 6.5)


def plot_raw_head(
    head: Array, cells: Cells | None, item: int, channels_last: bool | None
) -> Figure:
    """Plot the image with index ``item`` in a raw head's batch, and highlight the given cells."""
    cell_values = _as_channels_last(head, item, channels_last)
    row_count, column_count, channel_count = cell_values.shape
    level_shape = (row_count, column_count)
    predictions = cell_values.reshape(-1, channel_count)
    if cells is None:
        highest_first = np.argsort(-predictions[:, _OBJECTNESS_CHANNEL], kind="stable")
        cell_indices = highest_first[:_DEFAULT_CELL_COUNT]
    else:
        cell_indices = to_flat_indices(cells, level_shape)

    # `grid` holds each cell's column, row and stride. A stride of 1 gives boxes in units of a cell.
    grid = make_grid(level_shape, strides=(1,))[:, cell_indices]
    boxes = cxcywh_to_xyxy(decode_boxes(predictions[cell_indices, _BOX_CHANNELS], grid))
    columns, rows, _ = grid
    highlighted_cells = [
        HighlightedCell(np.array([column, row]), box, label=f"({column:.0f}, {row:.0f})")
        for column, row, box in zip(columns, rows, boxes, strict=True)
    ]
    figure, (axes,) = new_figure(1, _FIGURE_INCHES)
    draw_level(axes, level_shape, stride=1, highlighted_cells=highlighted_cells)
    axes.set(title=f"{column_count} x {row_count} cells", xlabel="column", ylabel="row")
    return figure


def _as_channels_last(head: Array, item: int, channels_last: bool | None) -> Array:
    """Check the shape of a raw head, and return one batch item of it as ``[h, w, 5+C]``."""
    if head.ndim != 4 or max(head.shape[1], head.shape[3]) < _MIN_CHANNEL_COUNT:
        raise InputError(
            f"a head must have the shape [B, h, w, 5+C] or [B, 5+C, h, w], got {list(head.shape)}"
        )
    if not 0 <= item < len(head):
        raise InputError(f"a head of shape {list(head.shape)} has no batch item {item}")
    item_values: Array = head[item]
    if channels_last is None:
        channels_last = _is_channels_last(item_values)
    if not channels_last:
        item_values = item_values.transpose(1, 2, 0)
    if item_values.shape[2] < _MIN_CHANNEL_COUNT:
        raise InputError(
            f"with channels_last={channels_last}, a head of shape {list(head.shape)} has only "
            f"{item_values.shape[2]} channels"
        )
    return item_values


def _is_channels_last(item_values: Array) -> bool:
    """Return whether one batch item of a head is ``[h, w, 5+C]`` rather than ``[5+C, h, w]``."""
    first_length, middle_length, last_length = item_values.shape
    # An axis that is too short cannot hold the channels.
    if last_length < _MIN_CHANNEL_COUNT:
        return False
    if first_length < _MIN_CHANNEL_COUNT:
        return True

    # If exactly two adjacent axes have the same length, they are the sides of a square grid.
    first_two_are_equal = first_length == middle_length
    last_two_are_equal = middle_length == last_length
    if first_two_are_equal != last_two_are_equal:
        return bool(first_two_are_equal)

    # The shape is ambiguous, so the values have to decide.
    gap_if_channels_first = _objectness_gap(item_values)
    gap_if_channels_last = _objectness_gap(item_values.T)
    if abs(gap_if_channels_first - gap_if_channels_last) < _MIN_GAP_DIFFERENCE:
        raise InputError(
            f"cannot tell which axis of a head of shape {list(item_values.shape)} holds the "
            "channels; pass channels_last=True or channels_last=False"
        )
    return gap_if_channels_last > gap_if_channels_first


def _objectness_gap(values: Array) -> float:
    """Return the mean box value minus the mean objectness, taking axis 0 as the channel axis.

    Most cells of a real head hold no object, so their objectness logits are strongly negative,
    while the box values stay near 0. The gap is therefore large only along the true channel axis.
    """
    return float(values[_BOX_CHANNELS].mean() - values[_OBJECTNESS_CHANNEL].mean())
