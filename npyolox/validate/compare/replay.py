"""Run the reference on one photo under any hypothesis, and hold the port's results for it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from npyolox._base.arrays import Array
from npyolox.detections import Detections
from npyolox.model.pipeline import Pipeline
from npyolox.ops.letterbox import Letterbox
from npyolox.photos.images import ImageLike, load_image, read_orientation
from npyolox.validate.compare.hypothesis import Fault, Hypothesis, ReplayState
from npyolox.validate.compare.port import Port

T = TypeVar("T")
R = TypeVar("R")

# These limits on two caches bound the memory. They do not affect any result.
_CACHED_IMAGES = 12
_CACHED_INFERENCES_PER_PHOTO = 4


@dataclass
class ComparisonContext:
    """Everything that the stages of one comparison share.

    Attributes:
        images: The photos, by the names that the report uses.
        tolerances: Those that the user gave, under ``box``, ``score``, ``input`` and ``output``.
        workers: A pool of threads, each of which uses one CPU.
    """

    pipeline: Pipeline
    images: Mapping[str, ImageLike]
    channels: str
    port: Port
    tolerances: Mapping[str, float]
    workers: Executor

    def __post_init__(self) -> None:
        self.load_pixels = functools.lru_cache(_CACHED_IMAGES)(self._load_pixels)
        self.photos: weakref.WeakSet[ComparedPhoto] = weakref.WeakSet()

    def close(self) -> None:
        """Free the cached arrays now. They are in reference cycles, which Python frees late."""
        self.load_pixels.cache_clear()
        for photo in list(self.photos):
            photo.release_tensors()

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Call a function for each item, on all CPUs."""
        return list(self.workers.map(function, items))

    def _load_pixels(self, name: str, upright: bool) -> Array:
        return load_image(self.images[name], self.channels, upright=upright)


