"""One photo: what a port made of it, and what our pipeline makes of it under any setup."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox.conventions.presets import Preset
from npyolox.detections import Detections
from npyolox.model.pipeline import Pipeline
from npyolox.ops.letterbox import Letterbox
from npyolox.validate.compare.setups import Seen, Setup

_KEPT_INFERENCES = 6


class ComparedPhoto:
    """A photo and a port's stages for it. Its answers depend on nothing but their arguments.

    Args:
        name: What reports call it.
        load: Returns its pixels, upright or as stored.
        rotated: Returns whether those differ.

    Attributes:
        found: Their detections.
        input, outputs: Their tensors. They stand in for ours, so that a later stage is judged
            from the port's own earlier one, and one fault is blamed once.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        name: str,
        load: Callable[[bool], Array],
        rotated: Callable[[], bool],
        found: Detections | None = None,
        input: Array | None = None,
        outputs: list[Array] | None = None,
    ) -> None:
        self.pipeline, self.name, self.rotated = pipeline, name, functools.cache(rotated)
        self.found, self.input, self.outputs = found, input, outputs
        self._load = load
        self._shapes: dict[bool, Shape] = {}
        self._letterboxes: dict[Setup, Letterbox] = {}
        self._inferences: dict[Setup | None, list[Array]] = {}

    def given(
        self,
        found: Detections | None = None,
        input: Array | None = None,
        outputs: list[Array] | None = None,
    ) -> ComparedPhoto:
        """Return the same photo with just these of the port's stages."""
        own = self.pipeline, self.name, self._load, self.rotated
        other = ComparedPhoto(*own, found, input, outputs)
        other._shapes = self._shapes
        if input is self.input:
            other._inferences = self._inferences
        return other

    def pixels(self, upright: bool = True) -> Array:
        return self._load(upright or not self.rotated())

    def shape(self, upright: bool = True) -> Shape:
        if upright not in self._shapes:
            self._shapes[upright] = self.pixels(upright).shape[:2]
        return self._shapes[upright]

    def letterbox(self, setup: Setup) -> Letterbox:
        """Return where the photo lies in the input."""
        if (key := setup.for_input) not in self._letterboxes:
            blank = np.broadcast_to(0, self.shape(setup.upright))
            self._letterboxes[key] = self._with_recipe(setup).letterbox_for(blank)
        return self._letterboxes[key]

    def our_input(self, setup: Setup) -> Array:
        """Return the ``[1, 3, H, W]`` tensor."""
        pixels = self.pixels(setup.upright)
        tensor, letterbox = self._with_recipe(setup).preprocess(pixels)
        seen = {"image": pixels, "letterbox": letterbox, "recipe": setup.recipe}
        edited: Array = setup.edit("input", tensor, seen)
        return edited

    def our_outputs(self, setup: Setup) -> list[Array]:
        """Return the model's outputs, for their input if they gave it."""
        key = setup.for_input if self.input is None else None
        if (outputs := self._inferences.pop(key, None)) is None:
            tensor = self.our_input(setup) if self.input is None else self.input
            outputs = self.pipeline.infer(tensor, threads=1)
        self._inferences[key] = outputs  # the latest comes last
        for old in list(self._inferences)[:-_KEPT_INFERENCES]:
            self._inferences.pop(old, None)
        seen = {"letterbox": self.letterbox(setup), "layout": self.pipeline.info.layout}
        edited: list[Array] = setup.edit("outputs", outputs, seen)
        return edited

    def detect(
        self, setup: Setup, rules: Preset | None = None, seen: Seen | None = None
    ) -> Detections:
        """Return our detections, from their outputs if they gave them.

        ``rules`` replace the setup's preset, and lift any cap. ``seen`` gets each stage.
        """
        seen = {} if seen is None else seen
        cap = None if rules else setup.cap or self.pipeline.max_det
        pipeline = replace(self.pipeline, preset=rules or setup.preset, max_det=cap)
        pipeline = replace(pipeline, max_per_class=None) if rules else pipeline
        letterbox = self.letterbox(setup)
        with np.errstate(all="ignore"):  # a fault may well overflow
            outputs = self.our_outputs(setup) if self.outputs is None else self.outputs
            way_back = setup.edit("letterbox", letterbox, seen)
            shape, tap = letterbox.input_shape, setup.tap(seen)
            return pipeline.postprocess(outputs, shape, way_back and [way_back], tap)[0]

    def _with_recipe(self, setup: Setup) -> Pipeline:
        return replace(self.pipeline, info=replace(self.pipeline.info, recipe=setup.recipe))


@functools.lru_cache(maxsize=256)
def without_nms(preset: Preset, conf: float, labels: str, clip: str) -> Preset:
    """Return rules under which every candidate comes out as a detection, in order."""
    changes = {"conf": min(max(conf, 0), 1), "labels": labels, "clip": clip}
    return replace(preset, iou=1, merge="hard", **changes)  # type: ignore[arg-type]
