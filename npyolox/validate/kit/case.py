"""Define a test case of the conformance kit, and the helpers that the case builders share.

The kit is a folder of test cases for a port, which is another implementation of the YOLOX pipeline.
A case tests one stage, such as preprocessing or NMS. The expected results normally come from
`npyolox.reference`, the plain implementation that serves as the specification.
"""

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

NamedArrays = dict[str, Array]

# A layout describes how a model's outputs are arranged. A case lists these layout fields only if
# they are set, because few models need them. "root" means that a score is the square root of
# objectness * class probability. "columns" describes the outputs of a model with built-in NMS.
_OPTIONAL_LAYOUT_FIELDS = ("root", "columns")


@dataclass
class Case:
    """The inputs of one stage, and the results that a port must compute from them.

    Attributes:
        name: The case's unique name, which is also the name of its folder in the kit.
        stage: The stage that the case tests, one of `npyolox.validate.kit.selection.STAGES`.
        rule: What the case tests, in words. This text is shown when a port fails the case.
        inputs: The input arrays by name.
        expected: The expected arrays by name, or ``None`` if a port must refuse the inputs.
        settings: The stage's parameters, such as its thresholds, as JSON data.
        files: The contents of any input files, such as an image file, by file name.
    """

    name: str
    stage: str
    rule: str
    inputs: NamedArrays
    expected: NamedArrays | None
    settings: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)


def make_case(
    stage: str,
    name: str,
    rule: str,
    inputs: dict[str, Any],
    compute_expected: Callable[[], NamedArrays],
    settings: dict[str, Any] | None = None,
) -> Case:
    """Return a case named ``<stage>-<name>``. ``compute_expected`` supplies its expected arrays.

    If ``compute_expected`` raises `ValueError`, the case expects a port to refuse the inputs. An
    input that is a number or a tuple is converted to a one-dimensional array.
    """
    try:
        expected = compute_expected()
    except ValueError:
        expected = None
    input_arrays = {input_name: np.atleast_1d(value) for input_name, value in inputs.items()}
    return Case(f"{stage}-{name}", stage, rule, input_arrays, expected, settings or {})


def name_outputs(outputs: list[Array]) -> NamedArrays:
    """Give a model's outputs the names that the kit uses: ``output0``, ``output1`` and so on."""
    return {f"output{index}": output for index, output in enumerate(outputs)}


def reference_preprocess(
    image: Array, input_shape: Shape, recipe: Recipe
) -> tuple[Array, reference.Letterbox]:
    """Return the ``[1, 3, H, W]`` input tensor for an RGB image, and the image's place in it.

    `npyolox.reference` implements only OpenCV's linear resize. If the recipe (the preprocessing
    settings) names another filter, the resizing is done by npyolox's regular preprocessing code,
    and the reference does the remaining steps.
    """
    if recipe.resize == "opencv-linear":
        return reference.preprocess(image, input_shape, recipe)

    def resize(pixels: Array, resized_shape: Shape) -> Array:
        channels_first = np.empty((3, *resized_shape), np.float32)
        resize_into(pixels, channels_first, recipe.resize)
        return channels_first.transpose(1, 2, 0)

    return reference.preprocess(image, input_shape, recipe, resize)


def layout_settings(layout: Layout) -> dict[str, Any]:
    """Return the fields of a layout as a dict, for the settings of a case."""
    settings = asdict(layout)
    for field_name in _OPTIONAL_LAYOUT_FIELDS:
        if not settings[field_name]:
            del settings[field_name]
    return settings
