"""Where a photo lies in a model's input, and the way back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from npyolox._base.arrays import Array, Shape, as_boxes, as_choice, as_shape
from npyolox.errors import InputError


@dataclass(frozen=True)
class Letterbox:
    """The map ``input = photo * scale + offset``.

    Attributes:
        image_shape: The photo's (height, width).
        input_shape: The model input's (height, width).
        resized_shape: The (height, width) of the photo within the input.
        scale: Input pixels per photo pixel, as (x, y).
        offset: The padding left of and above the photo, as (x, y) in input pixels.
    """

    image_shape: Shape
    input_shape: Shape
    resized_shape: Shape
    scale: tuple[float, float]
    offset: tuple[int, int]

    @classmethod
    def fit(
        cls,
        image_shape: Shape,
        input_shape: Shape,
        placement: str = "top-left",
        pad_to: Shape | None = None,
        rounding: str = "down",
    ) -> Letterbox:
        """Fit a photo into an input, at the ``top-left``, in the ``center`` or by ``stretch``.

        With ``pad_to``, the scale is that for ``input_shape`` but the input has this shape.
        """
        as_choice("placement", placement, ("top-left", "center", "stretch"))
        as_choice("rounding", rounding, ("down", "nearest"))
        image_shape = as_shape("image_shape", image_shape)
        input_shape = as_shape("input_shape", input_shape)
        (height, width), padded = image_shape, pad_to or input_shape
        if placement == "stretch":
            return cls(image_shape, padded, padded, (padded[1] / width, padded[0] / height), (0, 0))
        scale = min(input_shape[1] / width, input_shape[0] / height)
        # The original rounds down, so a long side can come out one pixel short.
        whole = math.floor if rounding == "down" else round
        resized = max(whole(height * scale), 1), max(whole(width * scale), 1)
        spare = padded[1] - resized[1], padded[0] - resized[0]
        if min(spare) < 0:
            raise InputError(f"pad_to={pad_to} cannot hold the resized photo, {resized}")
        offset = (spare[0] // 2, spare[1] // 2) if placement == "center" else (0, 0)
        return cls(image_shape, padded, resized, (scale, scale), offset)

    def to_image(self, boxes: ArrayLike) -> Array:
        """Map ``[N, 4]`` corners from input pixels to photo pixels."""
        corners = as_boxes("boxes", boxes)
        return _unletterbox(corners, *self._per_corner(corners))

    def to_input(self, boxes: ArrayLike) -> Array:
        """Map ``[N, 4]`` corners from photo pixels to input pixels."""
        corners = as_boxes("boxes", boxes)
        offset, scale = self._per_corner(corners)
        mapped: Array = corners * scale + offset
        return mapped

    def _per_corner(self, like: Array) -> tuple[Array, Array]:
        return np.array(self.offset * 2, like.dtype), np.array(self.scale * 2, like.dtype)


def unletterbox_batch(boxes: Array, items: Array, letterboxes: Sequence[Letterbox]) -> Array:
    """Map ``[N, 4]`` corners to the photos of a batch, each by its item's letterbox."""
    if len(letterboxes) == 1:
        return letterboxes[0].to_image(boxes)
    maps = np.array([(own.offset * 2, own.scale * 2) for own in letterboxes], boxes.dtype)
    return _unletterbox(boxes, *maps.take(items, 0).swapaxes(0, 1))


def _unletterbox(corners: Array, offset: Array, scale: Array) -> Array:
    mapped: Array = (corners - offset) / scale
    return mapped
