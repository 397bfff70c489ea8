"""Plot how YOLOX decodes its outputs: from a cell's grid point, to a box centre, to a box.

A YOLOX model has several levels. Each level is a grid of cells, and its stride is the size of a
cell in input pixels. Every cell, also called an anchor, predicts one box, whose centre is an offset
from the cell's grid point (its top-left corner).

`plot_grid` is public, and also serves the ``npyolox grid`` command. Its input is either a photo,
which the `photo` module plots, or the undecoded output of one level, which the `raw_head` module
plots. The `cells` module has the drawing code that those two modules share.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from npyolox._base.arrays import as_floats
from npyolox.photos.images import ImageLike
from npyolox.validate.grid.cells import Cells
from npyolox.validate.grid.photo import plot_photo
from npyolox.validate.grid.raw_head import plot_raw_head

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from npyolox.deploy.detector import Detector


def plot_grid(
    source: ImageLike,
    detector: Detector | None = None,
    *,
    level: int | None = None,
    cells: Cells | None = None,
    item: int = 0,
    channels_last: bool | None = None,
) -> Figure:
    """Plot a model's grid points, and the centres and boxes that selected cells predict.

    A model has one grid of cells, called a level, for each stride. A cell's grid point is its
    top-left corner, and the y axis points down, as it does in an image. For a photo, the model runs
    once on the whole photo, even if the detector normally cuts photos into tiles (``tile=True``).

    Args:
        source: If ``detector`` is given, a photo, which is plotted in the pixels of the model's
            input. Otherwise a raw head, which is the undecoded output of one level, shaped
            ``[B, h, w, 5+C]`` or ``[B, 5+C, h, w]``. A raw head is plotted in units of one cell.
        detector: The detector to run on the photo.
        level: The level to plot for a photo, where 0 is the level with the smallest stride. By
            default there is a panel for each level that has a selected cell.
        cells: The cells to select, as (column, row) pairs. With a photo, also give ``level``.
            The default for a photo is every cell whose box became a detection, or was suppressed by
            NMS in favour of a detection. The default for a raw head is the three cells with the
            highest objectness.
        item: Which image of a raw head's batch to plot, as an index along the ``B`` axis.
        channels_last: Whether a raw head is shaped ``[B, h, w, 5+C]``. It is needed only if the
            channel axis cannot be inferred from the head's shape and values.
    """
    if detector is not None:
        return plot_photo(source, detector.pipeline, level, cells)
    head = as_floats("the head", source)  # type: ignore[arg-type]
    return plot_raw_head(head, cells, item, channels_last)
