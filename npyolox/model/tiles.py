"""Detect in a large photo tile by tile.

Boxes that are cut at a seam are what tiling loses. So a tile keeps only what it sees whole. An
object that is larger than the overlap may be whole in none, and is left to coarser tiles, up to
one that holds the photo.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from npyolox._base.arrays import Array, Shape, as_count
from npyolox.conventions.presets import Preset
from npyolox.detections import COLUMNS, Detections
from npyolox.errors import InputError
from npyolox.ops.boxes import box_iou
from npyolox.ops.grid import round_up_to_stride
from npyolox.ops.nms.functions import batched_nms

# Set on mosaics of COCO photos. From 1024 to 1536 pixels, AP and time hardly differ.
_DYNAMIC_SIZE, _DYNAMIC_OVERLAP = 1280, 96
_OVERLAP, _FIXED_OVERLAP = 0.3, 128  # of a tile's side; and the most, in pixels
_STEP = 3  # from one level of tiles to the next
_MARGIN = 4  # input pixels: a box that comes this near to a seam may go on beyond it
_SURELY_WHOLE = 0.7  # of the overlap
_SAME_OBJECT = 0.5  # the IoU of its boxes from two tiles, unless the preset asks for less
_SAME_PART = 0.4


class Tile(NamedTuple):
    """A part of a photo, in its pixels, and the (height, width) of the input that it becomes."""

    left: int
    top: int
    right: int
    bottom: int
    input_shape: Shape
    smallest: float  # the side below which a box is surely whole in a finer tile

    @property
    def scale(self) -> float:
        """The photo's pixels for each of the input's."""
        height, width = self.input_shape
        return max((self.bottom - self.top) / height, (self.right - self.left) / width)


@dataclass(frozen=True)
class Tiling:
    """How a photo is cut.

    Attributes:
        shape: The largest (height, width) of the finest tiles, in the photo's pixels.
        overlap: The least that two of them share, in those pixels.
        fixed_input: The model's input, unless it takes each tile as it is.
        stride: The model's largest.
        reach: The longer side of its usual input, and so of the objects that it knows.
    """

    shape: Shape
    overlap: int
    fixed_input: Shape | None
    stride: int
    reach: int

    @classmethod
    def of(
        cls, size: int | None, overlap: int | None, input_shape: Shape, dynamic: bool, stride: int
    ) -> Tiling:
        """Check the options, and fill in those that are not given."""
        fixed_input = None if dynamic else input_shape
        shape = fixed_input or (_DYNAMIC_SIZE, _DYNAMIC_SIZE)
        if size is not None:
            scale = as_count("tile_size", size, minimum=64) / max(shape)
            shape = round(shape[0] * scale), round(shape[1] * scale)
        if overlap is None:
            most = _FIXED_OVERLAP if fixed_input else _DYNAMIC_OVERLAP
            overlap = min(round(_OVERLAP * min(shape)), most)
        if as_count("tile_overlap", overlap, minimum=0) > min(shape) / 2:
            raise InputError(f"tile_overlap is in pixels, up to half of a tile: {min(shape) // 2}")
        return cls(shape, overlap, fixed_input, stride, max(input_shape))

    def tiles(self, image_shape: Shape) -> Iterator[Tile]:
        """Yield the tiles of every level, finest first."""
        factor, smallest = 1.0, 0.0
        whole = max(np.divide(image_shape, self.shape))  # the factor at which one tile holds it
        while True:
            rows, columns = (
                self._spans(*sides, factor) for sides in zip(image_shape, self.shape, strict=True)
            )
            for (top, bottom), (left, right) in itertools.product(rows, columns):
                shrunk = math.ceil((bottom - top) / factor), math.ceil((right - left) / factor)
                shape = self.fixed_input or round_up_to_stride(shrunk, self.stride)
                yield Tile(left, top, right, bottom, shape, smallest)
            if len(rows) == len(columns) == 1:
                break
            smallest = _SURELY_WHOLE * self.overlap * factor
            factor *= _STEP
            # A level of barely more than one tile is not worth its seams.
            if whole < 1.5 * factor:
                factor = whole if self.fixed_input else max(whole, factor)
        # A large tile may still show an object at a size that the model does not know.
        if (excess := max(shape) / self.reach) > 1.25:
            shape = round_up_to_stride(
                (math.ceil(shape[0] / excess), math.ceil(shape[1] / excess)), self.stride
            )
            yield Tile(0, 0, image_shape[1], image_shape[0], shape, factor * self.reach / 4)

    def _spans(self, length: int, side: int, factor: float) -> list[tuple[int, int]]:
        """Return the starts and stops of tiles that are spread evenly along one side."""
        side, overlap = math.ceil(side * factor), self.overlap * factor
        if length <= side:
            return [(0, length)]
        count = math.ceil((length - overlap) / (side - overlap))
        if not self.fixed_input:  # no larger than that many need to be
            needed = (length + (count - 1) * overlap) / count
            side = min(math.ceil(needed / self.stride) * self.stride, length)
        starts = np.linspace(0, length - side, count).round().astype(int).tolist()
        return [(start, start + side) for start in starts]


def detect_in_tiles(
    pixels: Array,
    tiling: Tiling,
    detect: Callable[[Array, Shape], Detections],
    workers: int,
    preset: Preset,
) -> Detections:
    """Return the detections of an ``[H, W, 3]`` photo, unclipped and best first.

    Args:
        detect: Finds unclipped boxes in a tile's pixels, at that input shape.
    """
    image_shape = pixels.shape[0], pixels.shape[1]

    def in_tile(tile: Tile) -> Detections:
        found = detect(pixels[tile.top : tile.bottom, tile.left : tile.right], tile.input_shape)
        found.xyxy = found.xyxy + np.array([tile.left, tile.top] * 2, found.xyxy.dtype)
        return found[(_sides(found) >= tile.smallest) & _is_whole(found.xyxy, tile, image_shape)]

    tiles = list(tiling.tiles(image_shape))
    with ThreadPoolExecutor(workers, "npyolox") as pool:
        parts = list(pool.map(in_tile, tiles))
    if len(parts) == 1:
        return parts[0]
    joined: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in COLUMNS
    }
    found = replace(parts[0], image_shape=image_shape, **joined)
    coarse = found[np.repeat([bool(tile.smallest) for tile in tiles], list(map(len, parts)))]
    fragments = [_is_fragment(*pair, coarse, tiling) for pair in zip(parts, tiles, strict=True)]
    found = found[~np.concatenate(fragments)]
    rivals = found.class_id * (not preset.agnostic)
    return found[batched_nms(found.xyxy, found.confidence, rivals, min(preset.iou, _SAME_OBJECT))]


def _is_fragment(found: Detections, tile: Tile, coarse: Detections, tiling: Tiling) -> Array:
    """Return which of a tile's boxes are parts of a surer object from a coarser tile."""
    visible = coarse.xyxy.clip(tile[:2] * 2, tile[2:4] * 2)
    near = (visible[:, 2:] > visible[:, :2]).all(1)
    coarse, visible = coarse[near], visible[near]
    # What the tile sees of an object that it cuts may stop short of the seam, or pass for another
    # class.
    part = (box_iou(found.xyxy, visible) > _SAME_PART) & (visible != coarse.xyxy).any(1)
    # An object that is larger than the model's own input comes out as boxes of nearly that size.
    centres = (found.xyxy[:, None, :2] + found.xyxy[:, None, 2:]) / 2
    within = ((visible[:, :2] < centres) & (centres < visible[:, 2:])).all(2)
    reach = tiling.reach * tile.scale
    large = (_sides(found) > reach / 2)[:, None] & (_sides(coarse) > reach)
    part |= within & large & (found.class_id[:, None] == coarse.class_id)
    return np.asarray((part & (found.confidence[:, None] < coarse.confidence)).any(1))


def _sides(found: Detections) -> Array:
    """Return each box's longer side."""
    return np.asarray((found.xyxy[:, 2:] - found.xyxy[:, :2]).max(1))


def _is_whole(boxes: Array, tile: Tile, image_shape: Shape) -> Array:
    """Return which ``[N, 4]`` boxes keep clear of the tile's seams. The photo's edge is no seam."""
    room = (boxes - tile[:4]) * (1, 1, -1, -1)
    is_edge = np.equal(tile[:4], (0, 0, *image_shape[::-1]))
    whole: Array = ((room > _MARGIN * tile.scale) | is_edge).all(1)
    return whole
