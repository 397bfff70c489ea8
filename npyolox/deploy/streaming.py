"""Many images at once: in order, in bounded memory, on threads or on a cluster."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import warnings
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from npyolox._base.arrays import Array
from npyolox.detections import Detections
from npyolox.errors import ImageError, InputError
from npyolox.io.sources import (
    SKIPPED_VIDEOS,
    expand_source,
    is_url,
    is_video,
    url_not_allowed_error,
)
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

# Makes something of a photo's [H, W, 3] pixels and its detections. It runs on the workers.
Then = Callable[[Array, Detections], Any]
# Whether to leave out a source, or one frame of it.
Skip = Callable[[str, int | None], bool]


class Item(NamedTuple):
    """One image to detect in, a function for a worker to fetch it by, or why it cannot be had."""

    image: ImageLike | Callable[[], ImageLike] | ImageError
    source: str | None = None
    frame: int | None = None
    timestamp: float | None = None


class Workers(NamedTuple):
    """Somewhere to run `process`: all that differs between local threads and a cluster."""

    executor: Executor
    pipeline: Callable[[], AnyPipeline]  # called on the worker
    size: Callable[[], int]  # how many tasks can run at once just now
    shares_files: bool
    threads: int = 1  # for each inference
    wait: Callable[[Future[list[Any]]], list[Any]] = Future.result


def count_workers(cpus: int, sources: Iterable[object]) -> int:
    """Return how many images to work on at once.

    Many go fastest with one CPU each. Fewer images than CPUs share the CPUs out.
    """
    if not isinstance(sources, Collection) or len(sources) >= cpus:
        return cpus
    paths = (os.fspath(source) for source in sources if isinstance(source, str | os.PathLike))
    endless = any(is_video(path) or os.path.isdir(path) for path in paths)
    return cpus if endless else max(len(sources), 1)


@contextlib.contextmanager
def local_workers(pipeline: AnyPipeline, count: int) -> Iterator[Workers]:
    """Threads that share one session, and its CPUs. Pillow and onnxruntime release the GIL."""
    threads = max(pipeline.model.threads // count, 1)
    with ThreadPoolExecutor(count, "npyolox") as executor:
        yield Workers(executor, lambda: pipeline, lambda: count, True, threads)


def to_items(
    sources: Iterable[ImageLike | Item],
    channels: str = "rgb",
    vid_stride: int = 1,
    skip: Skip | None = None,
) -> Iterator[Item]:
    """Unfold folders and videos, leaving out what ``skip`` says."""
    for source in sources:
        try:
            if isinstance(source, Item):
                yield source
            elif isinstance(source, str | os.PathLike):
                if is_url(name := os.fspath(source)):
                    raise url_not_allowed_error(name)
                for path in _photos_in(name) if os.path.isdir(name) else [name]:
                    if is_video(path):
                        yield from _frames(path, vid_stride, skip)
                    elif not (skip and skip(path, None)):
                        yield Item(path, path)
            elif isinstance(source, np.ndarray | Image.Image):
                # Copied now, because a camera loop may reuse its buffer for the next frame.
                yield Item(load_image(source, channels).copy("K"))
            elif isinstance(source, bytearray | memoryview):
                yield Item(bytes(source))  # likewise
            elif hasattr(source, "read"):
                yield Item(read_open_file(source))  # type: ignore[arg-type]
            else:
                yield Item(source)
        except ImageError as error:
            yield Item(error)


def run(
    workers: Workers, items: Iterable[Item], batch: int = 1, then: Then | None = None
) -> Generator[Any, None, None]:
    """Yield each item's result, or its `ImageError`, in order, reading only a few items ahead."""
    pending: deque[Future[list[Any]]] = deque()
    queue = iter(items) if workers.shares_files else map(_with_contents, items)
    task = functools.partial(process, workers.pipeline, then, workers.threads)
    try:
        while True:
            try:
                chunk = list(itertools.islice(queue, batch))
            except Exception:  # the caller's iterable failed: hand over what it gave before
                while pending:
                    yield from workers.wait(pending.popleft())
                raise
            if chunk:
                pending.append(workers.executor.submit(task, chunk))
            # Twice the workers, so that none idles while the oldest task is awaited.
            ahead = 2 * workers.size() if chunk else 0
            while pending and (len(pending) > ahead or pending[0].done()):
                yield from workers.wait(pending.popleft())
            if not chunk:
                return
    finally:
        for future in pending:
            future.cancel()


def process(
    get_pipeline: Callable[[], AnyPipeline],
    then: Then | None,
    threads: int | None,
    items: list[Item],
) -> list[Any]:
    """Load and detect one batch. A bad image costs only its own result."""
    pipeline = get_pipeline()
    items = [_fetched(item) for item in items]
    loaded = [_load(pipeline, item, packed=then is not None) for item in items]
    photos = [photo.pixels for photo in loaded if isinstance(photo, Photo)]
    try:
        results = iter(pipeline.detect(photos, threads))
    except MemoryError:
        return [_out_of_memory(item) for item in items]
    outcomes: list[Any] = []
    for item, photo in zip(items, loaded, strict=True):
        if isinstance(photo, ImageError):
            outcomes.append(photo)
            continue
        found = next(results)
        found.source, found.frame, found.timestamp = item.source, item.frame, item.timestamp
        apply_photo_metadata(found, photo)
        if then and photo.full_shape:
            photo = read_photo(item.image, name=item.source)  # type: ignore[arg-type]
        outcomes.append(then(photo.pixels, found) if then else found)
    return outcomes


def with_pixels(then: Then | None, pixels: Array, found: Detections) -> Any:
    """A `Then` that leaves the pixels in the detections, before any other."""
    found.pixels = np.ascontiguousarray(pixels)
    return then(pixels, found) if then else found


def _fetched(item: Item) -> Item:
    return item._replace(image=item.image()) if callable(item.image) else item


def _load(pipeline: AnyPipeline, item: Item, packed: bool) -> Photo | ImageError:
    if isinstance(item.image, ImageError):
        return item.image
    try:
        return pipeline.read(item.image, name=item.source, packed=packed)  # type: ignore[arg-type]
    except ImageError as error:
        return ImageError(str(error))  # without the traceback, which holds the photo's memory


def _out_of_memory(item: Item) -> ImageError:
    return ImageError(f"{item.source or 'an image'}: out of memory; work on fewer at once")


def _photos_in(folder: str) -> list[str]:
    passed_over: Counter[str] = Counter()
    try:
        paths = expand_source(folder, passed_over)
    except InputError as error:  # one empty folder among the sources does not end the stream
        raise ImageError(str(error)) from None
    if passed_over[SKIPPED_VIDEOS]:
        warnings.warn(
            f"{folder}: passed over {passed_over[SKIPPED_VIDEOS]} {SKIPPED_VIDEOS}", stacklevel=1
        )
    return paths


def _frames(path: str, stride: int, skip: Skip | None) -> Iterator[Item]:
    from npyolox.io.video import read_frames

    for frame in read_frames(path):
        if frame.number % stride == 0 and not (skip and skip(path, frame.number)):
            yield Item(frame.pixels(), path, frame.number, float(frame.time))


def _with_contents(item: Item) -> Item:
    image = _fetched(item).image
    try:
        return item._replace(image=read_file_bytes(image) if isinstance(image, str) else image)
    except ImageError as error:
        return Item(error)
