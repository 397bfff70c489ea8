"""Probe a model: run it on synthetic images, to learn about it without any photos.

There are two kinds of image. Random blocks on a grey background show which range of input values
the model responds to. A drawn stop sign and clock show whether it has COCO's classes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox.conventions.layouts import Layout
from npyolox.conventions.recipes import Recipe
from npyolox.model.session import Model
from npyolox.ops.activation import sigmoid
from npyolox.stages.heads import Heads, arrange_heads
from npyolox.stages.preprocess import preprocess

_BLOCK_SIZE_PIXELS = 16


class Probe:
    """Runs synthetic images through a model. It caches the outputs, so no image is run twice.

    Args:
        outputs_for_zero_input: The outputs for an input of zeros, if the caller has them already.
    """

    def __init__(
        self, model: Model, input_shape: Shape, outputs_for_zero_input: list[Array] | None = None
    ) -> None:
        self.model = model
        self.input_shape = input_shape
        # The keys are (grey, contrast), so the key of the input of zeros is (0, 0).
        self._block_outputs: dict[tuple[float, float], list[Array]] = {}
        self._street_sign_outputs: dict[Recipe, list[Array]] = {}
        if outputs_for_zero_input:
            self._block_outputs[0, 0] = outputs_for_zero_input

    def run_zero_input(self) -> list[Array]:
        """Return the outputs for an input of zeros."""
        return self.run_blocks(grey=0, contrast=0)

    def run_blocks(self, grey: float, contrast: float) -> list[Array]:
        """Return the outputs for square blocks with random values within ``grey ± contrast``.

        The values go into the tensor as they are, without any normalisation.
        """
        if (grey, contrast) not in self._block_outputs:
            tensor = np.full((1, 3, *self.input_shape), grey, np.float32)
            if contrast:
                tensor += _random_blocks(self.input_shape, contrast)
            self._block_outputs[grey, contrast] = self.model.run(tensor)
        return self._block_outputs[grey, contrast]

    def run_street_signs(self, recipe: Recipe) -> list[Array]:
        """Return the outputs for a drawing of two "street signs": a stop sign and a clock.

        ``recipe`` says how the drawing is resized, padded and normalised.
        """
        from npyolox.scenes import make_street_signs

        if recipe not in self._street_sign_outputs:
            drawing = make_street_signs(min(self.input_shape))
            tensor, _ = preprocess(drawing, self.input_shape, recipe)
            self._street_sign_outputs[recipe] = self.model.run(tensor)
        return self._street_sign_outputs[recipe]


class AnchorProbe(NamedTuple):
    """A probe whose model outputs the predictions of every anchor, before any NMS.

    ``layout`` says how those predictions are arranged in the output tensors.
    """

    probe: Probe
    layout: Layout

    def as_heads(self, outputs: list[Array]) -> Heads:
        """View the model's outputs as `Heads`, which give each anchor's box and scores."""
        return arrange_heads(outputs, self.probe.input_shape, self.layout)


def anchor_probabilities(heads: Heads) -> tuple[Array, Array]:
    """Return the first image's objectness and class scores as probabilities.

    Their shapes are ``[anchors]`` and ``[anchors, classes]``.
    """
    # Each view holds a range of consecutive anchors, such as those of one stride.
    objectness = np.concatenate([view.objectness[0] for view in heads.views], dtype=np.float32)
    class_scores = np.concatenate([view.classes[0] for view in heads.views], dtype=np.float32)
    if heads.layout.activated:  # The model has already applied the sigmoid.
        return objectness, class_scores
    return sigmoid(objectness), sigmoid(class_scores)


def _random_blocks(shape: Shape, contrast: float) -> Array:
    """Return ``[3, height, width]`` blocks within ``±contrast``, always in the same pattern."""
    height, width = shape
    block_of_row = np.arange(height) // _BLOCK_SIZE_PIXELS
    block_of_column = np.arange(width) // _BLOCK_SIZE_PIXELS
    blocks_shape = (3, block_of_row[-1] + 1, block_of_column[-1] + 1)
    values = np.random.default_rng(0).uniform(-contrast, contrast, blocks_shape)
    return values.astype(np.float32).take(block_of_column, axis=2).take(block_of_row, axis=1)
