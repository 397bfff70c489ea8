"""Draw one level's grid of cells, and the boxes that some of the cells predict.

A YOLOX model has one grid of cells, called a level, for each stride. A cell's grid point is its
top-left corner. `plot_grid` draws each panel of its figure with these functions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox.errors import InputError
from npyolox.ops.grid import make_grid
from npyolox.render.style import class_colour

Cells = Sequence[tuple[int, int]]  # (column, row) pairs

# Matplotlib takes colours from 0 to 1. Dividing 8-bit colours by this value instead of by 255 also
# darkens them slightly, so that thin lines show on a pale background. The value is a visual choice.
_COLOUR_DIVISOR = 290


class HighlightedCell(NamedTuple):
    """A cell whose prediction is drawn. Its coordinates are in the unit of the plot's axes."""

    grid_point: Array  # x, y
    box: Array  # x1, y1, x2, y2
    label: str = ""


def to_flat_indices(cells: Cells, level_shape: Shape) -> Array:
    """Return the row-major index of each (column, row) cell. ``level_shape`` is (rows, columns)."""
    row_count, column_count = level_shape
    for column, row in cells:
        if not (0 <= column < column_count and 0 <= row < row_count):
            raise InputError(
                f"cell ({column}, {row}) is outside a grid of {column_count} columns and "
                f"{row_count} rows"
            )
    return np.array([row * column_count + column for column, row in cells], np.intp)


def draw_level(
    axes: Any, level_shape: Shape, stride: int, highlighted_cells: list[HighlightedCell]
) -> None:
    """Draw every grid point of a level as a grey dot, and the highlighted cells over them."""
    # With a stride of 1, `make_grid` treats each cell as a pixel, and gives its column and row.
    columns, rows, _ = make_grid(level_shape, strides=(1,))
    dot_area = min(120 / max(level_shape), 8)  # in points squared; a finer grid gets smaller dots
    axes.scatter(columns * stride, rows * stride, s=dot_area, color="0.3", linewidths=0)
    if highlighted_cells:
        _draw_highlighted_cells(axes, highlighted_cells)
    axes.set_aspect("equal")
    axes.yaxis.set_inverted(True)


def _draw_highlighted_cells(axes: Any, cells: list[HighlightedCell]) -> None:
    """Draw each cell's box, and a line from its grid point (a square) to the box centre (a dot)."""
    # The colours do not stand for classes here. They only tell the cells apart.
    colours = [np.divide(class_colour(index), _COLOUR_DIVISOR) for index in range(len(cells))]
    boxes = np.array([cell.box for cell in cells])
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    grid_x, grid_y = np.array([cell.grid_point for cell in cells]).T
    centre_x, centre_y = centres.T
    axes.scatter(grid_x, grid_y, s=22, marker="s", facecolors="none", edgecolors=colours)
    axes.scatter(centre_x, centre_y, s=10, color=colours, zorder=3)
    for cell, centre, colour in zip(cells, centres, colours, strict=True):
        line_x, line_y = np.transpose([cell.grid_point, centre])
        axes.plot(line_x, line_y, color=colour, linewidth=0.8)
        draw_box_outline(axes, cell.box, color=colour, linewidth=0.9)
        if cell.label:
            axes.annotate(
                cell.label, cell.grid_point, xytext=(4, 4), textcoords="offset points", color=colour
            )


def draw_box_outline(axes: Any, box: Array, **line_style: Any) -> None:
    x1, y1, x2, y2 = box
    axes.plot([x1, x2, x2, x1, x1], [y1, y1, y2, y2, y1], **line_style)
