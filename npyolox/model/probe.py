"""Show a model made-up pictures, and learn from its answers. docs/models.md has the figures."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox.conventions.class_names import COCO_NAMES
from npyolox.conventions.layouts import Layout
from npyolox.conventions.recipes import RECIPES, Normalization, Recipe
from npyolox.errors import ModelError
from npyolox.model.session import Model
from npyolox.ops.activation import sigmoid
from npyolox.stages.heads import Heads, arrange_heads, box_offsets
from npyolox.stages.preprocess import preprocess

# Two signals of the input's scale. Each says "0..255" below its first bound, "normalised" above
# its second, and nothing in between.
_FAINT_RESPONSE = (0.12, 0.24)
_RESPONSE_RATIO = (1.5, 3.0)
_FINE_SHARE = 0.4  # of the response to faint blocks: beyond it, the input is plain 0..1

_SIGNS = [COCO_NAMES.index(name) for name in ("stop sign", "clock")]
_SIGN_SEEN = 0.3


class Probe:
    """A model and its input size. No picture is run twice."""

    def __init__(self, model: Model, shape: Shape, blank: list[Array] | None = None) -> None:
        self.model, self.shape = model, shape
        self._answers: dict[object, list[Array]] = {(0, 0): blank} if blank else {}

    def blocks(self, grey: float = 0, contrast: float = 0) -> list[Array]:
        """Return the outputs for random 16 px blocks of that contrast on that grey."""
        if (grey, contrast) not in self._answers:
            tensor = np.full((1, 3, *self.shape), grey, np.float32)
            if contrast:
                rows, columns = (np.arange(side) // 16 for side in self.shape)
                count = (3, rows[-1] + 1, columns[-1] + 1)
                blocks = np.random.default_rng(0).uniform(-contrast, contrast, count)
                tensor += blocks.astype(np.float32).take(columns, 2).take(rows, 1)
            self._answers[grey, contrast] = self.model.run(tensor)
        return self._answers[grey, contrast]

    def street_signs(self, layout: Layout, recipe: Recipe) -> tuple[Array, Array]:
        """Return ``[A]`` objectness and ``[A, C]`` classes for a drawn stop sign and clock."""
        from npyolox.scenes import make_street_signs

        if recipe not in self._answers:
            tensor, _ = preprocess(make_street_signs(min(self.shape)), self.shape, recipe)
            self._answers[recipe] = self.model.run(tensor)
        return probabilities(arrange_heads(self._answers[recipe], self.shape, layout))


class Scale(NamedTuple):
    """The scale of input that a model wants, and the measurements that say so."""

    normalization: Normalization
    measured: str


def probabilities(heads: Heads) -> tuple[Array, Array]:
    """Return the first image's ``[A]`` objectness and ``[A, C]`` class probabilities."""
    objectness = np.concatenate([view.objectness[0] for view in heads.views], dtype=np.float32)
    classes = np.concatenate([view.classes[0] for view in heads.views], dtype=np.float32)
    return (
        (objectness, classes) if heads.layout.activated else (sigmoid(objectness), sigmoid(classes))
    )


def measure_scale(probe: Probe, layout: Layout) -> Scale:
    """Tell from the box outputs which scale of input the model wants.

    Blocks of contrast 0.25 are a picture to a normalised model and nothing to a 0..255 one. A
    0..255 model is as alert around 128 as around 0, where a normalised one is blinded. And 0.008
    is two grey levels of 0..1 input, but half of one under ImageNet's deviation.
    """

    def response(grey: float, contrast: float) -> float:
        plain, blocks = (
            box_offsets(arrange_heads(probe.blocks(grey, own), probe.shape, layout))
            for own in (0, contrast)
        )
        with np.errstate(invalid="ignore"):  # far outside its range a model may overflow
            change = float(np.abs(blocks - plain).mean())
        return change if np.isfinite(change) else 0.0

    faint, at_zero, at_grey = response(0, 0.25), response(0, 2), response(128, 2)
    ratio = at_zero / max(at_grey, at_zero / 1000, 1e-9)
    signals = (faint, _FAINT_RESPONSE), (ratio, _RESPONSE_RATIO)
    votes = {value > high for value, (low, high) in signals if not low <= value <= high}
    measured = (
        f"faint blocks move its boxes by {faint:.3f}, and it is {ratio:.1f} times as sensitive "
        "around 0 as around 128"
    )
    if len(votes) != 1 or not at_zero:
        raise unsettled(measured)
    if not votes.pop():
        return Scale("none", f"{measured}, so it wants 0..255 input")
    measured += ", so it wants normalised input"
    if b"QuantizeLinear" in probe.model.file.data:  # its rounding answers to any change at all
        return Scale("imagenet", measured)
    share = response(0, 0.008) / max(faint, 1e-9)
    measured += f"; far fainter blocks do {share:.2f} as much"
    if share > _FINE_SHARE:
        return Scale("unit", f"{measured}, which points to plain 0..1")
    return Scale("imagenet", measured)


def sees_street_signs(probe: Probe, layout: Layout, recipe: Recipe) -> tuple[bool, str]:
    """Return whether an 80-class model has COCO's classes, and the evidence."""
    objectness, classes = probe.street_signs(layout, recipe)
    sign, clock = np.nan_to_num(objectness[:, None] * classes[:, _SIGNS]).max(0)
    return max(sign, clock) >= _SIGN_SEEN, (
        f"it gives a drawn stop sign {sign:.2f} and a drawn clock {clock:.2f} in COCO's places"
    )


def unsettled(measured: str) -> ModelError:
    """Return the error for a model whose scale of input cannot be told."""
    return ModelError(
        f"cannot tell whether it wants 0..255 or normalised input ({measured}); choose one of "
        f"{', '.join(RECIPES)} with recipe= (--recipe)"
    )
