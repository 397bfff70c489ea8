"""Detect in many images in parallel, with results in order and few images in memory at a time.

`Detector.stream` uses this module in three steps:

1. `expand_to_items` turns the user's sources (images, folders and videos) into one `StreamItem` per
   image. `npyolox.io.streams.receiver` adds the frames of addresses, cameras and pipes.
2. `local_workers` starts a pool of threads, or `cluster.cluster_workers` provides Dask workers.
3. `detect_in_order` sends batches of items to those workers, and yields the results.

The workers decode the images and run a pipeline on them. A pipeline is a loaded model together with
its settings for preprocessing and post-processing.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import warnings
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from npyolox._base.arrays import Array
from npyolox._base.urls import refuse_url
from npyolox.detections import Detections
from npyolox.errors import ImageError, InputError
from npyolox.io.sources import SKIPPED_VIDEOS, expand_source, is_video
from npyolox.io.stream_item import StreamItem as StreamItem
from npyolox.io.streams.source import Source
from npyolox.model.pipeline import apply_photo_metadata
from npyolox.model.tiled_pipeline import AnyPipeline
from npyolox.photos.images import (
    ImageLike,
    Photo,
    load_image,
    read_file_bytes,
    read_open_file,
    read_photo,
)

# This callback runs on a worker, and receives an image's [H, W, 3] pixels and its detections. The
# stream yields the callback's return value in place of the detections.
ResultCallback = Callable[[Array, Detections], Any]
# This callback receives a source's name or path, and a frame number, which is None for a photo. It
# returns whether that photo or frame is to be left out.
SkipPredicate = Callable[[str, int | None], bool]

# Results are yielded in order, so a worker may finish while the stream still waits for an older
# batch. A second batch per worker keeps that worker busy. The value is chosen, not measured.
_PENDING_BATCHES_PER_WORKER = 2


class WorkerPool(NamedTuple):
    """A pool of workers, which are local threads or the workers of a cluster.

    Attributes:
        executor: Runs tasks on the workers. Each task is one batch of items.
        get_pipeline: Returns the pipeline. This function is called on a worker.
        get_capacity: Returns how many tasks the pool can work on at this moment.
        can_read_local_files: Whether the workers can open this process's files by their paths.
        threads_per_inference: The number of threads that one inference uses.
        wait_for_results: Waits until a task has finished, and returns one result per item.
    """

    executor: Executor
    get_pipeline: Callable[[], AnyPipeline]
    get_capacity: Callable[[], int]
    can_read_local_files: bool
    threads_per_inference: int = 1
    wait_for_results: Callable[[Future[list[Any]]], list[Any]] = Future.result


def choose_worker_count(num_cpus: int, sources: Iterable[object]) -> int:
    """Return how many images to work on at once.

    Throughput is highest with one image per CPU. If there are fewer images than CPUs, there is one
    worker per image, so that each inference can use several CPUs.
    """
    if not isinstance(sources, Collection) or len(sources) >= num_cpus:
        return num_cpus
    paths = [os.fspath(source) for source in sources if isinstance(source, str | os.PathLike)]
    paths += [source.address for source in sources if isinstance(source, Source)]
    may_hold_many_images = any(is_video(path) or os.path.isdir(path) for path in paths)
    if may_hold_many_images:
        return num_cpus
    return max(len(sources), 1)


@contextlib.contextmanager
def local_workers(pipeline: AnyPipeline, num_workers: int) -> Iterator[WorkerPool]:
    """Start a pool of threads that use the same pipeline and divide its CPUs between them.

    The threads do run in parallel, because Pillow and onnxruntime release the GIL.
    """
    with ThreadPoolExecutor(num_workers, thread_name_prefix="npyolox") as executor:
        yield WorkerPool(
            executor,
            get_pipeline=lambda: pipeline,
            get_capacity=lambda: num_workers,
            can_read_local_files=True,
            threads_per_inference=max(pipeline.model.threads // num_workers, 1),
        )


def expand_to_items(
    sources: Iterable[ImageLike | StreamItem | Source],
    channels: str = "rgb",
    vid_stride: int = 1,
    skip: SkipPredicate | None = None,
    duration: float = math.inf,
) -> Iterator[StreamItem]:
    """Yield an item for each image, each photo in a folder, and each frame of a video.

    A source that cannot be read gives an item that holds the error. `Detector.stream` describes
    the arguments.
    """
    for source in sources:
        try:
            if isinstance(source, StreamItem):
                yield source
            elif isinstance(source, Source):
                yield from _items_from_path(source.address, source.name, vid_stride, skip, duration)
            elif isinstance(source, str | os.PathLike):
                path = os.fspath(source)
                yield from _items_from_path(path, path, vid_stride, skip, duration)
            else:
                yield StreamItem(_copy_if_mutable(source, channels))
        except ImageError as error:
            yield StreamItem(error)


def _items_from_path(
    path: str, name: str, vid_stride: int, skip: SkipPredicate | None, duration: float
) -> Iterator[StreamItem]:
    """Yield the items of a photo, a video or a folder. A file's results are called ``name``."""
    refuse_url(path)
    if os.path.isdir(path):
        for photo_path in _list_photos(path):
            if skip is None or not skip(photo_path, None):
                yield StreamItem(image=photo_path, source=photo_path)
    elif is_video(path):
        yield from _items_from_video(path, name, vid_stride, skip, duration)
    elif skip is None or not skip(name, None):
        yield StreamItem(image=path, source=name)


