"""Boxes and labels on a photo."""

from __future__ import annotations

import colorsys
import functools
import io
import os
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from npyolox._base.arrays import Array
from npyolox._base.files import PathLike
from npyolox._base.outputs import Output
from npyolox.detections import Detections
from npyolox.errors import InputError
from npyolox.photos.images import ImageLike, load_image, to_pillow

Colour = tuple[int, int, int]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_SMALLEST_TEXT = 7  # pixels
_LONGEST_SIDE = {"JPEG": 65_500, "WEBP": 16_383}
VERDICT_COLOURS = {
    "matched": (0, 158, 115),
    "flipped": (240, 228, 66),
    "missing": (0, 114, 220),
    "extra": (213, 60, 0),
}


def draw_boxes(
    image: ImageLike,
    detections: Detections,
    *,
    font: PathLike | Font | None = None,
    channels: str = "rgb",
) -> Image.Image:
    """Return a new, upright RGB picture with each detection boxed and labelled.

    Args:
        image: The photo, in any form that a `Detector` takes.
        detections: Boxes in that photo's pixels.
        font: A font file or a Pillow font. The built-in one has Latin letters only, and labels
            a class in another script by its number.
        channels: ``bgr`` for an array from OpenCV.
    """
    picture = to_pillow(load_image(image, channels))
    face = os.fspath(font) if isinstance(font, os.PathLike) else font
    colours = list(map(class_colour, detections.class_id.tolist()))
    draw_labelled(picture, detections.xyxy, _labels(detections, font is None), colours, face)
    return picture


def draw_comparison(
    image: ImageLike, boxes: Mapping[str, Sequence[Detections]], named: bool = True
) -> Image.Image:
    """Return the photo with a report's boxes, each in its verdict's colour and ``named`` for it."""
    picture = to_pillow(load_image(image))
    for verdict, colour in VERDICT_COLOURS.items():  # the errors last, so that they lie on top
        for found in boxes.get(verdict, ())[: 1 if verdict == "matched" else None]:
            prefix = f"{verdict}: " if named else ""
            labels = [(prefix, *label) for label in _labels(found, latin=True)]
            # A box that moved is both missing and extra, so their labels go to opposite edges.
            draw_labelled(
                picture,
                found.xyxy,
                labels,
                [colour] * len(found),
                below=named and verdict == "missing",
            )
    return picture


def draw_errors(
    image: ImageLike, hits: Detections, missed: Detections, false_alarms: Detections
) -> Image.Image:
    """Return the photo with its hits in green, its misses in blue and its false alarms in red."""
    picture = to_pillow(load_image(image))
    labels: list[tuple[str, ...]] = [("false ", *own) for own in _labels(false_alarms, latin=True)]
    labels += [("missed ", name) for name, _ in _labels(missed, latin=True)]
    labels += _labels(hits, latin=True)
    kinds = {"extra": false_alarms, "missing": missed, "matched": hits}
    colours = [VERDICT_COLOURS[kind] for kind, found in kinds.items() for _ in range(len(found))]
    draw_labelled(picture, np.concatenate([own.xyxy for own in kinds.values()]), labels, colours)
    return picture


