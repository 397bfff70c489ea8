"""Choose the colour and the label text of each detection that is drawn.

The functions here interpret the ``colors``, ``labels`` and ``scores`` options of `draw_boxes`.
`npyolox.render.painting` draws the result.
"""

from __future__ import annotations

import colorsys
import functools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from PIL import ImageColor

from npyolox.detections import Detection, Detections
from npyolox.errors import InputError
from npyolox.render.labels import Label

Colour = tuple[int, int, int]  # red, green and blue, each from 0 to 255
ColourLike = str | Colour  # a string is a colour name or "#rrggbb"

# The default class colours, in HSV with each component from 0 to 1. The values are chosen for their
# look, not measured.
_FIRST_HUE = 0.08  # orange
_HUE_STEP = 0.618034  # the inverse of the golden ratio
_SATURATION = 0.85
_FULL_BRIGHTNESS = 1.0
_DIMMED_BRIGHTNESS = 0.8
_CLASSES_PER_BRIGHTNESS = 5  # the number of consecutive class ids that share a brightness


@functools.lru_cache(maxsize=4096)
def class_colour(class_id: int) -> Colour:
    """Return the default colour of a class.

    Each class id moves the hue by a golden-ratio step around the colour wheel, so consecutive ids
    get very different hues. Ids that are five apart get similar hues, so the brightness alternates
    every five ids to keep their colours distinct.
    """
    hue = (_FIRST_HUE + class_id * _HUE_STEP) % 1
    is_dimmed = (class_id // _CLASSES_PER_BRIGHTNESS) % 2 == 1
    brightness = _DIMMED_BRIGHTNESS if is_dimmed else _FULL_BRIGHTNESS
    red, green, blue = colorsys.hsv_to_rgb(hue, _SATURATION, brightness)
    return round(red * 255), round(green * 255), round(blue * 255)


def choose_colours(detections: Detections, colors: Any) -> list[Colour]:
    """Return a colour for each detection, according to the ``colors`` option of `draw_boxes`."""
    class_ids = detections.class_id.tolist()
    if colors is None:
        return [class_colour(class_id) for class_id in class_ids]
    if isinstance(colors, Mapping):
        return _look_up_colours(detections, colors)
    palette = _parse_palette(colors)
    return [palette[class_id % len(palette)] for class_id in class_ids]


def _look_up_colours(detections: Detections, colors: Mapping[Any, Any]) -> list[Colour]:
    """Look up each detection's colour by class name, ignoring case, and then by class id.

    A class that ``colors`` does not mention keeps its default colour.
    """
    colour_by_key = {str(key).casefold(): _parse_colour(colour) for key, colour in colors.items()}
    class_ids = detections.class_id.tolist()
    class_names = detections.class_name.tolist()
    return [
        colour_by_key.get(class_name.casefold())
        or colour_by_key.get(str(class_id))
        or class_colour(class_id)
        for class_id, class_name in zip(class_ids, class_names, strict=True)
    ]


def _parse_palette(colors: Any) -> list[Colour]:
    """Return a list of colours, given either one colour or a sequence of colours."""
    if isinstance(colors, Iterable) and not isinstance(colors, str):
        items = list(colors)
        # In a sequence of colours each item is a string or a triple, so it is iterable. In a
        # single (red, green, blue) colour each item is a number, which is not.
        if items and isinstance(items[0], Iterable):
            return [_parse_colour(item) for item in items]
    return [_parse_colour(colors)]


def _parse_colour(colour: Any) -> Colour:
    """Return (red, green, blue) for a colour name, ``"#rrggbb"`` or three numbers."""
    try:
        if isinstance(colour, str):
            components = list(ImageColor.getrgb(colour)[:3])  # a fourth value would be alpha
        else:
            components = [int(component) for component in colour]
    except (ValueError, TypeError):
        components = []
    if len(components) != 3 or not all(0 <= component <= 255 for component in components):
        raise InputError(
            f"{colour!r} is not a colour; give a colour name, '#rrggbb' or (red, green, blue)"
        )
    red, green, blue = components
    return red, green, blue


def make_labels(
    detections: Detections,
    labels: bool | str | Sequence[str],
    *,
    show_scores: bool,
    ascii_only: bool,
) -> list[Label]:
    """Return a label for each detection, according to the ``labels`` option of `draw_boxes`.

    A `Label` is a tuple of text segments that are drawn side by side, such as ``("dog", " 0.90")``.
    An empty tuple draws nothing.

    Args:
        labels: ``True`` for the default labels, ``False`` for none, a template such as
            ``"{name} {confidence:.0%}"``, or a list with a text for each detection.
        show_scores: Whether a default label has the score after the class name.
        ascii_only: Whether the font can draw only ASCII. Class names then lose their accents, and
            a name that is still not ASCII is replaced by the class id.
    """
    if not isinstance(labels, bool | str):
        texts = list(labels) if isinstance(labels, Iterable) else []
        if len(texts) != len(detections):
            raise InputError(f"got {len(texts)} labels for {len(detections)} detections")
        return [(str(text),) for text in texts]

    box_labels: list[Label] = []
    for index, detection in enumerate(detections.tolist()):
        name = _to_ascii(detection.class_name) if ascii_only else detection.class_name
        if not name:
            name = str(detection.class_id)
        if isinstance(labels, str):
            box_labels.append((_fill_template(labels, detection, name, index),))
        elif not labels:
            box_labels.append(())
        elif show_scores:
            box_labels.append((name, f" {detection.confidence:.2f}"))
        else:
            box_labels.append((name,))
    return box_labels


def _fill_template(template: str, detection: Detection, name: str, index: int) -> str:
    try:
        return template.format(
            name=name, confidence=detection.confidence, class_id=detection.class_id, index=index
        )
    except (LookupError, ValueError, AttributeError, TypeError) as error:
        raise InputError(
            f"the label template {template!r} cannot be filled in ({error}); a template may use "
            "{name}, {confidence}, {class_id} and {index}"
        ) from None


@functools.lru_cache(maxsize=4096)
def _to_ascii(name: str) -> str:
    """Return the name without its accents, or "" if other non-ASCII characters remain."""
    # NFKD splits an accented letter into a base letter and a combining accent.
    decomposed = unicodedata.normalize("NFKD", name)
    unaccented = "".join(char for char in decomposed if not unicodedata.combining(char))
    return unaccented if unaccented.isascii() else ""