def _list_photos(folder: str) -> list[str]:
    """Return the paths of the photos in a folder, and warn if the folder also holds videos."""
    skipped_counts: Counter[str] = Counter()
    try:
        paths = expand_source(folder, skipped_counts)
    except InputError as error:
        # An InputError, as for an empty folder, would end the stream. `expand_to_items` catches an
        # ImageError instead, and reports it for this source alone.
        raise ImageError(str(error)) from None
    num_videos = skipped_counts[SKIPPED_VIDEOS]
    if num_videos:
        warnings.warn(f"{folder}: passed over {num_videos} {SKIPPED_VIDEOS}", stacklevel=1)
    return paths


def _items_from_video(
    path: str, name: str, vid_stride: int, skip: SkipPredicate | None, duration: float
) -> Iterator[StreamItem]:
    from npyolox.io.video import read_frames

    for frame in read_frames(path):
        timestamp = float(frame.time)
        if timestamp >= duration:
            return
        if frame.number % vid_stride != 0:
            continue
        if skip is None or not skip(name, frame.number):
            yield StreamItem(frame.pixels(), name, frame.number, timestamp)


def _copy_if_mutable(image: ImageLike, channels: str) -> ImageLike:
    """Return the image in a form that the caller cannot change before a worker reads it.

    A camera loop, for example, may write every frame into the same buffer.
    """
    if isinstance(image, np.ndarray | Image.Image):
        return load_image(image, channels).copy(order="K")
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if hasattr(image, "read"):
        return read_open_file(image)  # type: ignore[arg-type]
    return image


def detect_in_order(
    workers: WorkerPool,
    items: Iterable[StreamItem],
    batch_size: int = 1,
    callback: ResultCallback | None = None,
    read_ahead: bool = True,
) -> Generator[Any, None, None]:
    """Detect in the items on the workers, and yield one result per item, in order.

    A result is a `Detections`, the return value of ``callback``, or the `ImageError` of an image
    that could not be read. Only a few batches are read ahead, so ``items`` may be endless.

    Args:
        read_ahead: If false, the next batch is requested only after the previous one has been
            yielded. A live frame then never waits in a queue, and a result never waits for a frame.
    """
    remaining_items = iter(items)
    if not workers.can_read_local_files:
        remaining_items = map(_replace_path_with_bytes, remaining_items)
    task = functools.partial(
        _process_batch, workers.get_pipeline, callback, workers.threads_per_inference
    )
    pending: deque[Future[list[Any]]] = deque()  # The oldest batch comes first.
    try:
        while True:
            batch = []
            try:
                # Appending one item at a time keeps the items that were read before an error.
                for item in itertools.islice(remaining_items, batch_size):
                    batch.append(item)
            except Exception:
                # The caller's iterable raised an error. Yield the results of all earlier items
                # first, including the items of the incomplete batch.
                if batch:
                    pending.append(workers.executor.submit(task, batch))
                yield from _yield_all_pending(workers, pending)
                raise
            if not batch:
                break
            pending.append(workers.executor.submit(task, batch))

            # Yield the results that are ready, and wait for more if too many batches are pending.
            max_pending = _PENDING_BATCHES_PER_WORKER * workers.get_capacity() if read_ahead else 0
            while pending and (len(pending) > max_pending or pending[0].done()):
                yield from workers.wait_for_results(pending.popleft())
        yield from _yield_all_pending(workers, pending)
    finally:
        for future in pending:
            future.cancel()


