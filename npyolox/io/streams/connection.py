"""This module makes one connection to a source of any kind, and decodes its frames.

`connect` raises `SourceFailure` if the connection cannot be made, and the frames raise it if the
connection breaks. Nothing here tries again: `npyolox.io.streams.reader` decides that.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from npyolox._base.arrays import Array
from npyolox.errors import ImageError
from npyolox.io.sources import is_video
from npyolox.io.streams.devices import describe_device_error, open_device
from npyolox.io.streams.failures import Retry, SourceFailure, describe_ffmpeg_error, silence_failure
from npyolox.io.streams.http import Content, HttpReply
from npyolox.io.streams.network import QUICK_START_OPTIONS, open_network_stream
from npyolox.io.streams.options import MAX_SILENCE, ReadOptions, StopFlag
from npyolox.io.streams.pipes import open_pipe
from npyolox.io.streams.source import Source, SourceKind
from npyolox.io.video import Frame, decode_frames, nominal_frame_rate, open_input, read_frames
from npyolox.photos.images import load_image, read_photo

# The values below are chosen, not measured.
_DEFAULT_SNAPSHOTS_PER_SECOND = 5.0
# A camera device that has no frame ready is asked again after this many seconds.
_DEVICE_POLL_INTERVAL = 0.005
# Decoding can start only at a key frame. A live stream gets this many seconds to send one.
_MAX_KEY_FRAME_WAIT = 120.0


class Video(NamedTuple):
    """An open connection that delivers frames.

    Attributes:
        frame_rate: The frames per second that the source states.
        has_known_length: Whether the source states its size or duration, as a file does.
    """

    frames: Iterator[Frame]
    frame_rate: Fraction
    is_live: bool
    has_known_length: bool = False


@contextlib.contextmanager
def connect(
    av: Any, source: Source, options: ReadOptions, stop: StopFlag
) -> Iterator[Video | bytes]:
    """Provide the source's video, or the bytes of its file if the source is a single photo."""
    if source.kind is SourceKind.HTTP:
        with _connect_http(av, source, options, stop) as video_or_photo:
            yield video_or_photo
    elif source.kind is SourceKind.PIPE:
        with open_pipe(source) as pipe, _open_file_object(av, pipe, source.is_live) as container:
            yield _start_video(av, container, source, bool(source.is_live), pipe.seekable(), stop)
    elif source.kind is SourceKind.NETWORK:
        with open_network_stream(av, source.address, options.insecure) as container:
            yield _start_video(av, container, source, True, False, stop)
    elif source.kind is SourceKind.DEVICE:
        with open_device(av, source.address, options) as container:
            yield _start_video(av, container, source, True, False, stop)
    else:
        yield _start_live_file(source.address, options, stop)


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
            fetch_snapshot = functools.partial(_fetch_snapshot, source.address, options.insecure)
            yield _start_snapshots(_decode_snapshot(reply), fetch_snapshot, options, stop)
        elif reply.content is Content.PHOTO:
            yield reply.read_photo()
        else:
            video_format = "mpjpeg" if reply.content is Content.MJPEG else None
            with _open_file_object(av, reply, is_live, video_format) as container:
                yield _start_video(av, container, source, is_live, reply.length is not None, stop)
    except SourceFailure as failure:
        # If the connection broke, FFmpeg saw only an early end. The reply knows the real cause.
        raise reply.failure or failure from None
    finally:
        reply.disconnect()
    if reply.failure:
        raise reply.failure


def _open_file_object(
    av: Any, file: Any, is_live: bool | None, video_format: str | None = None
) -> Any:
    """Return a PyAV container that reads from a pipe or from an HTTP reply."""
    format_argument = {"format": video_format} if video_format else {}
    options = QUICK_START_OPTIONS if is_live else {}
    try:
        return open_input(av, file, protocols="none", options=options, **format_argument)
    except av.FFmpegError as error:
        raise SourceFailure(
            f"not a video that can be opened ({error.strerror}); web pages and playlists, such as "
            "HLS, are not read",
            Retry.IF_NO_TIMEOUT if is_live else Retry.NEVER,
        ) from None


def _start_video(
    av: Any, container: Any, source: Source, is_live: bool, has_known_size: bool, stop: StopFlag
) -> Video:
    """Return the video of an open container. A live one must first deliver a packet."""
    if not container.streams.video:
        raise SourceFailure(
            "it sends no video stream", Retry.UNTIL_TIMEOUT if is_live else Retry.NEVER
        )
    stream = container.streams.best("video")
    if stream.codec_context is None:
        raise SourceFailure("FFmpeg cannot decode its codec; set the camera to H.264", Retry.NEVER)
    frame_rate = nominal_frame_rate(stream)

    if not is_live:
        frames = _decode_file(av, container, source.name, stop)
        has_known_length = has_known_size or bool(container.duration)
        return Video(frames, frame_rate, is_live, has_known_length)

    packets = _read_live_packets(av, container, source, stop)
    first_packet = next(packets, None)
    if first_packet is None:
        raise SourceFailure("the stream ended")
    packets = itertools.chain([first_packet], packets)
    return Video(_decode_live(av, container, source.name, packets), frame_rate, is_live)


