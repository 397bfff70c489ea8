"""Sample pictures from whatever a user has: photos, folders and videos."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from npyolox._base.files import PathLike
from npyolox.errors import ImageError
from npyolox.io.sources import expand_source, is_video
from npyolox.photos.images import ImageLike

_MOST_SAMPLED = 160
_FRAMES, _FRAMES_READ = 48, 3000  # kept of all videos, and looked through in each


T = TypeVar("T")


def sample_evenly(items: Sequence[T], count: int) -> list[T]:
    """Return at most ``count`` items, spread over the whole sequence, in order."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def expand_sources(images: Iterable[ImageLike] | PathLike) -> list[ImageLike]:
    """Return a list of images and videos, with the paths of each folder or glob."""
    listed: list[ImageLike] = []
    for image in [images] if isinstance(images, str | os.PathLike) else images:
        listed += (
            expand_source(os.fspath(image)) if isinstance(image, str | os.PathLike) else [image]
        )
    return listed


def shuffled_sample(sources: Sequence[ImageLike], least: int) -> Iterator[ImageLike]:
    """Yield photos, then frames, in an order that depends only on which sources there are.

    Nothing comes of fewer than ``least`` photos and no video, nor of a pipe, which reads once.
    """
    paths = sorted((own for own in sources if isinstance(own, str)), key=os.path.abspath)
    mixed = [*paths, *(own for own in sources if not isinstance(own, str))]
    random.Random(0).shuffle(mixed)
    videos = [own for own in mixed if isinstance(own, str) and is_video(own)]
    if len(mixed) < least and not videos:
        return
    photos = (
        own
        for own in mixed
        if not isinstance(own, str) or (not is_video(own) and os.path.isfile(own))
    )
    yield from itertools.islice(photos, _MOST_SAMPLED)
    each = max(_FRAMES // max(len(videos), 1), 1)
    for video in videos[:_FRAMES]:
        yield from itertools.islice(_thinning_frames(video), each)


def _thinning_frames(path: str) -> Iterator[ImageLike]:
    """Yield frames ever further apart, so that a short clip gives some and a long one is varied."""
    from npyolox.io.video import read_frames

    taken = 0
    with contextlib.suppress(ImageError):
        for frame in read_frames(path):
            if frame.number >= taken + taken**2 // 8:
                taken += 1
                yield frame.pixels()


def expand_to_images(images: Iterable[ImageLike] | PathLike) -> list[ImageLike]:
    """Return a list of images: a folder's or a glob's paths, and some of a video's frames."""
    listed = expand_sources(images)
    videos = [own for own in listed if isinstance(own, str) and is_video(own)]
    photos = [own for own in listed if not (isinstance(own, str) and is_video(own))]
    count = max(_FRAMES // max(len(videos), 1), 1)
    return photos + [frame for video in videos[:_FRAMES] for frame in _frames(video, count)]


def _frames(path: str, count: int) -> list[ImageLike]:
    """Return at most ``count`` frames, evenly spread, without knowing the video's length."""
    from npyolox.io.video import read_frames

    kept: list[ImageLike] = []
    stride = 1
    try:
        for frame in itertools.islice(read_frames(path), _FRAMES_READ):
            if frame.number % stride == 0:
                kept.append(frame.pixels())
            if len(kept) > count:
                kept, stride = kept[::2], 2 * stride
    except ImageError:
        if not kept:  # the whole frames of a damaged file will do
            raise
    return kept
