"""One comparison: the model, the photos and the port, with the means to go through them all."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from npyolox._base.arrays import Array
from npyolox.model.pipeline import Pipeline
from npyolox.photos.images import ImageLike, load_image, read_orientation
from npyolox.validate.compare.photo import ComparedPhoto
from npyolox.validate.compare.port import Port
from npyolox.validate.compare.setups import Setup

T = TypeVar("T")

_HELD_PHOTOS = 12  # decoded ones: those that a fit goes through again and again


@dataclass(frozen=True)
class Trial:
    """What every stage is judged with.

    Attributes:
        images: By name.
        tolerances: Those that the user set, by ``box``, ``score``, ``input`` and ``output``.
        workers: Threads with one CPU each.
    """

    pipeline: Pipeline
    images: Mapping[str, ImageLike]
    channels: str
    port: Port
    tolerances: Mapping[str, float]
    workers: Executor

    def map(self, function: Callable[[str], T], names: Iterable[str]) -> dict[str, T]:
        """Run a function for each of these photos, on all CPUs."""
        listed = list(names)
        return dict(zip(listed, self.workers.map(function, listed), strict=True))

    def photo(self, name: str) -> ComparedPhoto:
        """Return a photo without any of the port's stages."""
        rotated = functools.partial(self._is_rotated, name)
        return ComparedPhoto(self.pipeline, name, functools.partial(self._pixels, name), rotated)

    def their_input(self, photo: ComparedPhoto, setup: Setup) -> Array | None:
        """Return the ``[1, 3, H, W]`` tensor that they fed, if they gave it."""
        if photo.name not in self.port.inputs:
            return None
        shape = (1, 3, *photo.letterbox(setup).input_shape)
        return self.port.input_of(photo.name, shape, self.pipeline.model.input.channels_last)

    def their_outputs(self, photo: ComparedPhoto, setup: Setup) -> list[Array] | None:
        """Return what their runtime returned, if they gave it."""
        if photo.name not in self.port.outputs:
            return None
        return self.port.outputs_of(photo.name, [own.shape for own in photo.our_outputs(setup)])

    def fed_as_theirs(self, name: str, setup: Setup) -> ComparedPhoto:
        """Return a photo whose input is theirs, if they gave a finite one."""
        tensor = self.their_input(photo := self.photo(name), setup)
        return (
            photo if tensor is None or not np.isfinite(tensor).all() else photo.given(input=tensor)
        )

    @functools.cached_property
    def _pixels(self) -> Callable[[str, bool], Array]:
        def load(name: str, upright: bool) -> Array:
            return load_image(self.images[name], self.channels, upright=upright)

        return functools.lru_cache(_HELD_PHOTOS)(load)

    def _is_rotated(self, name: str) -> bool:
        return read_orientation(self.images[name]) != 1