def _yield_all_pending(workers: WorkerPool, pending: deque[Future[list[Any]]]) -> Iterator[Any]:
    """Remove each batch from the queue, wait for it, and yield its results."""
    while pending:
        yield from workers.wait_for_results(pending.popleft())


def _replace_path_with_bytes(item: StreamItem) -> StreamItem:
    """Return the item with its file's contents, for a worker that cannot open the file."""
    item = _call_image_function(item)
    if not isinstance(item.image, str):
        return item
    try:
        return item._replace(image=read_file_bytes(item.image))
    except ImageError as error:
        return StreamItem(error)


def _call_image_function(item: StreamItem) -> StreamItem:
    """If the item holds a function, return an item that holds the function's image instead."""
    if not callable(item.image):
        return item
    try:
        return item._replace(image=item.image())
    except ImageError as error:
        return item._replace(image=ImageError(str(error)))


def _process_batch(
    get_pipeline: Callable[[], AnyPipeline],
    callback: ResultCallback | None,
    threads: int,
    items: list[StreamItem],
) -> list[Any]:
    """Decode one batch and detect in it. This is the task that runs on a worker.

    An image that cannot be read gets an `ImageError` as its result, and does not stop the batch.
    """
    pipeline = get_pipeline()
    items = [_call_image_function(item) for item in items]
    # Unless it is `packed`, a large JPEG is decoded with an unused fourth byte after each pixel.
    # That saves a copy, but a callback should receive an array without such gaps.
    photos_or_errors = [_decode(pipeline, item, packed=callback is not None) for item in items]
    images = [photo.pixels for photo in photos_or_errors if isinstance(photo, Photo)]
    try:
        detections_per_image = iter(pipeline.detect(images, threads))
    except MemoryError:
        return [_out_of_memory_error(item) for item in items]

    results: list[Any] = []
    for item, photo_or_error in zip(items, photos_or_errors, strict=True):
        if isinstance(photo_or_error, ImageError):
            results.append(photo_or_error)
        else:
            results.append(_make_result(item, photo_or_error, next(detections_per_image), callback))
    return results


def _decode(pipeline: AnyPipeline, item: StreamItem, packed: bool) -> Photo | ImageError:
    if isinstance(item.image, ImageError):
        return item.image
    try:
        return pipeline.read(item.image, name=item.source, packed=packed)  # type: ignore[arg-type]
    except ImageError as error:
        # Return a new error, because the traceback of the original error would keep the partly
        # decoded photo in memory.
        return ImageError(str(error))


def _make_result(
    item: StreamItem, photo: Photo, detections: Detections, callback: ResultCallback | None
) -> Any:
    """Record in the detections where the image came from, and apply the callback if any."""
    detections.source = item.source
    detections.frame = item.frame
    detections.timestamp = item.timestamp
    detections.time = item.time
    detections.dropped = item.dropped
    apply_photo_metadata(detections, photo)
    if callback is None:
        return detections
    was_decoded_at_reduced_size = photo.full_shape is not None
    if was_decoded_at_reduced_size:
        # The boxes refer to the full-size photo, so the callback needs the full-size pixels.
        photo = read_photo(item.image, name=item.source)  # type: ignore[arg-type]
    return callback(photo.pixels, detections)


def _out_of_memory_error(item: StreamItem) -> ImageError:
    return ImageError(f"{item.source or 'an image'}: out of memory; work on fewer images at once")


def attach_pixels(callback: ResultCallback | None, pixels: Array, detections: Detections) -> Any:
    """Store the pixels in the detections, and then apply the user's callback if there is one."""
    detections.pixels = np.ascontiguousarray(pixels)
    if callback is None:
        return detections
    return callback(pixels, detections)
