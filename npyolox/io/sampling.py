"""This module picks sample images from the photos, folders and videos that a user gives.

Some tasks need typical images rather than all of them:

- Profiling and int8 calibration call `expand_to_images`.
- The preprocessing check calls `shuffled_sample`. That check runs before detection starts. It tries
  two kinds of preprocessing, such as RGB and BGR input, to find the one that the model expects.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from npyolox._base.arrays import Array
from npyolox._base.files import PathLike
from npyolox.errors import ImageError
from npyolox.io.sources import expand_source, is_video
from npyolox.photos.images import ImageLike

# The four limits below bound the time and memory of sampling. They are chosen, not measured.

# `shuffled_sample` yields at most this many photos.
_MAX_SHUFFLED_PHOTOS = 160
# A sample contains at most this many video frames, divided equally among the videos.
_MAX_SAMPLED_FRAMES = 48
# `shuffled_sample` decodes at most this many frames, divided equally among the videos. The limit
# is low because the user waits for the preprocessing check before the first detection appears.
_MAX_DECODED_FRAMES_IN_TOTAL = 320
# `expand_to_images` decodes at most this many frames of each video.
_MAX_DECODED_FRAMES_PER_VIDEO = 3000

ItemT = TypeVar("ItemT")


def sample_evenly(items: Sequence[ItemT], count: int) -> list[ItemT]:
    """Return at most ``count`` evenly spaced items in their order, starting with the first item."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def sample_video_frames(path: str, count: int, frame_limit: int) -> Iterator[Array]:
    """Yield at most ``count`` frames, evenly spaced over the first ``frame_limit`` frames.

    A video that is shorter than the limit is sampled over its full length. Frames are decoded only
    as the caller asks for them, and each is yielded as uint8 RGB ``[H, W, 3]``.

    Raises:
        ImageError: The video cannot be opened or converted to RGB, or it is damaged and ends
            before the last frame of the sample. Some frames may have been yielded by then.
    """
    # The video modules are imported here so that a program that reads only photos starts faster.
    from npyolox.io.video import count_video_packets, read_frames

    # An empty video is given a length of 1, so that `read_frames` runs and raises its error.
    length = max(count_video_packets(path, frame_limit), 1)
    remaining_frame_numbers = set(sample_evenly(range(length), count))
    for frame in read_frames(path):
        if frame.number in remaining_frame_numbers:
            remaining_frame_numbers.remove(frame.number)
            yield frame.pixels()
        if not remaining_frame_numbers:
            return


def expand_sources(sources: Iterable[ImageLike] | PathLike) -> list[ImageLike]:
    """Return the sources as a list, with each folder or glob replaced by the paths of its files."""
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    expanded: list[ImageLike] = []
    for source in sources:
        if isinstance(source, str | os.PathLike):
            expanded += expand_source(os.fspath(source))
        else:
            expanded.append(source)
    return expanded


def expand_to_images(sources: Iterable[ImageLike] | PathLike) -> list[ImageLike]:
    """Return all the photos of the sources, followed by a sample of the frames of their videos.

    A damaged video contributes the frames that can be read. If no frame of a video can be read,
    the function raises `ImageError`.
    """
    photos, videos = _separate_photos_and_videos(expand_sources(sources))
    images = list(photos)
    videos = videos[:_MAX_SAMPLED_FRAMES]  # Each video must get a share of at least one frame.
    for video in videos:
        frames_per_video = _MAX_SAMPLED_FRAMES // len(videos)
        frames = []
        try:
            for frame in sample_video_frames(
                video, frames_per_video, _MAX_DECODED_FRAMES_PER_VIDEO
            ):
                frames.append(frame)
        except ImageError:
            if not frames:
                raise
        images += frames
    return images


def shuffled_sample(sources: Sequence[ImageLike], min_photos: int) -> Iterator[ImageLike]:
    """Yield a sample of the photos in shuffled order, followed by frames of the videos.

    Errors in a video are ignored here. They are reported later, when detection reads the video.

    Args:
        sources: Photos and video paths, with folders and globs already expanded.
        min_photos: The smallest sample that is of use to the caller. If there are fewer photos than
            this and no video, nothing is yielded.
    """
    photos, videos = _separate_photos_and_videos(_shuffle_repeatably(sources))
    if len(photos) < min_photos and not videos:
        return

    # A path is sampled only if it is a regular file. A pipe can be read only once, so sampling it
    # would leave no photo for the detection that follows.
    rereadable_photos = (
        photo for photo in photos if not isinstance(photo, str) or os.path.isfile(photo)
    )
    yield from itertools.islice(rereadable_photos, _MAX_SHUFFLED_PHOTOS)

    videos = videos[:_MAX_SAMPLED_FRAMES]  # Each video must get a share of at least one frame.
    for video in videos:
        frames_per_video = _MAX_SAMPLED_FRAMES // len(videos)
        frame_limit = _MAX_DECODED_FRAMES_IN_TOTAL // len(videos)
        with contextlib.suppress(ImageError):
            yield from sample_video_frames(video, frames_per_video, frame_limit)


def _shuffle_repeatably(sources: Sequence[ImageLike]) -> list[ImageLike]:
    """Shuffle with a fixed seed. The order in which paths were given does not affect the result."""
    paths = [source for source in sources if isinstance(source, str)]
    other_images = [source for source in sources if not isinstance(source, str)]
    shuffled: list[ImageLike] = [*sorted(paths, key=os.path.abspath), *other_images]
    random.Random(0).shuffle(shuffled)
    return shuffled


def _separate_photos_and_videos(sources: Iterable[ImageLike]) -> tuple[list[ImageLike], list[str]]:
    photos: list[ImageLike] = []
    videos = []
    for source in sources:
        if isinstance(source, str) and is_video(source):
            videos.append(source)
        else:
            photos.append(source)
    return photos, videos
