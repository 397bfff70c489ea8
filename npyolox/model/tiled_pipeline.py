"""`TiledPipeline` detects in a large photo by running a `Pipeline` on each of its tiles.

`npyolox.model.tiling` covers the photo several times, each time with a set of overlapping tiles.
The finest set has small tiles, which find small objects. The coarser sets have larger tiles, which
are scaled down for the model. This module merges the tiles' detections in three steps:

1. Drop each box that touches a seam, which is an edge of its tile inside the photo. The object
   probably continues beyond the seam, and another tile contains all of it.
2. Drop each box that is a fragment of a larger object that a coarser tile has found.
3. Run NMS over what is left, because neighbouring tiles find the objects in their overlap twice.

The thresholds below were chosen on the mosaics of COCO photos that docs/benchmarks.md describes.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox.conventions.class_names import Classes, Conf
from npyolox.conventions.presets import clip_inset
from npyolox.detections import PER_OBJECT_FIELDS, Detections
from npyolox.model.info import ModelInfo
from npyolox.model.pipeline import Pipeline
from npyolox.model.session import Model
from npyolox.model.tiling import Tile, Tiling
from npyolox.ops.boxes import box_iou, clip_boxes
from npyolox.ops.nms.functions import batched_nms
from npyolox.photos.images import ImageLike, Photo, read_photo
from npyolox.stages.taps import Tap, identity_tap

# A box touches a seam if the gap between them is at most this many pixels of the model's input.
_SEAM_MARGIN_INPUT_PIXELS = 4
# Boxes from two tiles show the same object if their IoU is above this value. If the pipeline's own
# NMS threshold is lower, that threshold is used instead.
_SAME_OBJECT_IOU = 0.5
# A tile may show only a part of a large object. A box from that tile is a fragment of the object if
# its IoU with the visible part is above this value.
_FRAGMENT_IOU = 0.4


@dataclass(frozen=True)
class TiledPipeline:
    """Wraps a `Pipeline`, and has the same methods for reading and detecting. It can be pickled."""

    pipeline: Pipeline
    tiling: Tiling

    @property
    def model(self) -> Model:
        return self.pipeline.model

    @property
    def info(self) -> ModelInfo:
        return self.pipeline.info

    def with_overrides(
        self, conf: Conf | None = None, iou: float | None = None, classes: Classes | None = None
    ) -> TiledPipeline:
        """Return a pipeline with other thresholds or classes. ``None`` keeps the current value."""
        return replace(self, pipeline=self.pipeline.with_overrides(conf, iou, classes))

    def read(
        self, image: ImageLike, channels: str = "rgb", name: str | None = None, packed: bool = False
    ) -> Photo:
        """Decode an image with `read_photo`, always at its full size."""
        return read_photo(image, channels, name=name, packed=packed)

    def detect(
        self, images: Sequence[Array], threads: int | None = None, tap: Tap = identity_tap
    ) -> list[Detections]:
        """Detect objects in uint8 RGB ``[H, W, 3]`` images.

        Args:
            threads: How many tiles to run at once. The default is the model's thread count.
            tap: A callback that receives the intermediate results of every tile. If one is given,
                the tiles run one after another, and each inference uses all the threads.
        """
        return [self._detect_in_image(pixels, threads, tap) for pixels in images]

    def _detect_in_image(self, pixels: Array, threads: int | None, tap: Tap) -> Detections:
        height, width = pixels.shape[:2]
        input_height, input_width = self.info.input_shape
        if height <= input_height and width <= input_width:
            return self.pipeline.detect([pixels], threads, tap)[0]

        tiles = list(self.tiling.tiles((height, width)))
        if tap is identity_tap:
            with ThreadPoolExecutor(threads or self.model.threads, "npyolox") as pool:
                tasks = [pool.submit(self._detect_in_tile, pixels, tile, 1, tap) for tile in tiles]
                tile_results = [task.result() for task in tasks]
        else:
            tile_results = [self._detect_in_tile(pixels, tile, threads, tap) for tile in tiles]

        detections = self._merge(tile_results, tiles, (height, width))
        preset = self.pipeline.preset  # The preset holds the rules for NMS and for clipping.
        if preset.clip != "none":
            inset = clip_inset(preset)  # 1 clips at the last pixel, and 0 at the photo's edge.
            detections.xyxy = clip_boxes(detections.xyxy, (height - inset, width - inset))
        return detections[: self.pipeline.max_det]

    def _detect_in_tile(
        self, pixels: Array, tile: Tile, threads: int | None, tap: Tap
    ) -> Detections:
        """Return the tile's detections that are large enough and touch no seam, in photo pixels."""
        # Clipping and the limit on the number of detections apply only after the merge. `rect`,
        # which shrinks the input to fit the image, is off because the tile sets the input size.
        tile_pipeline = replace(
            self.pipeline,
            info=replace(self.info, input_shape=tile.input_shape),
            preset=replace(self.pipeline.preset, clip="none"),
            max_det=None,
            rect=False,
        )
        tile_pixels = pixels[tile.top : tile.bottom, tile.left : tile.right]
        (detections,) = tile_pipeline.detect([tile_pixels], threads, tap)
        offset = np.array([tile.left, tile.top, tile.left, tile.top], detections.xyxy.dtype)
        detections.xyxy = detections.xyxy + offset

        # A coarse tile leaves the small objects to the finer tiles.
        is_large_enough = _longer_sides(detections) >= tile.min_object_size
        image_shape = (pixels.shape[0], pixels.shape[1])
        return detections[is_large_enough & _is_clear_of_seams(detections.xyxy, tile, image_shape)]

    def _merge(
        self, tile_results: list[Detections], tiles: list[Tile], image_shape: Shape
    ) -> Detections:
        """Join the tiles' detections without fragments and duplicates, sorted best first."""
        if len(tiles) == 1:
            return tile_results[0]
        joined_fields: dict[str, Any] = {
            name: np.concatenate([getattr(result, name) for result in tile_results])
            for name in PER_OBJECT_FIELDS
        }
        detections = replace(tile_results[0], image_shape=image_shape, **joined_fields)

        is_coarse_tile = [not tile.is_in_finest_set for tile in tiles]
        counts = [len(result) for result in tile_results]
        coarse_detections = detections[np.repeat(is_coarse_tile, counts)]
        fragment_masks = [
            _is_fragment(result, tile, coarse_detections, self.tiling.usual_input_side)
            for result, tile in zip(tile_results, tiles, strict=True)
        ]
        detections = detections[~np.concatenate(fragment_masks)]

        preset = self.pipeline.preset
        group_ids = np.zeros_like(detections.class_id) if preset.agnostic else detections.class_id
        iou_threshold = min(preset.iou, _SAME_OBJECT_IOU)
        kept = batched_nms(detections.xyxy, detections.confidence, group_ids, iou_threshold)
        return detections[kept]


