"""This module makes one connection to a source of any kind, and provides its frames.

`connect` raises `SourceFailure` if the connection cannot be made, and the frames raise it if the
connection breaks. Nothing here tries again: `npyolox.io.streams.reader` decides that.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from npyolox._base.urls import NEITHER_FILE_NOR_ADDRESS
from npyolox.io.streams.decoding import Video, start_video
from npyolox.io.streams.devices import open_device
from npyolox.io.streams.failures import Retry, SourceFailure
from npyolox.io.streams.http import Content, HttpReply
from npyolox.io.streams.network import QUICK_START_OPTIONS, open_network_stream
from npyolox.io.streams.options import ReadOptions, StopFlag
from npyolox.io.streams.pipes import open_pipe
from npyolox.io.streams.repeating import start_live_file, start_snapshots
from npyolox.io.streams.source import Source, SourceKind
from npyolox.io.video import open_input


@contextlib.contextmanager
def connect(
    av: Any, source: Source, options: ReadOptions, stop: StopFlag
) -> Iterator[Video | bytes]:
    """Provide the source's video, or the bytes of its file if the source is a single photo."""
    if source.kind is SourceKind.HTTP:
        with _connect_http(av, source, options, stop) as video_or_photo:
            yield video_or_photo
    elif source.kind is SourceKind.PIPE:
        is_live = bool(source.is_live)
        with open_pipe(source, stop) as pipe, _open_file_object(av, pipe, is_live) as container:
            has_size = pipe.seekable()
            yield start_video(av, container, source, stop, is_live=is_live, has_size=has_size)
    elif source.kind is SourceKind.NETWORK:
        with open_network_stream(av, source.address, options.insecure) as container:
            yield start_video(av, container, source, stop, is_live=True)
    elif source.kind is SourceKind.DEVICE:
        with open_device(av, source.address, options) as container:
            yield start_video(av, container, source, stop, is_live=True)
    elif os.path.lexists(source.address):
        yield start_live_file(source.address, options, stop)
    else:
        # The path is not quoted, because it may be a mistyped address with a secret.
        raise SourceFailure(f"it is {NEITHER_FILE_NOR_ADDRESS}", Retry.AT_START_IF_NO_TIMEOUT)


@contextlib.contextmanager
def _connect_http(
    av: Any, source: Source, options: ReadOptions, stop: StopFlag
) -> Iterator[Video | bytes]:
    reply = HttpReply(source.address, options.insecure)
    try:
        is_live = bool(source.is_live) or reply.content is Content.MJPEG
        if not is_live:
            reply.allow_long_pauses()

        if reply.content is Content.PHOTO and is_live:
            yield start_snapshots(reply, source.address, options, stop)
        elif reply.content is Content.PHOTO:
            yield reply.read_photo()
        else:
            video_format = "mpjpeg" if reply.content is Content.MJPEG else None
            with _open_file_object(av, reply, is_live, video_format) as container:
                has_size = reply.length is not None
                yield start_video(av, container, source, stop, is_live=is_live, has_size=has_size)
    except SourceFailure as failure:
        # If the connection broke, FFmpeg saw only an early end. The reply knows the real cause.
        raise reply.failure or failure from None
    finally:
        reply.disconnect()
    if reply.failure:
        raise reply.failure


def _open_file_object(av: Any, file: Any, is_live: bool, video_format: str | None = None) -> Any:
    """Return a PyAV container that reads from a pipe or from an HTTP reply."""
    format_argument = {"format": video_format} if video_format else {}
    options = QUICK_START_OPTIONS if is_live else {}
    try:
        return open_input(av, file, protocols="none", options=options, **format_argument)
    except av.FFmpegError as error:
        raise SourceFailure(
            f"not a video that can be opened ({error.strerror}); web pages and playlists, such as "
            "HLS, are not read",
            Retry.AT_START_IF_NO_TIMEOUT if is_live else Retry.NOT_AT_START,
        ) from None
