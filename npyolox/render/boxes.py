"""Boxes and labels on a photo."""

from __future__ import annotations

import colorsys
import functools
import io
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from npyolox._base.arrays import Array, as_count
from npyolox._base.files import PathLike
from npyolox._base.outputs import OutputFile
from npyolox.detections import Detections
from npyolox.errors import InputError
from npyolox.photos.images import ImageLike, load_image, to_pillow
from npyolox.render.labels import LEGIBLE, Font, Sheet, latin

Colour = tuple[int, int, int]
Paint = str | Colour

_LARGEST = 1000
_LABEL_SHARE = 0.12  # of a box's mean side
_LINE_SHARE = 1 / 60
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
    labels: bool | str | Sequence[str] = True,
    scores: bool = True,
    colors: Paint | Sequence[Paint] | Mapping[int | str, Paint] | None = None,
    line_width: int | None = None,
    label_size: int | None = None,
    font: PathLike | Font | None = None,
    channels: str = "rgb",
) -> Image.Image:
    """Return a new, upright RGB picture with each detection boxed and labelled.

    No label lies on another. One that finds no room loses its score, and then is left out; the
    best detections choose first.

    Args:
        image: The photo, in any form that a `Detector` takes.
        detections: Boxes in that photo's pixels.
        labels: ``False`` for none; a text for each detection; or a template, such as
            ``"{name} {confidence:.0%}"``, which may also use ``class_id`` and ``index``.
        scores: ``False`` leaves them out of the usual labels.
        colors: A name, ``"#rrggbb"`` or (red, green, blue); a list of these, taken in turn by class
            id; or a dict by class name or id.
        line_width, label_size: In pixels. By default they follow the photo and each box.
        font: A font file or a Pillow font. The built-in one has Latin letters only, and labels
            a class in another script by its number.
        channels: ``bgr`` for an array from OpenCV.
    """
    if max(line_width or 0, label_size or 0) > _LARGEST:
        raise InputError(f"line_width and label_size go up to {_LARGEST} pixels")
    picture = to_pillow(load_image(image, channels))
    draw_labelled(
        picture,
        detections.xyxy,
        _labels(detections, labels, scores, font is None),
        _colours(detections, colors),
        os.fspath(font) if isinstance(font, os.PathLike) else font,
        None if line_width is None else as_count("line_width", line_width),
        None if label_size is None else as_count("label_size", label_size, minimum=4),
    )
    return picture


def check_drawing_style(**style: Any) -> None:
    """Raise now what `draw_boxes` would raise later for these options."""
    one = Detections.from_table(np.array([[0, 0, 9, 9, 1, 0]], float))
    draw_boxes(np.zeros((9, 9, 3), np.uint8), one, **style)


def draw_comparison(
    image: ImageLike, boxes: Mapping[str, Sequence[Detections]], named: bool = True
) -> Image.Image:
    """Return the photo with a report's boxes, each in its verdict's colour and ``named`` for it."""
    groups = [
        (found, verdict, f"{verdict}: " if named else "")
        for verdict in reversed(VERDICT_COLOURS)
        for found in boxes.get(verdict, ())[: 1 if verdict == "matched" else None]
    ]
    return _draw_verdicts(image, groups)


def draw_errors(
    image: ImageLike, hits: Detections, missed: Detections, false_alarms: Detections
) -> Image.Image:
    """Return the photo with its hits in green, its misses in blue and its false alarms in red."""
    groups = [
        (false_alarms, "extra", "false "),
        (missed, "missing", "missed "),
        (hits, "matched", ""),
    ]
    return _draw_verdicts(image, groups)