# The code that processes many images accepts either kind of pipeline.
AnyPipeline = Pipeline | TiledPipeline


def _is_clear_of_seams(boxes: Array, tile: Tile, image_shape: Shape) -> Array:
    """Return ``[N]``: whether each of the ``[N, 4]`` boxes keeps a margin from every seam."""
    height, width = image_shape
    # Each of the four distances is positive if that side of the box is inside the tile.
    distances = (boxes - tile.xyxy) * (1, 1, -1, -1)
    is_photo_border = np.equal(tile.xyxy, (0, 0, width, height))
    margin = _SEAM_MARGIN_INPUT_PIXELS * tile.photo_pixels_per_input_pixel
    return np.asarray(((distances > margin) | is_photo_border).all(axis=1))


def _is_fragment(
    detections: Detections, tile: Tile, coarse: Detections, usual_input_side: int
) -> Array:
    """Return ``[N]``: whether each of a tile's boxes is part of a more confident, larger object.

    Args:
        coarse: The detections of all tiles that are not in the finest set.
        usual_input_side: The longer side of the input size that the model normally runs at.
    """
    tile_start = (tile.left, tile.top, tile.left, tile.top)
    tile_end = (tile.right, tile.bottom, tile.right, tile.bottom)
    visible_boxes = coarse.xyxy.clip(tile_start, tile_end)
    overlaps_tile = (visible_boxes[:, 2:] > visible_boxes[:, :2]).all(axis=1)
    coarse = coarse[overlaps_tile]
    visible_boxes = visible_boxes[overlaps_tile]

    # The masks below broadcast to [N, M]: a row for each detection, a column for each coarse box.
    # First case: a seam cuts through an object, but the box for the visible part ends before the
    # seam, so `_is_clear_of_seams` has kept the box. The classes are not compared, because a part
    # of an object can look like something else.
    is_cut_by_tile = (visible_boxes != coarse.xyxy).any(axis=1)
    is_visible_part = (box_iou(detections.xyxy, visible_boxes) > _FRAGMENT_IOU) & is_cut_by_tile

    # Second case: an object is larger than the model's usual input, so the model cannot predict a
    # box that is large enough. It returns one or more boxes inside the object instead. They have
    # the object's class, and each is nearly as large as the usual input.
    usual_input_in_photo_pixels = usual_input_side * tile.photo_pixels_per_input_pixel
    centres = (detections.xyxy[:, None, :2] + detections.xyxy[:, None, 2:]) / 2
    is_inside = ((visible_boxes[:, :2] < centres) & (centres < visible_boxes[:, 2:])).all(axis=2)
    is_large_box = (_longer_sides(detections) > usual_input_in_photo_pixels / 2)[:, None]
    is_oversized_object = _longer_sides(coarse) > usual_input_in_photo_pixels
    same_class = detections.class_id[:, None] == coarse.class_id
    is_inner_part = is_inside & is_large_box & is_oversized_object & same_class

    is_less_confident = detections.confidence[:, None] < coarse.confidence
    return np.asarray(((is_visible_part | is_inner_part) & is_less_confident).any(axis=1))


def _longer_sides(detections: Detections) -> Array:
    """Return ``[N]``: the longer side of each box, in pixels."""
    return np.asarray((detections.xyxy[:, 2:] - detections.xyxy[:, :2]).max(axis=1))