@dataclass(eq=False)
class ComparedPhoto:
    """One photo, with the results that the port gave for it.

    Attributes:
        port_input, port_outputs: If these are set, the reference continues from them instead of
            from its own. A fault in an early stage is then not blamed on later stages too.
        port_detections: The port's boxes in the photo's pixels, with scores from 0 to 1.
        noisy_runs: A cache for the `sensitivity` module.
    """

    comparison: ComparisonContext
    name: str
    port_input: Array | None = None
    port_outputs: list[Array] | None = None
    port_detections: Detections = field(
        default_factory=lambda: Detections.from_table(np.empty((0, 6)))
    )
    noisy_runs: Any = None
    _letterboxes: dict[frozenset[Fault], Letterbox] = field(default_factory=dict)
    _outputs: dict[frozenset[Fault], list[Array]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.comparison.photos.add(self)

    @classmethod
    def with_port_input(
        cls, comparison: ComparisonContext, name: str, base: Hypothesis
    ) -> ComparedPhoto:
        """Return the photo with the port's input tensor, if the port gave one without NaN."""
        photo = cls(comparison, name)
        if name in comparison.port.inputs:
            tensor = photo.read_port_input(base)
            photo.port_input = tensor if np.isfinite(tensor).all() else None
        return photo

    def read_port_input(self, base: Hypothesis) -> Array:
        """Return the ``[1, 3, H, W]`` tensor that the port fed to its model."""
        shape = (1, 3, *self.letterbox(base).input_shape)
        channels_last = self.comparison.pipeline.model.input.channels_last
        return self.comparison.port.input_of(self.name, shape, channels_last)

    def read_port_outputs(self, base: Hypothesis) -> list[Array]:
        """Return the outputs of the port's model, in the order and shapes of the reference's."""
        input_shape = self.letterbox(base).input_shape
        layout = self.comparison.pipeline.info.layout
        return self.comparison.port.outputs_of(self.name, self.outputs(base), input_shape, layout)

    def read_finite_port_outputs(self, base: Hypothesis) -> list[Array] | None:
        """Return the port's outputs, or ``None`` if they hold NaN or infinity."""
        outputs = self.read_port_outputs(base)
        return outputs if all(np.isfinite(output).all() for output in outputs) else None

    def release_tensors(self) -> None:
        """Free the memory of a photo that has been judged."""
        self._outputs.clear()
        self.port_input = self.port_outputs = self.noisy_runs = None

    def letterbox(self, hypothesis: Hypothesis) -> Letterbox:
        """Return the place of the photo in the input tensor."""
        key = hypothesis.input_faults
        if key not in self._letterboxes:
            pixels = self._pixels(hypothesis)
            self._letterboxes[key] = self._pipeline(hypothesis).letterbox_for(pixels)
        return self._letterboxes[key]

    def input(self, hypothesis: Hypothesis) -> Array:
        """Return the ``[1, 3, H, W]`` tensor for the model, which is the port's if it is set."""
        if self.port_input is not None:
            return self.port_input
        state = self._replay_state(hypothesis)
        pixels = hypothesis.edit("image", self._pixels(hypothesis), state)
        tensor, _ = self._pipeline(hypothesis).preprocess(pixels)
        edited: Array = hypothesis.edit("input", tensor, state)
        return edited

    def model_outputs(self, hypothesis: Hypothesis) -> list[Array]:
        """Return what the model itself outputs, before any fault changes that."""
        key = hypothesis.input_faults if self.port_input is None else frozenset()
        outputs = self._outputs.pop(key, None)
        if outputs is None:
            outputs = self.comparison.pipeline.infer(self.input(hypothesis), threads=1)
        self._outputs[key] = outputs  # The most recently used entry comes last.
        for old_key in list(self._outputs)[:-_CACHED_INFERENCES_PER_PHOTO]:
            del self._outputs[old_key]
        return outputs

    def outputs(
        self, hypothesis: Hypothesis, model_outputs: list[Array] | None = None
    ) -> list[Array]:
        """Return the outputs after the faults. ``model_outputs`` saves running the model."""
        if self.port_outputs is not None:
            return model_outputs or self.port_outputs
        model_outputs = model_outputs or self.model_outputs(hypothesis)
        edited: list[Array] = hypothesis.edit(
            "outputs", model_outputs, self._replay_state(hypothesis)
        )
        return edited

    def detect(
        self, hypothesis: Hypothesis, model_outputs: list[Array] | None = None
    ) -> Detections:
        """Return the detections that a port with these faults would have."""
        state = self._replay_state(hypothesis)
        letterbox = state["letterbox"]

        def edit_step(step: str, value: Any) -> Any:
            state[f"edited {step}"] = hypothesis.edit(step, value, state)
            return state[f"edited {step}"]

        pipeline = replace(self.comparison.pipeline, preset=hypothesis.preset)
        mapping = hypothesis.edit("mapping", letterbox, state)
        letterboxes = None if mapping is None else [mapping]
        with np.errstate(all="ignore"):  # A fault can make values overflow.
            outputs = self.outputs(hypothesis, model_outputs)
            (result,) = pipeline.postprocess(outputs, letterbox.input_shape, letterboxes, edit_step)
        return _as_compared(result, hypothesis)

    def port_result(self, hypothesis: Hypothesis) -> Detections:
        """Return the port's detections in the form in which `detect` returns the reference's."""
        return _as_compared(self.port_detections, hypothesis)

    @functools.cached_property
    def is_rotated(self) -> bool:
        """Whether the photo has an EXIF orientation that a port could ignore."""
        return read_orientation(self.comparison.images[self.name]) != 1

    def _pixels(self, hypothesis: Hypothesis) -> Array:
        ignores_exif = hypothesis.has_cause("exif") and self.is_rotated
        return self.comparison.load_pixels(self.name, not ignores_exif)

    def _pipeline(self, hypothesis: Hypothesis) -> Pipeline:
        pipeline = self.comparison.pipeline
        return replace(pipeline, info=replace(pipeline.info, recipe=hypothesis.recipe))

    def _replay_state(self, hypothesis: Hypothesis) -> ReplayState:
        layout = self.comparison.pipeline.info.layout
        letterbox = self.letterbox(hypothesis)
        return {"recipe": hypothesis.recipe, "layout": layout, "letterbox": letterbox}


def _as_compared(detections: Detections, hypothesis: Hypothesis) -> Detections:
    """Give all boxes one class if the hypothesis is that the port's classes are arbitrary."""
    if hypothesis.has_cause("wrong-classes"):
        return replace(detections, class_id=np.zeros_like(detections.class_id))
    return detections
