"""The geometry of letterboxing: how a photo is scaled and padded to fit a model's input.

Pre-processing creates a `Letterbox` for each photo. Post-processing uses the letterbox to map boxes
from input pixels back to photo pixels. The pixels themselves are resized in `npyolox.ops.resize`.
"""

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
    """The position and scale of a photo within a model's input.

    A point of the photo lies at ``point * scale + offset`` in the input.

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
        """Return the letterbox that makes a photo as large as possible within a model's input.

        Args:
            image_shape: The photo's (height, width).
            input_shape: The model input's (height, width).
            placement: ``top-left`` and ``center`` keep the photo's aspect ratio and pad the rest
                of the input. ``stretch`` fills the input, with a separate scale for each axis.
            pad_to: The (height, width) of the padded result, if it should differ from
                ``input_shape``. The photo is still scaled to fit ``input_shape``, except that
                ``stretch`` fills ``pad_to``. The letterbox gets ``pad_to`` as its ``input_shape``.
            rounding: Whether the resized height and width are rounded ``down`` or to the
                ``nearest`` pixel. Megvii's YOLOX rounds down, so its resized photo can be one
                pixel short of filling the input.
        """
        as_choice("placement", placement, ("top-left", "center", "stretch"))
        as_choice("rounding", rounding, ("down", "nearest"))
        image_shape = as_shape("image_shape", image_shape)
        input_shape = as_shape("input_shape", input_shape)
        padded_shape = pad_to or input_shape
        image_height, image_width = image_shape
        input_height, input_width = input_shape
        padded_height, padded_width = padded_shape

        if placement == "stretch":
            scales = (padded_width / image_width, padded_height / image_height)
            return cls(image_shape, padded_shape, padded_shape, scales, offset=(0, 0))

        scale = min(input_width / image_width, input_height / image_height)
        round_to_pixel = math.floor if rounding == "down" else round
        resized_height = max(round_to_pixel(image_height * scale), 1)
        resized_width = max(round_to_pixel(image_width * scale), 1)
        resized_shape = (resized_height, resized_width)

        padding_x = padded_width - resized_width
        padding_y = padded_height - resized_height
        if padding_x < 0 or padding_y < 0:
            raise InputError(f"pad_to={pad_to} cannot hold the resized photo, {resized_shape}")
        offset = (padding_x // 2, padding_y // 2) if placement == "center" else (0, 0)
        return cls(image_shape, padded_shape, resized_shape, (scale, scale), offset)

    def to_image(self, boxes: ArrayLike) -> Array:
        """Map ``[N, 4]`` corners x1, y1, x2, y2 from input pixels to photo pixels."""
        corners = as_boxes("boxes", boxes)
        offsets = np.array(_repeat_for_corners(self.offset), corners.dtype)
        scales = np.array(_repeat_for_corners(self.scale), corners.dtype)
        return _unletterbox(corners, offsets, scales)

    def to_input(self, boxes: ArrayLike) -> Array:
        """Map ``[N, 4]`` corners x1, y1, x2, y2 from photo pixels to input pixels."""
        corners = as_boxes("boxes", boxes)
        offsets = np.array(_repeat_for_corners(self.offset), corners.dtype)
        scales = np.array(_repeat_for_corners(self.scale), corners.dtype)
        input_corners: Array = corners * scales + offsets
        return input_corners


def unletterbox_batch(
    boxes: Array, image_indices: Array, letterboxes: Sequence[Letterbox]
) -> Array:
    """Map the boxes of a batch from input pixels to the pixels of their photos.

    Args:
        boxes: ``[N, 4]`` corners in input pixels.
        image_indices: ``[N]`` index of the photo that each box belongs to.
        letterboxes: The letterbox of each photo in the batch.
    """
    if len(letterboxes) == 1:
        return letterboxes[0].to_image(boxes)
    # A transform has the shape [2, 4]: a row of offsets and a row of scales, for x1, y1, x2, y2.
    transform_per_photo = [
        (_repeat_for_corners(letterbox.offset), _repeat_for_corners(letterbox.scale))
        for letterbox in letterboxes
    ]
    transform_per_box = np.array(transform_per_photo, boxes.dtype).take(image_indices, axis=0)
    offsets, scales = transform_per_box.swapaxes(0, 1)  # Each is [N, 4].
    return _unletterbox(boxes, offsets, scales)


def _repeat_for_corners(xy: tuple[float, float]) -> tuple[float, float, float, float]:
    """Repeat an (x, y) pair so that it lines up with the x1, y1, x2, y2 of a box."""
    x, y = xy
    return x, y, x, y


def _unletterbox(corners: Array, offsets: Array, scales: Array) -> Array:
    """Map ``[N, 4]`` corners from input pixels to photo pixels."""
    photo_corners: Array = (corners - offsets) / scales
    return photo_corners
