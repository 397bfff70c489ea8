"""Matplotlib figures, made without pyplot so that no screen or global state is needed."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from npyolox._base.extras import import_optional
from npyolox._base.outputs import OutputFile
from npyolox.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(columns: int, size: tuple[float, float]) -> tuple[Figure, list[Any]]:
    """Return a figure of that many inches, and its row of axes."""
    figure: Figure = import_optional("matplotlib.figure", "plot").Figure(size, layout="constrained")
    return figure, list(figure.subplots(1, columns, squeeze=False)[0])


def save_figure(figure: Figure, output: OutputFile) -> None:
    """Write a figure whole or not at all, in the format that its name asks for."""
    kind = os.path.splitext(output.name)[1][1:].lower()
    if kind not in ("png", "jpg", "jpeg", "webp", "svg", "pdf"):
        raise InputError(
            f"{output.name}: a plot's name must end in .png, .jpg, .webp, .svg or .pdf"
        )
    with output.temporary_file() as draft:
        figure.savefig(draft, format=kind, dpi=100)
