"""`Detector`: from options to a pipeline, and from any kind of image to its detections."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, overload

import numpy as np
from PIL import Image

from npyolox._base.arrays import Array, ShapeLike, as_choice, as_count, as_flag, as_shape
from npyolox._base.cpus import usable_cpus
from npyolox._base.files import PathLike
from npyolox.conventions.class_names import Classes, Conf, default_threshold
from npyolox.conventions.layouts import LAYOUTS, Layout
from npyolox.conventions.presets import Preset, get_preset
from npyolox.conventions.recipes import RECIPES, Recipe
from npyolox.deploy import streaming
from npyolox.deploy.live import watch
from npyolox.detections import Detections
from npyolox.errors import ImageError, InputError
from npyolox.io.live import LiveReader
from npyolox.io.live_sources import LiveSource
from npyolox.io.names import Names, names_file, read_name_lists
from npyolox.io.sampling import expand_sources, shuffled_sample
from npyolox.model.file import name_model_in_errors
from npyolox.model.metadata import ModelInfo
from npyolox.model.official import DEFAULT_MODEL, find_model
from npyolox.model.pipeline import Pipeline, apply_photo_metadata
from npyolox.model.recognition import fixed_size, recognise
from npyolox.model.session import Model, Providers, check_providers
from npyolox.model.tiles import Tiling
from npyolox.model.trial import LEAST_PHOTOS, settle_recipe
from npyolox.photos.images import ImageLike
from npyolox.stages.taps import Tap, identity_tap

T = TypeVar("T")
Sources = Iterable[ImageLike | streaming.Item] | ImageLike

_DYNAMIC_BATCH = 8  # bounds the memory that a long list of images takes


class Detector:
    """Finds objects in photos with a YOLOX ONNX model. Safe to call from several threads.

    It keeps the weights that it loaded, also when pickled. Its settings are fixed.

    Args:
        model: An official name such as ``yolox-s``, ``shapes``, or any export's path or bytes.
        preset: The post-processing rules; ``conf``, ``iou`` and ``agnostic`` override parts.
            Without one, ``default``, or those of the NMS that the model was exported with.
        conf: One threshold, or a dict of them by class name or id, with ``"*"`` for the rest.
        recipe: How a photo becomes a tensor. ``auto`` works it out from the model.
        layout: How the outputs are arranged. ``auto`` works it out from the model.
        classes: Keep only these classes, by id or name.
        max_det: Keep at most this many detections an image.
        names: The class names: a list, a dict by id, ``"cat,dog"``, ``"coco"`` or a file.
        photos: Photos, folders or videos like those that it will see. They settle the channel
            order and normalisation, where these are only assumed.
        imgsz: The input's side or (height, width), for a model with a dynamic size.
        rect: Pad only to the next multiple of the largest stride. Needs a dynamic size.
        tile: Detect in a large photo at its own resolution, tile by tile.
        tile_size, tile_overlap: In the photo's pixels. Either one turns ``tile`` on.
        threads: How many CPUs to use. By default, all that the process may.
        providers: onnxruntime execution providers, in order of preference. By default the CPU.
    """

    __slots__ = ("__weakref__", "files", "pipeline")  # so `detector.conf = 0.8` is an error

    def __init__(
        self,
        model: PathLike | bytes = DEFAULT_MODEL,
        *,
        preset: str | Preset | None = None,
        recipe: str | Recipe = "auto",
        layout: str | Layout = "auto",
        conf: Conf | None = None,
        iou: float | None = None,
        classes: Classes | None = None,
        max_det: int | None = None,
        agnostic: bool | None = None,
        names: Names | None = None,
        photos: Iterable[ImageLike] | PathLike = (),
        imgsz: ShapeLike | None = None,
        rect: bool = False,
        tile: bool = False,
        tile_size: int | None = None,
        tile_overlap: int | None = None,
        threads: int | None = None,
        providers: Providers = None,
    ) -> None:
        get_preset(preset, default_threshold(conf), iou, agnostic)
        limit = None if max_det is None else as_count("max_det", max_det, minimum=0)
        cpus = usable_cpus() if threads is None else as_count("threads", threads)
        readings, samples = () if names is None else read_name_lists(names), expand_sources(photos)
        # Every option is checked first, so that a mistyped one is not blamed on the model.
        own_layout = None if layout == "auto" else LAYOUTS.resolve(layout)
        own_recipe = None if recipe == "auto" else RECIPES.resolve(recipe)
        size = None if imgsz is None else as_shape("imgsz", imgsz)
        rect, providers = as_flag("rect", rect), check_providers(providers)

        file = find_model(model)
        with name_model_in_errors(file.name):
            loaded = Model(file, cpus, providers)
            if rect and loaded.size != (None, None):
                raise fixed_size(loaded, "rect, which needs a dynamic size, cannot be used")
            loaded, info = recognise(
                loaded, layout=own_layout, recipe=own_recipe, imgsz=size, names=readings
            )
        rules = get_preset(preset, default_threshold(conf), iou, agnostic, info.preset)
        per_class = info.max_per_class if preset is None else None
        self.pipeline = Pipeline(loaded, info, rules, None, limit, rect, per_class).with_rules(
            conf, classes=classes
        )
        if as_flag("tile", tile) or tile_size is not None or tile_overlap is not None:
            dynamic, stride = loaded.size == (None, None), max(info.strides, default=32)
            tiling = Tiling.of(tile_size, tile_overlap, info.input_shape, dynamic, stride)
            self.pipeline = replace(self.pipeline, tiling=tiling)
        if samples:
            self.pipeline = tried_on(self, samples).pipeline
        listed = names_file(names)
        # No output may replace these.
        self.files = (*file.paths, *([listed.absolute()] if listed else []))

    @property
    def model(self) -> Model:
        """The network that was loaded."""
        return self.pipeline.model

    @property
    def info(self) -> ModelInfo:
        """The model's size, layout, strides, classes and recipe, with the evidence for each."""
        return self.pipeline.info

    @overload
    def __call__(
        self,
        image: ImageLike,
        *,
        channels: str = ...,
        conf: Conf | None = ...,
        iou: float | None = ...,
        classes: Classes | None = ...,
        tap: Tap = ...,
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        image: list[ImageLike] | tuple[ImageLike, ...],
        *,
        channels: str = ...,
        conf: Conf | None = ...,
        iou: float | None = ...,
        classes: Classes | None = ...,
        tap: Tap = ...,
    ) -> list[Detections]: ...

    def __call__(
        self,
        image: ImageLike | list[ImageLike] | tuple[ImageLike, ...],
        *,
        channels: str = "rgb",
        conf: Conf | None = None,
        iou: float | None = None,
        classes: Classes | None = None,
        tap: Tap = identity_tap,
    ) -> Detections | list[Detections]:
        """Detect in one image, or in each of a list, filling the model's batch.

        Args:
            image: A path, bytes, an open binary file, a PIL image or a uint8 ``[H, W, 3]`` array.
            channels: ``bgr`` for an array from OpenCV.
            conf, iou, classes: In place of the detector's own, for this call alone.
            tap: Called as ``tap(stage, value)`` with each intermediate, which it must return.

        Returns:
            Boxes in the pixels of the upright photo.
        """
        as_choice("channels", channels, ("rgb", "bgr"))
        pipeline = self.pipeline.with_rules(conf, iou, classes)
        results, queue = [], iter(image if isinstance(image, list | tuple) else [image])
        while batch := list(itertools.islice(queue, self.model.batch or _DYNAMIC_BATCH)):
            photos = [pipeline.read(one, channels) for one in batch]
            detected = pipeline.detect([tap("image", own.pixels) for own in photos], tap=tap)
            for one, photo, found in zip(batch, photos, detected, strict=True):
                found.source = os.fspath(one) if isinstance(one, str | os.PathLike) else None
                apply_photo_metadata(found, photo)
            results += detected
        return results if isinstance(image, list | tuple) else results[0]

    @overload
    def stream(
        self,
        sources: Sources,
        *,
        channels: str = ...,
        vid_stride: int = ...,
        workers: int | None = ...,
        scheduler: str | None = ...,
        on_error: Callable[[ImageError], object] | None = ...,
        skip: streaming.Skip | None = ...,
        pixels: bool = ...,
        duration: float | None = ...,
        drop: bool | None = ...,
        then: None = ...,
    ) -> Generator[Detections, None, None]: ...

    @overload
    def stream(
        self,
        sources: Sources,
        *,
        channels: str = ...,
        vid_stride: int = ...,
        workers: int | None = ...,
        scheduler: str | None = ...,
        on_error: Callable[[ImageError], object] | None = ...,
        skip: streaming.Skip | None = ...,
        pixels: bool = ...,
        duration: float | None = ...,
        drop: bool | None = ...,
        then: Callable[[Array, Detections], T],
    ) -> Generator[T, None, None]: ...

    def stream(
        self,
        sources: Sources,
        *,
        channels: str = "rgb",
        vid_stride: int = 1,
        workers: int | None = None,
        scheduler: str | None = None,
        on_error: Callable[[ImageError], object] | None = None,
        skip: streaming.Skip | None = None,
        pixels: bool = False,
        duration: float | None = None,
        drop: bool | None = None,
        then: streaming.Then | None = None,
    ) -> Generator[Any, None, None]:
        """Detect in many images at once, and yield the results in order, in bounded memory.

        Args:
            sources: Any iterable, even an endless one, of images, folders and video files; or
                one such path; or one live source: an address, a camera, a FIFO, or ``"-"``.
            channels: ``bgr`` for arrays from OpenCV.
            vid_stride: Take every n-th frame of a video.
            workers: How many images to work on at once. By default, ``threads``.
            scheduler: The address of a Dask scheduler, to run there instead.
            on_error: Called for an image that cannot be read, which is then skipped. Without
                it, the error is raised in that image's turn.
            skip: Called as ``skip(path, frame)``, with ``None`` for a photo's frame. True leaves
                that one out.
            pixels: Leave each image in its result, as ``found.pixels``.
            duration: End a live source after this many seconds.
            drop: Whether a live source's frames are dropped while the detector is busy. By default
                they are, unless it turns out to be a file.
            then: Called as ``then(pixels, found)`` by the worker that found them, to draw or crop
                in parallel. The stream yields what it returns.
        """
        as_choice("channels", channels, ("rgb", "bgr"))
        vid_stride = as_count("vid_stride", vid_stride)
        then = functools.partial(streaming.with_pixels, then) if pixels else then
        if source := LiveSource.of(sources):
            if scheduler:
                raise InputError("a live source is read here, frame by frame; give no scheduler")
            reader = LiveReader(source, duration, drop, vid_stride)
            with contextlib.closing(watch(self.pipeline, reader)) as seen:
                yield from (then(image, found) if then else found for _, image, found in seen)
            return
        if duration is not None or drop is not None:
            raise InputError("duration and drop are for a live source; a file is read whole")
        listed: Any = [sources] if _is_one_source(sources) else sources
        items = streaming.to_items(listed, channels, vid_stride, skip)
        if scheduler:
            from npyolox.deploy.cluster import cluster_workers

            starting = cluster_workers(self.pipeline, scheduler)
        else:
            if workers is None:
                workers = streaming.count_workers(self.model.threads, listed)
            starting = streaming.local_workers(self.pipeline, as_count("workers", workers))
        with (
            starting as pool,
            contextlib.closing(streaming.run(pool, items, self.model.batch or 1, then)) as results,
        ):
            for result in results:
                if not isinstance(result, ImageError):
                    yield result
                elif on_error:
                    on_error(result)
                else:
                    raise result

    def __repr__(self) -> str:
        return f"Detector({self.model.file.name!r})"


def with_pipeline(detector: Detector, pipeline: Pipeline) -> Detector:
    """Return a detector that shares another's model, with other settings."""
    changed = copy.copy(detector)
    changed.pipeline = pipeline
    return changed


def tried_on(
    detector: Detector,
    sources: Sequence[ImageLike],
    workers: int | None = None,
    quick: bool = False,
) -> Detector:
    """Return a detector with the recipe that these photos and videos speak for."""
    sample = functools.partial(shuffled_sample, sources, LEAST_PHOTOS)
    workers = workers or detector.model.threads
    return with_pipeline(detector, settle_recipe(detector.pipeline, sample, workers, quick))


def as_detector(model: Detector | PathLike, **options: Any) -> Detector:
    """Return a detector as it is, or load a model with those options."""
    if not isinstance(model, Detector):
        return Detector(model, **options)
    if options:
        raise InputError(f"a Detector is already set up; give {', '.join(options)} to it instead")
    return model


def _is_one_source(sources: Sources) -> bool:
    if isinstance(sources, np.ndarray):
        return sources.dtype == np.uint8 and sources.ndim < 4
    return hasattr(sources, "read") or isinstance(
        sources, str | os.PathLike | bytes | bytearray | memoryview | Image.Image
    )
