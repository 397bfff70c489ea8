"""Recipes: how a photo becomes a tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from npyolox.conventions.named import NamedConventions, check_choices
from npyolox.errors import InputError

Normalization = Literal["none", "unit", "imagenet"]
Resize = Literal[
    "opencv-linear",
    "opencv-nearest",
    "opencv-cubic",
    "opencv-area",
    "pillow-nearest",
    "pillow-box",
    "pillow-bilinear",
    "pillow-bicubic",
    "pillow-lanczos",
]

# (mean, standard deviation) of red, green and blue, on the scale 0..255.
NORMALIZATIONS: dict[Normalization, tuple[tuple[float, ...], tuple[float, ...]]] = {
    "none": ((0, 0, 0), (1, 1, 1)),
    "unit": ((0, 0, 0), (255, 255, 255)),
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
}


@dataclass(frozen=True)
class Recipe:
    """One way to turn a photo into a model's input.

    Attributes:
        channels: The order of the tensor's channels.
        normalization: ``none`` keeps 0..255, ``unit`` divides by 255, and ``imagenet`` then
            applies ImageNet's mean and standard deviation.
        placement: Where the photo lies in the input. ``stretch`` fills it, with no padding.
        pad_value: The grey of the padding, 0..255. It is normalised like the photo.
        resize: The resampling filter.
        rounding: How the resized photo's sides become whole pixels.
        decode: ``reduced`` lets a large JPEG be decoded at a half, a quarter or an eighth of its
            size, if that is still no smaller than the input. It is faster, and changes pixels.
    """

    channels: Literal["rgb", "bgr"] = "bgr"
    normalization: Normalization = "none"
    placement: Literal["top-left", "center", "stretch"] = "top-left"
    pad_value: int = 114
    resize: Resize = "opencv-linear"
    rounding: Literal["down", "nearest"] = "down"
    decode: Literal["full", "reduced"] = "full"

    def __post_init__(self) -> None:
        check_choices(self)
        if not 0 <= self.pad_value <= 255:
            raise InputError(f"pad_value must be from 0 to 255, got {self.pad_value}")


RECIPES = NamedConventions(
    "recipe",
    {
        "megvii": Recipe(),
        "legacy": Recipe("rgb", "imagenet"),
        "centered": Recipe("rgb", "imagenet", "center", 128, "pillow-bicubic"),
    },
)
