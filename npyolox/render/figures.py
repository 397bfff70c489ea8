"""Create and save Matplotlib figures.

The commands `npyolox grid`, `npyolox eval` and `npyolox profile` draw their plots on these figures.
The figures are made without pyplot, so they need no display and change no global state. Matplotlib
is an optional dependency, and is imported only when a figure is created.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from npyolox._base.extras import import_optional
from npyolox._base.outputs import OutputFile
from npyolox.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FILE_FORMATS = ("png", "jpg", "jpeg", "webp", "svg", "pdf")


def new_figure(columns: int, size: tuple[float, float]) -> tuple[Figure, list[Any]]:
    """Return a new figure and its one row of axes.

    ``columns`` is the number of axes, and ``size`` is the figure's (width, height) in inches.
    """
    figure_module = import_optional("matplotlib.figure", extra="plot")
    figure: Figure = figure_module.Figure(figsize=size, layout="constrained")
    (axes_row,) = figure.subplots(nrows=1, ncols=columns, squeeze=False)
    return figure, list(axes_row)


def save_figure(figure: Figure, output: OutputFile) -> None:
    """Write a figure in the format that the suffix of the output's name selects.

    A failed write leaves no partial file behind.
    """
    suffix = os.path.splitext(output.name)[1]
    file_format = suffix.removeprefix(".").lower()
    if file_format not in _FILE_FORMATS:
        raise InputError(
            f"{output.name}: a plot's name must end in .png, .jpg, .webp, .svg or .pdf"
        )
    # The temporary file becomes the output file when the `with` block ends without an error.
    with output.temporary_file() as temporary_file:
        figure.savefig(temporary_file, format=file_format, dpi=100)