def draw_labelled(
    picture: Image.Image,
    boxes: Array,
    labels: Sequence[Sequence[str]],
    colours: Sequence[Colour],
    font: str | Font | None = None,
    below: bool = False,
) -> None:
    """Draw ``[N, 4]`` corners in place, the first on top. A label's pieces are cached apart."""
    width, height = picture.size
    side = (width + height) / 2
    line, size = max(round(side / 300), 1), max(round(side / 42), 11)
    corners = np.rint(np.nan_to_num(boxes).clip(0, (width - 1, height - 1) * 2)).astype(int)
    rows = list(zip(corners.tolist(), labels, colours, strict=True))[::-1]
    pen = ImageDraw.Draw(picture)
    for (left, top, right, bottom), _, colour in rows:
        pen.rectangle((left, top, max(left, right), max(top, bottom)), None, colour, line)
    for (left, top, _, bottom), label, colour in rows:  # last, so that no line crosses a label
        masks = [_lettering(piece, font, size) for piece in label]
        if (length := sum(mask.width for mask in masks) + 2 * line) > width:
            smaller = max((size - 1) * width // length, _SMALLEST_TEXT)
            masks = [_lettering(piece, font, smaller) for piece in label]
            length = sum(mask.width for mask in masks) + 2 * line
        tall = max((mask.height for mask in masks), default=0)
        x = max(min(left, width - length), 0)
        y = bottom if below else top - tall if top >= tall else top
        y = max(min(y, height - tall), 0)
        pen.rectangle((x, y, x + length, y + tall), colour)
        ink = "black" if 0.3 * colour[0] + 0.59 * colour[1] + 0.11 * colour[2] > 135 else "white"
        x += line
        for mask in masks:
            pen.bitmap((x, y), mask, ink)
            x += mask.width


@functools.lru_cache(maxsize=4096)
def class_colour(class_id: int) -> Colour:
    """Return a class's colour. Steps of the golden ratio keep neighbouring ids far apart."""
    hue = (0.08 + class_id * 0.618034) % 1
    red, green, blue = colorsys.hsv_to_rgb(hue, 0.85, (1, 0.8)[class_id // 5 % 2])
    return round(red * 255), round(green * 255), round(blue * 255)


def encode_picture(picture: Image.Image, name: PathLike) -> bytes:
    """Return the bytes of a picture in the format that a file's name asks for."""
    suffix = os.path.splitext(name)[1].lower()
    kind = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP"}.get(suffix)
    if kind is None:
        raise InputError(f"{name}: a picture's name must end in .png, .jpg or .webp")
    if max(picture.size) > _LONGEST_SIDE.get(kind, 2**31):
        raise InputError(
            f"{name}: {picture.width}x{picture.height} is more than {kind} can hold, "
            f"{_LONGEST_SIDE[kind]} pixels a side"
        )
    buffer = io.BytesIO()
    picture.save(buffer, kind, quality=92, compress_level=1)
    return buffer.getvalue()


def save_picture(picture: Image.Image, output: Output) -> None:
    """Write a picture whole or not at all."""
    output.write(encode_picture(picture, output.name))


@functools.lru_cache(maxsize=32)
def load_font(font: str | Font | None, size: int) -> Font:
    """Return a font file, or the built-in font, at ``size`` pixels. A Pillow font keeps its own."""
    if font is None:
        return ImageFont.load_default(size)
    if not isinstance(font, str):
        return font
    try:
        return ImageFont.truetype(font, size)
    except OSError as error:
        raise InputError(
            f"{font}: not a font that can be opened; give a .ttf or .otf file"
        ) from error


@functools.lru_cache(maxsize=1024)
def _lettering(text: str, font: str | Font | None, size: int) -> Image.Image:
    """Render text as a mask. Doing so costs far more than drawing a box, hence the cache."""
    face, text = load_font(font, size), text.replace("\n", " ")
    mask = Image.new("L", (round(face.getlength(text)) + 1, round(face.getbbox("Agj|")[3]) + 1))
    ImageDraw.Draw(mask).text((0, 0), text, 255, face)
    return mask


def _labels(found: Detections, latin: bool) -> list[tuple[str, str]]:
    columns = found.class_name.tolist(), found.class_id.tolist(), found.confidence.tolist()
    return [
        ((_latin(name) if latin else name) or str(class_id), f" {confidence:.2f}")
        for name, class_id, confidence in zip(*columns, strict=True)
    ]


@functools.lru_cache(maxsize=4096)
def _latin(name: str) -> str:
    """Return the name without its accents, or nothing if it is in another script."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return plain if plain.isascii() else ""
