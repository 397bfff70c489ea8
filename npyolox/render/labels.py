"""Render the text of labels, and position each label so that it covers no other label.

`npyolox.render.painting` creates one `LabelPlacer` for a picture, asks the placer for the position
of each box's label, and then paints the label there.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from npyolox.errors import InputError

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# A label is a tuple of text segments that are drawn side by side, such as ("person", " 0.90"). Each
# segment is rendered and cached separately, because names and scores repeat far more often than
# their combinations. Where there is little room, only the first segment is drawn.
Label = tuple[str, ...]

# The values below are chosen, not measured.
# A label that is wider than the picture is shrunk, but not below this font size in pixels.
_MIN_SHRUNK_FONT_SIZE = 7
# `LabelPlacer` records the areas that labels cover in a grid, which has at most this many cells
# along the picture's longer side. The limit keeps the grid small for a large photo.
_MAX_GRID_CELLS_PER_SIDE = 1000
# A box counts as tall if it is more than this many times as high as its label. A label may lie
# inside a tall box.
_TALL_BOX_IN_LABEL_HEIGHTS = 3

# These characters reach the highest and the lowest points of a line of text. Measuring them gives
# all text of one font size the same height.
_FULL_HEIGHT_TEXT = "Agj|"


class RenderedText(NamedTuple):
    """A label's text, rendered at one font size. All sizes are in pixels."""

    masks: list[Image.Image]  # a greyscale mask for each segment, from left to right
    width: int  # the total width of the masks and both margins
    height: int
    margin: int  # the blank space to the left and to the right of the text


class PlacedLabel(NamedTuple):
    """A label's rendered text, and the pixel position of its top-left corner in the picture."""

    text: RenderedText
    left: int
    top: int


class LabelPlacer:
    """Finds positions for the labels of one picture, so that no two labels overlap.

    A boolean occupancy grid records the areas that labels already cover. Each new label takes the
    first free position next to its box, so the most important labels should be placed first.
    """

    def __init__(self, picture_size: tuple[int, int], font: str | Font | None) -> None:
        """Start with no labels placed. ``picture_size`` is (width, height) in pixels."""
        self._picture_width, self._picture_height = picture_size
        self._font = font
        self._cell_size = max(picture_size) // _MAX_GRID_CELLS_PER_SIDE + 1  # in pixels
        row_count = self._picture_height // self._cell_size + 1
        column_count = self._picture_width // self._cell_size + 1
        self._occupied = np.zeros((row_count, column_count), bool)

    def place(
        self, box: Sequence[int], label: Label, font_sizes: Sequence[int]
    ) -> PlacedLabel | None:
        """Reserve a free position for a label at the edge of its box (x1, y1, x2, y2).

        The full label is tried at each of ``font_sizes`` in turn, and then only the label's first
        segment at the last size. The result is ``None`` if no attempt finds a free position.
        """
        attempts = [(label, font_size) for font_size in font_sizes]
        attempts.append((label[:1], font_sizes[-1]))
        for segments, font_size in dict.fromkeys(attempts):  # skips repeats and keeps the order
            text = self._render_to_fit_picture(segments, font_size)
            for left, top in self._candidate_positions(box, text.width, text.height):
                if self._reserve_if_free(left, top, text.width, text.height):
                    return PlacedLabel(text, left, top)
        return None

    def _render_to_fit_picture(self, label: Label, font_size: int) -> RenderedText:
        """Render a label, at a smaller font size if it would be wider than the picture."""
        text = _render_label(label, self._font, font_size)
        if text.width <= self._picture_width:
            return text
        # Text width is only roughly proportional to font size. The "- 1" allows for that.
        shrunk_size = (font_size - 1) * self._picture_width // text.width
        return _render_label(label, self._font, max(shrunk_size, _MIN_SHRUNK_FONT_SIZE))

    def _candidate_positions(
        self, box: Sequence[int], label_width: int, label_height: int
    ) -> Iterator[tuple[int, int]]:
        """Yield (left, top) positions for a label next to a box, in order of preference.

        1. Above the box, where the label does not hide the object.
        2. Inside the box, at its top. This is tried only if the box is tall, or if the picture has
           no room above or below the box.
        3. Below the box.

        In each place, the label is aligned first with the box's left edge, and then with its right.
        """
        box_left, box_top, box_right, box_bottom = box
        fits_above = box_top >= label_height
        fits_below = box_bottom + label_height < self._picture_height
        fits_outside = fits_above or fits_below
        is_tall_box = box_bottom - box_top > _TALL_BOX_IN_LABEL_HEIGHTS * label_height

        tops = []
        if fits_above:
            tops.append(box_top - label_height)
        if is_tall_box or not fits_outside:
            tops.append(box_top)
        if fits_below:
            tops.append(box_bottom + 1)
        lefts = [box_left, box_right + 1 - label_width]

        # A position that would cross the picture's edge is shifted back inside.
        max_left = self._picture_width - label_width
        max_top = self._picture_height - label_height
        for top in tops:
            for left in lefts:
                yield max(min(left, max_left), 0), max(min(top, max_top), 0)

    def _reserve_if_free(self, left: int, top: int, width: int, height: int) -> bool:
        """Return whether all of a rectangle of pixels is free, and if so mark it as occupied."""
        first_row = top // self._cell_size
        last_row = (top + height - 1) // self._cell_size
        first_column = left // self._cell_size
        last_column = (left + width - 1) // self._cell_size
        cells = self._occupied[first_row : last_row + 1, first_column : last_column + 1]
        if cells.any():
            return False
        cells[:] = True
        return True


def _render_label(label: Label, font: str | Font | None, font_size: int) -> RenderedText:
    masks = [_render_segment(segment, font, font_size) for segment in label]
    margin = font_size // 8 + 1
    width = sum(mask.width for mask in masks) + 2 * margin
    height = max(mask.height for mask in masks)
    return RenderedText(masks, width, height, margin)


@functools.lru_cache(maxsize=2048)
def _render_segment(segment: str, font: str | Font | None, font_size: int) -> Image.Image:
    """Render text on one line, as a greyscale mask that is 255 where the letters are.

    The masks are cached because rendering text takes far longer than drawing a box.
    """
    loaded_font = _load_font(font, font_size)
    line = segment.replace("\n", " ")
    _, _, _, line_bottom = loaded_font.getbbox(_FULL_HEIGHT_TEXT)
    width = round(loaded_font.getlength(line)) + 1
    height = round(line_bottom) + 1
    mask = Image.new("L", (width, height))
    ImageDraw.Draw(mask).text((0, 0), line, fill=255, font=loaded_font)
    return mask


@functools.lru_cache(maxsize=64)
def _load_font(font: str | Font | None, font_size: int) -> Font:
    """Load a font file, or the built-in font for ``None``, at ``font_size`` pixels.

    A Pillow font is returned unchanged, so it keeps the size at which the user loaded it.
    """
    if font is None:
        return ImageFont.load_default(font_size)
    if not isinstance(font, str):
        return font
    try:
        return ImageFont.truetype(font, font_size)
    except OSError as error:
        raise InputError(
            f"{font}: the file cannot be opened as a font; give a .ttf or .otf file"
        ) from error
