"""Generate pictures with known contents, so that models can be run and tested without photos.

`make_scene` paints a *scene*: a picture of coloured ellipses, rectangles and triangles. The package
includes a small model named "shapes" that was trained on such scenes, for the demo and the tests.

`make_street_signs` paints two objects that are COCO classes. npyolox runs an unknown model on that
picture to find out whether the model detects COCO's classes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from npyolox._base.arrays import Array, Shape

_BASE_COLOURS = {"red": (215, 50, 45), "green": (50, 180, 70), "blue": (45, 70, 215)}
_FORMS = ("ellipse", "rectangle", "triangle")

# Colour is part of the class, so that a mix-up of RGB and BGR shows in the results: red objects are
# then detected as blue ones.
CLASS_NAMES = tuple(f"{colour} {form}" for colour in _BASE_COLOURS for form in _FORMS)

# The values below are chosen, not measured. The included model was trained on scenes with these
# values. Changing a value, or the order of the random draws, changes the scenes that the tests use.

# The range of an object's side before stretching, as a fraction of the scene's longer side. Sides
# are log-uniform, so that each of the model's strides gets objects of the size that it detects.
_OBJECT_SIDE_RANGE = (0.055, 0.7)
# An object is stretched: its width is multiplied by exp(s) and its height by exp(-s), where s is
# random and |s| is at most this value.
_MAX_LOG_STRETCH = 0.3
_MIN_OBJECT_SIDE = 3  # in pixels
# To keep an object recognisable, other boxes may cover at most this fraction of its box.
_MAX_COVERED_FRACTION = 0.35
# This many random positions are tried for an object before it is left out.
_PLACEMENT_ATTEMPTS = 5
# Each channel of an object's colour differs from the base colour by up to this much, out of 255.
_MAX_COLOUR_JITTER = 35
# The width of an object's outline is the scene's longer side divided by this number.
_SCENE_SIDE_PER_OUTLINE_WIDTH = 256

# `make_street_signs` paints on a square that is this many pixels wide, and then resizes it.
_SIGNS_CANVAS_SIDE = 640


@dataclass(frozen=True)
class Scene:
    """A generated picture and its ground truth.

    Attributes:
        image: The picture, as uint8 RGB ``[H, W, 3]``.
        xyxy: The objects' boxes, as float32 ``[N, 4]`` corners in pixels. A box includes any part
            of its object that another object hides.
        class_id: The objects' classes, as ``[N]`` indices into ``CLASS_NAMES``.
    """

    image: Array
    xyxy: Array
    class_id: Array


def make_scene(seed: int = 0, shape: Shape = (480, 640), count: int = 8) -> Scene:
    """Paint up to ``count`` random objects on a new picture. ``shape`` is (height, width).

    The same arguments always give the same scene. An object is left out if there is no room for it.
    """
    rng = np.random.default_rng(seed)
    picture = _paint_background(rng, shape)
    boxes = _choose_boxes(rng, shape, count)
    class_ids = rng.integers(len(CLASS_NAMES), size=len(boxes))
    draw = ImageDraw.Draw(picture)
    outline_width = max(1, max(shape) // _SCENE_SIDE_PER_OUTLINE_WIDTH)
    for box, class_id in zip(boxes.tolist(), class_ids, strict=True):
        _paint_object(draw, rng, box, CLASS_NAMES[class_id], outline_width)
    return Scene(np.array(picture), boxes.astype(np.float32), class_ids)


def _paint_background(rng: np.random.Generator, shape: Shape) -> Image.Image:
    """Return a greyish picture with soft blotches, made by enlarging 4x4 random pixels."""
    grey_level = rng.uniform(40, 225)
    brightness_noise = rng.normal(0, 18, size=(4, 4, 1))
    colour_noise = rng.normal(0, 7, size=(4, 4, 3))
    pixels = (grey_level + brightness_noise + colour_noise).clip(0, 255).astype(np.uint8)
    height, width = shape
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)


def _choose_boxes(rng: np.random.Generator, shape: Shape, count: int) -> Array:
    """Return up to ``count`` random boxes, as ``[N, 4]`` integer corners, largest first.

    Later boxes are painted over earlier boxes. A position is therefore rejected if the new box
    would bring the covered fraction of any earlier box above `_MAX_COVERED_FRACTION`.
    """
    height, width = shape
    scene_size = np.array([width, height])
    min_log_side, max_log_side = np.log(_OBJECT_SIDE_RANGE)
    relative_sides = np.exp(rng.uniform(min_log_side, max_log_side, count))
    descending_sides = np.sort(relative_sides)[::-1] * max(shape)

    boxes = np.empty((0, 4), int)
    covered_fractions = np.empty(0)  # one for each box
    for side in descending_sides:
        log_stretch = rng.uniform(-_MAX_LOG_STRETCH, _MAX_LOG_STRETCH)
        stretched_size = side * np.exp([log_stretch, -log_stretch])  # width, height
        box_size = np.minimum(stretched_size.clip(min=_MIN_OBJECT_SIDE), scene_size).astype(int)
        for _ in range(_PLACEMENT_ATTEMPTS):
            top_left = rng.integers(scene_size - box_size + 1)
            new_box = np.concatenate([top_left, top_left + box_size])
            new_fractions = covered_fractions + _fractions_covered_by(new_box, boxes)
            if (new_fractions <= _MAX_COVERED_FRACTION).all():
                boxes = np.vstack([boxes, new_box])
                covered_fractions = np.append(new_fractions, 0)  # nothing covers the new box yet
                break
    return boxes


def _fractions_covered_by(new_box: Array, boxes: Array) -> Array:
    """Return the fraction of the area of each of the ``[N, 4]`` boxes that ``new_box`` covers."""
    overlap_sizes = np.minimum(boxes[:, 2:], new_box[2:]) - np.maximum(boxes[:, :2], new_box[:2])
    overlap_areas = overlap_sizes.clip(min=0).prod(axis=1)
    box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    fractions: Array = overlap_areas / box_areas
    return fractions


def _paint_object(
    draw: ImageDraw.ImageDraw,
    rng: np.random.Generator,
    box: list[int],
    class_name: str,
    outline_width: int,
) -> None:
    """Paint an object that fills ``box``, in a random shade of its class's colour."""
    colour_name, form = class_name.split()
    jitter = rng.uniform(-_MAX_COLOUR_JITTER, _MAX_COLOUR_JITTER, size=3)
    fill_colour = tuple(int(level) for level in np.add(_BASE_COLOURS[colour_name], jitter))
    outline_colour = tuple(level // 2 for level in fill_colour)

    left, top, right, bottom = box
    # Pillow paints the column `right` and the row `bottom` too, whereas a box excludes them.
    right -= 1
    bottom -= 1
    if form == "ellipse":
        draw.ellipse((left, top, right, bottom), fill_colour, outline_colour, outline_width)
    elif form == "rectangle":
        draw.rectangle((left, top, right, bottom), fill_colour, outline_colour, outline_width)
    else:
        apex_x = left + rng.uniform(0.3, 0.7) * (right - left)
        vertices = [(left, bottom), (right, bottom), (apex_x, top)]
        draw.polygon(vertices, fill_colour, outline_colour, outline_width)


def make_street_signs(side: int) -> Array:
    """Return a picture of a stop sign and a clock, as uint8 RGB ``[side, side, 3]``.

    Both objects are COCO classes that are easy to draw. The stop sign is at the upper left of the
    picture, and the clock is at the lower right.
    """
    sky_blue = (170, 195, 215)
    picture = Image.new("RGB", (_SIGNS_CANVAS_SIDE, _SIGNS_CANVAS_SIDE), sky_blue)
    draw = ImageDraw.Draw(picture)
    _paint_stop_sign(draw, centre=(195, 195))
    _paint_clock(draw, centre=(470, 470))
    return np.array(picture.resize((side, side), Image.Resampling.BILINEAR))


def _paint_stop_sign(draw: ImageDraw.ImageDraw, centre: tuple[int, int]) -> None:
    """Paint a red octagon with a white border and the word STOP, on a grey post."""
    x, y = centre
    post = (x - 10, y, x + 10, _SIGNS_CANVAS_SIDE)
    draw.rectangle(post, fill=(110, 110, 110))
    border_radius = 175
    face_radius = 163
    draw.regular_polygon((x, y, border_radius), n_sides=8, fill="white")
    draw.regular_polygon((x, y, face_radius), n_sides=8, fill=(200, 20, 25))
    font = ImageFont.load_default(size=104)
    draw.text(centre, "STOP", fill="white", font=font, anchor="mm", stroke_width=3)


def _paint_clock(draw: ImageDraw.ImageDraw, centre: tuple[int, int]) -> None:
    """Paint a white clock face with black numerals, whose hands show ten past ten."""
    centre_x, centre_y = centre

    def point_on_dial(hour: int, radius: int) -> tuple[float, float]:
        angle = hour * math.pi / 6  # clockwise from twelve o'clock
        return centre_x + radius * math.sin(angle), centre_y - radius * math.cos(angle)

    draw.circle(centre, radius=150, fill="white", outline="black", width=12)
    font = ImageFont.load_default(size=36)
    for hour in range(1, 13):
        draw.text(point_on_dial(hour, radius=112), str(hour), fill="black", font=font, anchor="mm")
    hour_hand = [centre, point_on_dial(hour=10, radius=65)]
    minute_hand = [centre, point_on_dial(hour=2, radius=95)]
    draw.line(hour_hand, fill="black", width=10)
    draw.line(minute_hand, fill="black", width=6)
