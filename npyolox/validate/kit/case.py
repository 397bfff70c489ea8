"""What a case of the kit is, and how its expected values come from `npyolox.reference`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from npyolox import reference
from npyolox._base.arrays import Array, Shape
from npyolox.conventions.layouts import Layout
from npyolox.conventions.recipes import Recipe
from npyolox.stages.preprocess import resize_into

Arrays = dict[str, Array]


@dataclass
class Case:
    """One stage's inputs and what must come of them. ``expected`` is ``None`` for an error."""

    name: str
    stage: str
    rule: str
    inputs: Arrays
    expected: Arrays | None
    settings: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)


def make_case(
    stage: str,
    name: str,
    rule: str,
    inputs: dict[str, Any],
    compute: Callable[[], Arrays],
    **settings: Any,
) -> Case:
    """Return a case that expects what ``compute`` returns, or an error if that refuses."""
    try:
        expected = compute()
    except ValueError:
        expected = None
    arrays = {key: np.atleast_1d(value) for key, value in inputs.items()}
    return Case(f"{stage}-{name}", stage, rule, arrays, expected, settings)


def numbered(outputs: list[Array]) -> Arrays:
    """Name a model's outputs as the kit does."""
    return {f"output{index}": output for index, output in enumerate(outputs)}


def reference_input(
    image: Array, shape: Shape, recipe: Recipe
) -> tuple[Array, reference.Letterbox]:
    """Run the reference's preprocess, lending it any filter that it does not hold."""

    def resize(pixels: Array, size: Shape) -> Array:
        planes = np.empty((3, *size), np.float32)
        resize_into(pixels, planes, recipe.resize)
        return planes.transpose(1, 2, 0)

    if recipe.resize == "opencv-linear":
        return reference.preprocess(image, shape, recipe)
    return reference.preprocess(image, shape, recipe, resize)


def layout_settings(layout: Layout) -> dict[str, Any]:
    """Return a layout's fields, without those that few exports need unless this one does."""
    settings = asdict(layout)
    return {name: own for name, own in settings.items() if own or name not in ("root", "columns")}