def draw_labelled(
    picture: Image.Image,
    boxes: Array,
    labels: Sequence[Sequence[str]],
    colours: Sequence[Colour],
    font: str | Font | None = None,
    line_width: int | None = None,
    label_size: int | None = None,
) -> None:
    """Draw ``[N, 4]`` corners in place, the first on top. A label's pieces are cached apart."""
    width, height = picture.size
    corners = np.rint(np.nan_to_num(boxes).clip(0, (width - 1, height - 1) * 2)).astype(int)
    corners[:, 2:] = np.maximum(corners[:, 2:], corners[:, :2])
    sides = np.sqrt((corners[:, 2:] - corners[:, :2]).prod(1)).tolist()
    rows = list(zip(corners.tolist(), sides, labels, colours, strict=True))
    side = (width + height) / 2

    pen, widest = ImageDraw.Draw(picture), max(round(side / 300), 1)
    for box, own, _, colour in reversed(rows):
        pen.rectangle(
            box, None, colour, line_width or min(max(round(own * _LINE_SHARE), 2), widest)
        )

    # Labels come last, so that no line crosses one. On a large photo they are a little larger.
    sheet, smallest = Sheet(picture.size, font), max(round(side / 320), LEGIBLE)
    for box, own, label, colour in rows:
        size = _text_size(min(own * _LABEL_SHARE, side / 42), smallest)
        sizes = [label_size] if label_size else [size, smallest]
        if not any(label) or (placed := sheet.place(box, label, sizes)) is None:
            continue
        masks, x, y, length, tall, margin = placed
        pen.rectangle((x, y, x + length - 1, y + tall - 1), colour)
        ink = "black" if 0.3 * colour[0] + 0.59 * colour[1] + 0.11 * colour[2] > 135 else "white"
        x += margin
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


def save_picture(picture: Image.Image, output: OutputFile) -> None:
    """Write a picture whole or not at all."""
    output.write(encode_picture(picture, output.name))


def _draw_verdicts(image: ImageLike, groups: list[tuple[Detections, str, str]]) -> Image.Image:
    """Draw (detections, verdict, prefix) groups. The first get the best places for their labels."""
    picture, labels = to_pillow(load_image(image)), []
    for found, _, prefix in groups:
        scored = not np.isnan(found.confidence).any()
        labels += [(prefix + name, *rest) for name, *rest in _labels(found, True, scored, True)]
    colours = [VERDICT_COLOURS[verdict] for found, verdict, _ in groups for _ in range(len(found))]
    boxes = np.concatenate([np.empty((0, 4)), *(found.xyxy for found, _, _ in groups)])
    draw_labelled(picture, boxes, labels, colours)
    return picture


def _text_size(wanted: float, smallest: int) -> int:
    """Round down to one of a few sizes, so that most lettering is in the cache."""
    return round(smallest * 1.25 ** math.floor(math.log(max(wanted / smallest, 1), 1.25)))


def _labels(
    found: Detections, labels: bool | str | Sequence[str], scores: bool, latin_only: bool
) -> list[tuple[str, ...]]:
    """Return each label in pieces, of which the first matters most."""
    if not isinstance(labels, bool | str):
        texts = list(labels) if isinstance(labels, Iterable) else []
        if len(texts) != len(found):
            raise InputError(f"got {len(texts)} labels for {len(found)} detections")
        return [(str(text),) for text in texts]
    pieces: list[tuple[str, ...]] = []
    for index, (_, confidence, class_id, name) in enumerate(found.tolist()):
        name = (latin(name) if latin_only else name) or str(class_id)
        if not isinstance(labels, str):
            pieces.append((name, f" {confidence:.2f}")[: 2 if scores else 1] if labels else ())
            continue
        try:
            fields = {"name": name, "confidence": confidence, "class_id": class_id, "index": index}
            pieces.append((labels.format(**fields),))
        except (LookupError, ValueError, AttributeError, TypeError) as error:
            raise InputError(
                f"the label {labels!r} cannot be filled in ({error}); it may use {{name}}, "
                "{confidence}, {class_id} and {index}"
            ) from None
    return pieces


def _colours(found: Detections, colors: Any) -> list[Colour]:
    ids = found.class_id.tolist()
    if colors is None:
        return list(map(class_colour, ids))
    if isinstance(colors, Mapping):
        given = {str(key).casefold(): _colour(paint) for key, paint in colors.items()}
        return [
            given.get(name.casefold()) or given.get(str(own)) or class_colour(own)
            for own, name in zip(ids, found.class_name.tolist(), strict=True)
        ]
    listed = list(colors) if isinstance(colors, Iterable) and not isinstance(colors, str) else []
    palette = list(map(_colour, listed if listed and isinstance(listed[0], Iterable) else [colors]))
    return [palette[own % len(palette)] for own in ids]


def _colour(paint: Any) -> Colour:
    try:
        red, green, blue = (
            ImageColor.getrgb(paint)[:3] if isinstance(paint, str) else map(int, paint)
        )
        if 0 <= min(red, green, blue) <= max(red, green, blue) <= 255:
            return red, green, blue
    except (ValueError, TypeError):
        pass
    raise InputError(f"{paint!r} is no colour; give a name, '#rrggbb' or (red, green, blue)")