def _decode_file(av: Any, container: Any, name: str, stop: StopFlag) -> Iterator[Frame]:
    """Yield every frame, with its own timestamp, and then report any damage."""
    damage_reports: list[str] = []
    packets = itertools.takewhile(lambda _: not stop.is_set(), container.demux())
    frame_count = 0
    for frame in decode_frames(av, container, packets, name, damage_reports):
        yield frame
        frame_count += 1
    if frame_count == 0:
        raise SourceFailure(
            "no video frames can be read from it; an MP4 with its index at the end cannot be read "
            "as it arrives, so give the path of its file"
        )
    if damage_reports:
        raise SourceFailure(
            f"damaged or truncated ({damage_reports[0]}); {frame_count} frames were read"
        )


def _read_live_packets(av: Any, container: Any, source: Source, stop: StopFlag) -> Iterator[Any]:
    """Yield the compressed packets of a live stream until it ends, breaks or falls silent."""
    last_packet_time = time.monotonic()
    while not stop.is_set():
        try:
            for packet in container.demux():
                if stop.is_set():
                    return
                if packet.size > 0:  # PyAV adds an empty packet at the end.
                    yield packet
                    last_packet_time = time.monotonic()
            return
        except av.error.BlockingIOError:
            # This is EAGAIN, with which a camera device says that its next frame is not ready.
            if time.monotonic() - last_packet_time > MAX_SILENCE:
                raise silence_failure() from None
            time.sleep(_DEVICE_POLL_INTERVAL)
        except av.FFmpegError as error:
            if source.kind is SourceKind.DEVICE:
                raise describe_device_error(av, error) from None
            if source.kind is SourceKind.NETWORK:
                raise describe_ffmpeg_error(av, error, source.address) from None
            return  # A pipe or an HTTP reply was cut off in the middle of a packet.


def _decode_live(av: Any, container: Any, name: str, packets: Iterator[Any]) -> Iterator[Frame]:
    """Yield the frames of a live stream. Damage is normal there, and loses only some frames."""
    damage_reports: list[str] = []
    last_frame_time = time.monotonic()

    def packets_while_frames_arrive() -> Iterator[Any]:
        for packet in packets:
            if time.monotonic() - last_frame_time > _MAX_KEY_FRAME_WAIT:
                raise SourceFailure("data arrives, but no frame can be decoded from it")
            damage_reports.clear()  # The list would otherwise grow without limit.
            yield packet

    for frame in decode_frames(av, container, packets_while_frames_arrive(), name, damage_reports):
        yield frame
        last_frame_time = time.monotonic()


def _fetch_snapshot(url: str, insecure: bool) -> Array:
    reply = HttpReply(url, insecure)
    try:
        return _decode_snapshot(reply)
    finally:
        reply.disconnect()


def _decode_snapshot(reply: HttpReply) -> Array:
    with _image_errors_as_failures():
        return read_photo(reply.read_photo(), name="the snapshot").pixels


def _start_snapshots(
    first_pixels: Array, fetch_pixels: Callable[[], Array], options: ReadOptions, stop: StopFlag
) -> Video:
    """Return a live video that consists of a photo which is fetched again and again."""
    rate = Fraction(str(options.camera_rate or _DEFAULT_SNAPSHOTS_PER_SECOND))

    def make_frame(number: int, pixels: Array) -> Frame:
        return Frame(number, time=number / rate, duration=1 / rate, pixels=lambda: pixels)

    def fetch_frames() -> Iterator[Frame]:
        request_time = time.monotonic()
        yield make_frame(0, first_pixels)
        for number in itertools.count(1):
            stop.sleep(request_time + float(1 / rate) - time.monotonic())
            if stop.is_set():
                return
            request_time = time.monotonic()
            yield make_frame(number, fetch_pixels())

    return Video(fetch_frames(), rate, is_live=True)


def _start_live_file(path: str, options: ReadOptions, stop: StopFlag) -> Video:
    """Treat a file as a camera: reread a photo, or play a video at its own speed, in a loop."""

    def load_photo() -> Array:
        with _image_errors_as_failures():
            return load_image(path)

    def play_in_a_loop() -> Iterator[Frame]:
        with _image_errors_as_failures():
            while not stop.is_set():
                start_time = time.monotonic()
                for frame in read_frames(path):
                    yield frame
                    stop.sleep(start_time + float(frame.time + frame.duration) - time.monotonic())

    if not is_video(path):
        return _start_snapshots(load_photo(), load_photo, options, stop)
    frames = play_in_a_loop()
    first_frame = next(frames, None)
    if first_frame is None:
        raise SourceFailure("the stream was stopped")
    return Video(itertools.chain([first_frame], frames), 1 / first_frame.duration, is_live=True)


@contextlib.contextmanager
def _image_errors_as_failures() -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise SourceFailure(str(error), Retry.IF_NO_TIMEOUT) from None
