"""A model with its conventions: pixels in, detections out."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox.conventions.class_names import (
    Classes,
    Conf,
    default_threshold,
    get_class_ids,
    per_class_thresholds,
)
from npyolox.conventions.presets import Preset, clip_inset, get_preset
from npyolox.detections import Detections
from npyolox.errors import InputError
from npyolox.model.file import name_model_in_errors
from npyolox.model.metadata import ModelInfo
from npyolox.model.session import Model
from npyolox.model.tiles import Tiling, detect_in_tiles
from npyolox.ops.activation import logit_floor
from npyolox.ops.boxes import clip_boxes
from npyolox.ops.grid import round_up_to_stride
from npyolox.ops.letterbox import Letterbox
from npyolox.photos.images import ImageLike, Photo, read_photo
from npyolox.stages.postprocess import postprocess
from npyolox.stages.preprocess import fit_letterbox, preprocess
from npyolox.stages.taps import Tap, identity_tap


@dataclass(frozen=True)
class Pipeline:
    """Preprocess, infer and postprocess, as a `Detector`'s options say. It can be pickled."""

    model: Model
    info: ModelInfo
    preset: Preset
    classes: list[int] | None = None
    max_det: int | None = None
    rect: bool = False
    max_per_class: int | None = None
    class_conf: dict[int, float] = field(default_factory=dict)
    tiling: Tiling | None = None

    def with_rules(
        self, conf: Conf | None = None, iou: float | None = None, classes: Classes | None = None
    ) -> Pipeline:
        """Return a pipeline with each of these that is not ``None`` in place of its own."""
        if conf is None and iou is None and classes is None:
            return self
        known = self.info.names, self.info.num_classes
        return replace(
            self,
            preset=get_preset(self.preset, default_threshold(conf), iou),
            classes=self.classes if classes is None else get_class_ids(classes, *known),
            class_conf=self.class_conf if conf is None else per_class_thresholds(conf, *known),
        )

    def detect(
        self, photos: Sequence[Array], threads: int | None = None, tap: Tap = identity_tap
    ) -> list[Detections]:
        """Detect in ``[H, W, 3]`` RGB photos, at most a batch of them.

        ``tap`` sees ``input`` and ``outputs``, then the stages of `postprocess`.
        """
        if self.tiling and tap is not identity_tap:
            raise InputError("a tap follows one pass over a photo; leave out tile")
        if self.tiling:
            return [self._detect_in_tiles(pixels, self.tiling, threads) for pixels in photos]
        results = []
        for shape, alike in itertools.groupby(photos, self.input_shape_for):
            tensors, letterboxes = zip(*map(self.preprocess, alike), strict=True)
            tensor = tap("input", np.concatenate(tensors) if len(tensors) > 1 else tensors[0])
            outputs = tap("outputs", self.infer(tensor, threads, self.preset.conf))
            results += self.postprocess(outputs, shape, letterboxes, tap)
        return results

    def _detect_in_tiles(self, pixels: Array, tiling: Tiling, threads: int | None) -> Detections:
        plain = replace(self, tiling=None)
        if np.less_equal(pixels.shape[:2], self.info.input_shape).all():
            return plain.detect([pixels], threads)[0]
        unclipped = replace(
            plain, preset=replace(self.preset, clip="none"), max_det=None, rect=False
        )

        def detect(part: Array, shape: Shape) -> Detections:
            sized = replace(unclipped, info=replace(self.info, input_shape=shape))
            return sized.detect([part], threads=1)[0]

        workers = threads or self.model.threads
        found = detect_in_tiles(pixels, tiling, detect, workers, self.preset)
        if self.preset.clip != "none":
            limits = np.subtract(pixels.shape[:2], clip_inset(self.preset))
            found.xyxy = clip_boxes(found.xyxy, limits)
        return found[: self.max_det]

    def read(
        self, image: ImageLike, channels: str = "rgb", name: str | None = None, packed: bool = False
    ) -> Photo:
        """Decode a photo as the recipe says."""
        reduced = self.info.recipe.decode == "reduced" and not self.tiling
        least_side = max(self.info.input_shape) if reduced else None
        return read_photo(image, channels, name=name, least_side=least_side, packed=packed)

    def preprocess(self, pixels: Array) -> tuple[Array, Letterbox]:
        """Return the ``[1, 3, H, W]`` tensor and the letterbox of a photo."""
        shape = self.info.input_shape
        return preprocess(pixels, shape, self.info.recipe, pad_to=self.input_shape_for(pixels))

    def infer(self, tensor: Array, threads: int | None = None, conf: float = 0) -> list[Array]:
        """Run the model. A prepared one may skip the classes of anchors that cannot reach conf."""
        with name_model_in_errors(self.model.file.name):
            return self.model.run(tensor, threads, self.floor(conf))

    def floor(self, conf: float) -> float:
        """Return the objectness logit below which no anchor reaches its threshold."""
        return logit_floor(self.info.layout.product(min([conf, *self.class_conf.values()])))

    def postprocess(
        self,
        outputs: list[Array],
        shape: Shape,
        letterboxes: Sequence[Letterbox] | None,
        tap: Tap = identity_tap,
    ) -> list[Detections]:
        """Run `postprocess` with these settings."""
        with name_model_in_errors(self.model.file.name):
            results = postprocess(
                outputs,
                shape,
                preset=self.preset,
                conf=self.class_conf or None,
                letterboxes=letterboxes,
                classes=self.classes,
                max_det=None if self.max_per_class else self.max_det,
                names=self.info.names or (),
                layout=self.info.layout,
                tap=tap,
            )
        if not self.max_per_class:
            return results
        return [_capped(found, self.max_per_class)[: self.max_det] for found in results]

    def input_shape_for(self, pixels: Array) -> Shape:
        """Return the (height, width) of the tensor that this ``[H, W, 3]`` photo becomes."""
        if not self.rect:
            return self.info.input_shape
        fitted = fit_letterbox(pixels, self.info.input_shape, self.info.recipe)
        return round_up_to_stride(fitted.resized_shape, max(self.info.strides, default=32))

    def letterbox_for(self, pixels: Array) -> Letterbox:
        """Return where a photo lies in its tensor, without resizing it."""
        padded = self.input_shape_for(pixels)
        return fit_letterbox(pixels, self.info.input_shape, self.info.recipe, padded)


def _capped(found: Detections, most: int) -> Detections:
    """Keep the best ``most`` detections of each class."""
    order = found.class_id.argsort(kind="stable")
    by_class = found.class_id[order]
    rank = np.arange(len(found)) - by_class.searchsorted(by_class)
    return found[np.sort(order[rank < most])]


def apply_photo_metadata(found: Detections, photo: Photo) -> None:
    """Tell detections of their photo's file, and bring them to its full size."""
    found.pages = photo.pages
    if photo.full_shape:
        scale = np.divide(photo.full_shape, photo.pixels.shape[:2])[[1, 0, 1, 0]]
        found.xyxy = (found.xyxy * scale).astype(found.xyxy.dtype)
        found.image_shape = photo.full_shape
