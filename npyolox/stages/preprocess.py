"""From a photo to a model's input tensor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from npyolox._base.arrays import Array, Shape, ShapeLike, as_shape
from npyolox.conventions.recipes import NORMALIZATIONS, RECIPES, Recipe
from npyolox.ops.filters import area_taps, cubic_taps, resize_filtered
from npyolox.ops.letterbox import Letterbox
from npyolox.ops.pixels import as_rgb
from npyolox.ops.resize import resize_linear, resize_nearest

if TYPE_CHECKING:
    from npyolox.photos.images import ImageLike

_OPENCV: dict[str, Callable[[Array, Array], None]] = {
    "opencv-linear": resize_linear,
    "opencv-nearest": resize_nearest,
    "opencv-cubic": partial(resize_filtered, taps=cubic_taps),
    "opencv-area": partial(resize_filtered, taps=area_taps),
}


def preprocess(
    image: ImageLike,
    input_shape: ShapeLike,
    recipe: str | Recipe = "megvii",
    *,
    channels: str = "rgb",
    pad_to: Shape | None = None,
) -> tuple[Array, Letterbox]:
    """Letterbox and normalise a photo.

    Args:
        image: A uint8 ``[H, W, 3]`` array, or anything else that `load_image` takes.
        input_shape: The model input's (height, width).
        recipe: How the model was trained to see a photo.
        channels: The order of an array's channels: ``rgb``, or ``bgr`` if it came from OpenCV.
        pad_to: Scale the photo for ``input_shape``, but pad it only to this (height, width).

    Returns:
        A float32 ``[1, 3, H, W]`` tensor, and the letterbox that maps boxes back to the photo.
    """
    if isinstance(image, np.ndarray):
        pixels = as_rgb(image, channels)
    else:
        from npyolox.photos.images import load_image  # arrays need no Pillow

        pixels = load_image(image)
    recipe, shape = RECIPES.resolve(recipe), as_shape("input_shape", input_shape)
    letterbox = fit_letterbox(pixels, shape, recipe, pad_to)
    (height, width), (left, top) = letterbox.resized_shape, letterbox.offset

    tensor = np.empty((1, 3, *letterbox.input_shape), np.float32)
    rgb = tensor[0] if recipe.channels == "rgb" else tensor[0, ::-1]
    band = rgb[:, top : top + height]
    resize_into(pixels, band[..., left : left + width], recipe.resize)
    for margin in rgb[:, :top], rgb[:, top + height :], band[..., :left], band[..., left + width :]:
        margin.fill(recipe.pad_value)
    normalize(rgb, recipe)
    return tensor, letterbox


def normalize(rgb: Array, recipe: Recipe) -> None:
    """Normalise ``[3, H, W]`` planes of red, green and blue from 0..255, in place."""
    if recipe.normalization != "none":
        mean, deviation = np.array(NORMALIZATIONS[recipe.normalization], np.float32)
        rgb -= mean[:, None, None]
        rgb /= deviation[:, None, None]


def fit_letterbox(
    pixels: Array, input_shape: Shape, recipe: Recipe, pad_to: Shape | None = None
) -> Letterbox:
    """Return where a recipe puts an ``[H, W, 3]`` photo, without resizing it."""
    image_shape = pixels.shape[0], pixels.shape[1]
    return Letterbox.fit(image_shape, input_shape, recipe.placement, pad_to, recipe.rounding)


def resize_into(pixels: Array, out: Array, method: str) -> None:
    """Resize ``[H, W, 3]`` pixels into the planes ``[3, height, width]`` of ``out``."""
    if pixels.shape[:2] == out.shape[1:]:
        out[:] = pixels.transpose(2, 0, 1)
    elif method in _OPENCV:
        _OPENCV[method](pixels, out)
    else:
        from npyolox.photos.images import resize_with_pillow

        shape, name = (out.shape[1], out.shape[2]), method.removeprefix("pillow-")
        out[:] = resize_with_pillow(pixels, shape, name).transpose(2, 0, 1)
