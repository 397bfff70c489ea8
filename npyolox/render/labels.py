"""Lettering, and finding each label a place where it hides no other."""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from npyolox.errors import InputError

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

LEGIBLE = 11  # pixels
_SMALLEST = 7  # for a picture that is narrower than its label
_MAP_CELLS = 1000  # along the longer side of the map of what is taken


class Placed(NamedTuple):
    """A label's pieces as masks, and the rectangle that holds them."""

    masks: list[Image.Image]
    left: int
    top: int
    width: int
    height: int
    margin: int


class Sheet:
    """The room for labels on a picture. Whoever asks first gets the best place."""

    def __init__(self, size: tuple[int, int], font: str | Font | None) -> None:
        self._size, self._font = size, font
        self._cell = max(size) // _MAP_CELLS + 1
        self._taken = np.zeros((size[1] // self._cell + 1, size[0] // self._cell + 1), bool)

    def place(
        self, box: Sequence[int], pieces: Sequence[str], sizes: Sequence[int]
    ) -> Placed | None:
        """Place a label at a box's edge: whole, else smaller, else its first piece alone."""
        tries = [(tuple(pieces), size) for size in sizes] + [((pieces[0],), sizes[-1])]
        for words, size in dict.fromkeys(tries):
            masks, width, height, margin = self._measured(words, size)
            if width > self._size[0]:
                smaller = max((size - 1) * self._size[0] // width, _SMALLEST)
                masks, width, height, margin = self._measured(words, smaller)
            for left, top in self._spots(box, width, height):
                cell = self._cell
                rows = slice(top // cell, (top + height - 1) // cell + 1)
                area = self._taken[rows, left // cell : (left + width - 1) // cell + 1]
                if not area.any():
                    area[:] = True
                    return Placed(masks, left, top, width, height, margin)
        return None

    def _measured(self, words: Sequence[str], size: int) -> tuple[list[Image.Image], int, int, int]:
        masks, margin = [lettering(word, self._font, size) for word in words], size // 8 + 1
        width = sum(mask.width for mask in masks) + 2 * margin
        return masks, width, max(mask.height for mask in masks), margin

    def _spots(self, box: Sequence[int], width: int, height: int) -> Iterator[tuple[int, int]]:
        """Yield corners that touch the box: outside first, where a label hides no object."""
        left, top, right, bottom = box
        tops = [top - height] if top >= height else []
        tops += [bottom + 1] if bottom + height < self._size[1] else []
        if bottom - top > 3 * height or not tops:  # a large box has room, and its top is clearest
            tops.insert(int(top >= height), top)
        for y in tops:
            for x in left, right + 1 - width:
                yield max(min(x, self._size[0] - width), 0), max(min(y, self._size[1] - height), 0)


@functools.lru_cache(maxsize=64)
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


@functools.lru_cache(maxsize=2048)
def lettering(text: str, font: str | Font | None, size: int) -> Image.Image:
    """Render text as a mask. Doing so costs far more than drawing a box, hence the cache."""
    face, text = load_font(font, size), text.replace("\n", " ")
    mask = Image.new("L", (round(face.getlength(text)) + 1, round(face.getbbox("Agj|")[3]) + 1))
    ImageDraw.Draw(mask).text((0, 0), text, 255, face)
    return mask


@functools.lru_cache(maxsize=4096)
def latin(name: str) -> str:
    """Return the name without its accents, or nothing if it is in another script."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return plain if plain.isascii() else ""
