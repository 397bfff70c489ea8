"""Generated scenes of shapes: the world of the embedded model. And one for COCO's."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from npyolox._base.arrays import Array, Shape

_COLOURS = {"red": (215, 50, 45), "green": (50, 180, 70), "blue": (45, 70, 215)}
_FORMS = ("ellipse", "rectangle", "triangle")
# A class is a colour and a form, so swapped channels turn red classes into blue ones.
CLASS_NAMES = tuple(f"{colour} {form}" for colour in _COLOURS for form in _FORMS)

_SIZES = (0.055, 0.7)  # of the scene's long side; log-uniform, so that every level has work
_MOST_HIDDEN = 0.35  # of a shape's box: beyond that its label would be a guess


@dataclass(frozen=True)
class Scene:
    """A picture and its ground truth.

    Attributes:
        image: uint8 RGB ``[H, W, 3]``.
        xyxy: float32 ``[N, 4]`` corners in pixels, hidden parts included.
        class_id: ``[N]`` indices into ``CLASS_NAMES``.
    """

    image: Array
    xyxy: Array
    class_id: Array


def make_scene(seed: int = 0, shape: Shape = (480, 640), count: int = 8) -> Scene:
    """Paint up to ``count`` shapes on a ``(height, width)`` background. A seed names a scene."""
    rng = np.random.default_rng(seed)
    blotches = rng.uniform(40, 225) + rng.normal(0, 18, (4, 4, 1)) + rng.normal(0, 7, (4, 4, 3))
    picture = Image.fromarray(blotches.clip(0, 255).astype(np.uint8))
    picture = picture.resize(shape[::-1], Image.Resampling.BILINEAR)
    boxes = _place(rng, shape, count)
    class_ids = rng.integers(len(CLASS_NAMES), size=len(boxes))
    pen = ImageDraw.Draw(picture)
    for (left, top, right, bottom), class_id in zip(boxes.tolist(), class_ids, strict=True):
        colour, form = CLASS_NAMES[class_id].split()
        fill = tuple(int(value) for value in _COLOURS[colour] + rng.uniform(-35, 35, 3))
        outline, width = tuple(value // 2 for value in fill), max(1, max(shape) // 256)
        right, bottom = right - 1, bottom - 1  # Pillow includes the last pixel
        if form == "triangle":
            apex = left + rng.uniform(0.3, 0.7) * (right - left)
            pen.polygon([(left, bottom), (right, bottom), (apex, top)], fill, outline, width)
        else:
            getattr(pen, form)((left, top, right, bottom), fill, outline, width)
    return Scene(np.array(picture), boxes.astype(np.float32), class_ids)


def _place(rng: np.random.Generator, shape: Shape, count: int) -> Array:
    """Return ``[N, 4]`` whole-pixel boxes, largest first, that overlap but hide little."""
    limit = np.array(shape[::-1])
    boxes, hidden = np.empty((0, 4), int), np.empty(0)
    smallest, largest = np.log(_SIZES)
    for size in np.sort(np.exp(rng.uniform(smallest, largest, count)))[::-1] * max(shape):
        aspect = np.exp(rng.uniform(-0.3, 0.3) * np.array([1, -1]))
        sides = np.minimum((size * aspect).clip(3), limit).astype(int)
        for _ in range(5):
            corner = rng.integers(limit - sides + 1)
            shared = np.minimum(boxes[:, 2:], corner + sides) - np.maximum(boxes[:, :2], corner)
            covered = hidden + shared.clip(0).prod(1) / (boxes[:, 2:] - boxes[:, :2]).prod(1)
            if (covered <= _MOST_HIDDEN).all():
                boxes = np.vstack([boxes, [*corner, *(corner + sides)]])
                hidden = np.append(covered, 0)
                break
    return boxes


def make_street_signs(side: int) -> Array:
    """Paint a stop sign and a clock, which any COCO model knows, as uint8 RGB ``[side, side, 3]``.

    The sign lies in the upper left half of the picture, and the clock in the lower right.
    """
    size = 640
    picture = Image.new("RGB", (size, size), (170, 195, 215))
    pen = ImageDraw.Draw(picture)
    pen.rectangle((185, 300, 205, size), (110, 110, 110))
    pen.regular_polygon((195, 195, 175), 8, fill="white")
    pen.regular_polygon((195, 195, 163), 8, fill=(200, 20, 25))
    pen.text((195, 195), "STOP", "white", ImageFont.load_default(104), "mm", stroke_width=3)

    def on_dial(hour: float, radius: float) -> tuple[float, float]:
        angle = hour * math.pi / 6
        return 470 + radius * math.sin(angle), 470 - radius * math.cos(angle)

    pen.circle(on_dial(0, 0), 150, "white", "black", 12)
    numerals = ImageFont.load_default(36)
    for hour in range(1, 13):
        pen.text(on_dial(hour, 112), str(hour), "black", numerals, "mm")
    for hour, length, width in (10, 65, 10), (2, 95, 6):
        pen.line([on_dial(0, 0), on_dial(hour, length)], "black", width)
    return np.array(picture.resize((side, side), Image.Resampling.BILINEAR))
