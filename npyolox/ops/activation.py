"""The sigmoid function, and the conversion of a probability threshold to a logit threshold.

Post-processing first converts its confidence threshold to a logit with `logit_floor`, and discards
the anchors below that logit. It then has to apply `sigmoid` only to the few anchors that remain.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from npyolox._base.arrays import Array, as_floats

# `logit_floor` lowers the given probability by this fraction. The fraction is chosen, not measured:
# it is far above the relative rounding error of float32, which is about 1e-7.
_ROUNDING_MARGIN = 1e-4
# A probability threshold up to this value is treated as 0, so that every logit passes. The value is
# chosen to stay far above the smallest normal float32 (about 1e-38), below which the sigmoid loses
# precision.
_NEGLIGIBLE_PROBABILITY = 1e-30


def sigmoid(x: ArrayLike, *, out: Array | None = None) -> Array:
    """Return ``1 / (1 + exp(-x))`` for each element of ``x``, without overflow warnings.

    The result is float32 for float16 or float32 input, and float64 for any other input. If
    ``out`` is given, the result is written into that array.
    """
    logits = as_floats("x", x)
    if out is None:
        out = np.empty_like(logits)
    np.negative(logits, out=out)
    # For a very negative logit, exp overflows to infinity, and 1 / infinity is the correct 0.
    with np.errstate(over="ignore", under="ignore"):
        np.exp(out, out=out)
        out += 1
        np.divide(1, out, out=out)
    return out[()]  # Indexing with () turns a 0-dimensional array into a scalar.


def logit_floor(probability: float) -> float:
    """Return a logit such that the sigmoid of any lower logit is below ``probability``.

    The result is slightly lower than the exact inverse of the sigmoid, so that a rounding error
    never discards an anchor that reaches ``probability``. The caller must therefore still compare
    the sigmoid of each remaining anchor with ``probability``.
    """
    lowered_probability = probability * (1 - _ROUNDING_MARGIN)
    if lowered_probability > _NEGLIGIBLE_PROBABILITY:
        return math.log(lowered_probability / (1 - lowered_probability))
    return -math.inf
