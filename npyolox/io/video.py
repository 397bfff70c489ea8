"""Video in and out, through PyAV."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from npyolox._base.arrays import Array
from npyolox._base.extras import import_optional
from npyolox._base.files import PathLike
from npyolox.errors import ImageError
from npyolox.io.frame_pixels import FrameConverter

_PLAYLISTS = {
    "hls",
    "dash",
    "concat",
    "sdp",
    "imf",
    "webm_dash_manifest",
    "avisynth",
    "vapoursynth",
}
_FRAGMENTED = {
    "movflags": "+empty_moov+default_base_moof",
    "frag_duration": "1000000",
    "flush_packets": "1",
}
_TS_PACKET_SIZES = (188, 192, 204)  # bytes; each packet starts with 0x47


class Frame(NamedTuple):
    """A decoded frame. Its pixels are converted only on request."""

    number: int  # from 0
    time: Fraction  # seconds since the first frame
    duration: Fraction  # seconds
    pixels: Callable[[], Array]  # uint8 RGB [H, W, 3], upright and at its display shape


def open_input(av: Any, source: Any, protocols: str, **settings: Any) -> Any:
    """Open a source and nothing else: no playlist, and no other protocol than these."""
    options = {"protocol_whitelist": protocols, **settings.pop("options", {})}
    if "format" not in settings:
        formats = (
            av.formats_available - _PLAYLISTS - (set() if "rtp" in protocols else {"rtsp", "rtp"})
        )
        options["format_whitelist"] = ",".join(sorted(formats))
    # Before version 19, PyAV refuses a file whose title is not UTF-8 unless told otherwise.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(source, container_options=options, **lenient, **settings)


def read_frames(path: str) -> Iterator[Frame]:
    """Yield every frame that can be decoded, then raise `ImageError` if some could not."""
    av = import_optional("av", "video")
    if os.path.exists(path) and not os.path.isfile(path):
        raise ImageError(f"{path}: a pipe (FIFO) or a device, not a video's file")
    try:
        # An absolute path, so that FFmpeg never takes a name with a colon for a protocol.
        container = open_input(av, os.path.abspath(path), "file")
    except av.FFmpegError as error:
        raise ImageError(f"{path}: not a video that can be opened ({error.strerror})") from error
    with container:
        if not container.streams.video:
            raise ImageError(f"{path}: it holds no video stream")
        stream = container.streams.best("video")
        usual = 1 / Fraction(stream.guessed_rate or 25)
        converter = FrameConverter(av, path, stream.sample_aspect_ratio)
        damage: list[str] = []
        count, time, end = 0, Fraction(-1), Fraction(0)
        for count, frame in enumerate(
            decode_packets(av, container, stream, container.demux(), damage), 1
        ):
            # AVI stores no presentation times, and FFmpeg's guesses at them come out of order.
            ticks = frame.dts if container.format.name == "avi" else frame.pts
            if count == 1:
                start = (ticks or 0) * stream.time_base
            stamp = end if ticks is None else ticks * stream.time_base - start
            time = stamp if stamp > time else end  # joined files start again
            duration = frame.duration * stream.time_base if frame.duration else usual
            end = time + duration
            if frame.is_corrupt:
                damage.append(f"frame {count - 1} has errors")
            yield Frame(count - 1, time, duration, converter.deferred(frame))
    if damage or not count:
        cause = damage[0] if damage else "no frames"
        raise ImageError(f"{path}: damaged or truncated ({cause}); {count} frames were read")


def write_video(path: PathLike, frames: Iterable[tuple[Frame, Array]], live: bool = False) -> None:
    """Write H.264 in MP4, which browsers play, from RGB pixels and the frames that time them.

    A ``live`` one is written in fragments of a second, so that it plays wherever it is cut off.
    """
    av = import_optional("av", "video")
    frames = iter(frames)
    if (first := next(frames, None)) is None:
        raise ImageError("it has no frames to draw")
    tick = Fraction(1, 90_000)
    durations: dict[int, int] = {}
    options = _FRAGMENTED if live else {"movflags": "+faststart"}
    with av.open(os.path.abspath(path), "w", "mp4", options) as container:
        rate = (1 / first[0].duration).limit_denominator(1001)
        # Without B-frames, packets come in order of time and each can be given its duration.
        settings = {"preset": "veryfast", "crf": "20", "bf": "0"}
        settings |= {"preset": "ultrafast", "tune": "zerolatency", "g": "50"} if live else {}
        stream = container.add_stream("libx264", rate, settings)
        codec = stream.codec_context
        codec.height, codec.width = (side + side % 2 for side in first[1].shape[:2])
        codec.pix_fmt, codec.sample_aspect_ratio = "yuv420p", Fraction(1)
        codec.colorspace = 6  # BT.601, which is how FFmpeg converts from RGB
        # With frame threads it encodes while the next frames are drawn, but holds some back.
        codec.thread_type = "SLICE" if live else "FRAME"
        codec.time_base = stream.time_base = tick

        def encode(picture: Any) -> None:
            try:
                packets = stream.encode(picture)
            except av.FFmpegError as error:
                size = f"{codec.width}x{codec.height}"
                raise ImageError(f"H.264 cannot hold it at {size} ({error.strerror})") from error
            for packet in packets:
                packet.duration = durations.pop(packet.pts)
                container.mux(packet)

        last = -1
        for frame, pixels in itertools.chain([first], frames):
            if any(odd := [side % 2 for side in pixels.shape[:2]]):
                # 4:2:0 needs even sides. Repeating an edge keeps every box where it was drawn.
                pixels = np.pad(pixels, [(0, odd[0]), (0, odd[1]), (0, 0)], "edge")
            picture = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24")
            last = max(round(frame.time / tick), last + 1)
            picture.pts, picture.time_base = last, tick
            durations[last] = round(frame.duration / tick)
            encode(picture)
        encode(None)


def decode_packets(
    av: Any, container: Any, stream: Any, demuxed: Iterable[Any], damage: list[str]
) -> Iterator[Any]:
    """Yield frames, stepping over bad packets and noting in ``damage`` what went wrong."""
    packets, reached, last, first_byte = 0, 0.0, None, None
    broken: list[int] = []  # the packets that the demuxer has flagged
    try:
        for packet in demuxed:
            if packet.pts is not None:
                reached = max(
                    reached, float((packet.pts + (packet.duration or 0)) * packet.time_base)
                )
            if packet.stream is not stream or not packet.size:
                continue
            packets += 1
            first_byte = packet.pos if first_byte is None else first_byte
            if packet.is_corrupt:
                broken = [*broken[:1], packets]  # the first and the latest are enough
            if packet.dts is not None:
                if last is not None and packet.dts < last:  # it flags the seam of joined files too
                    broken = [number for number in broken if number < packets - 3]
                last = packet.dts
            try:
                yield from packet.decode()
            except av.FFmpegError as error:
                damage.append(error.strerror)
    except av.FFmpegError as error:
        damage.append(error.strerror)
    try:
        if stream.codec_context is not None:
            yield from stream.decode(None)  # the frames that the decoder still holds
    except av.FFmpegError as error:
        damage.append(error.strerror)

    # A cut between two packets raises nothing, but the header promised more.
    kind, promised = container.format.name, (container.duration or 0) / av.time_base
    if kind == "avi":  # FFmpeg guesses its duration from the size, but keeps the header's count
        promised = max(promised, float(stream.frames * stream.time_base))
    if reached and promised - reached > (0.1 if packets < stream.frames else 0.5):
        damage.append(f"it ends at {reached:.1f} s of {promised:.1f} s")
    if broken or (
        kind == "mpegts"
        and os.path.isfile(container.name)
        and _loses_sync(container.name, first_byte or 0)
    ):
        damage.append("a stretch of its data is missing")


def _loses_sync(path: str, start: int) -> bool:
    """FFmpeg steps over a hole in a transport stream without a word."""

    def in_step(size: int) -> bool:
        with open(path, "rb") as file:
            file.seek(start + 4 if size == 192 else start)  # Blu-ray's have a time first
            chunks = iter(functools.partial(file.read, size * 4096), b"")
            # Zeros after the last packet are room that a recorder set aside.
            marks = b"".join(chunk[::size] for chunk in chunks).rstrip(b"\0")
        return not marks.strip(b"\x47")

    return not any(map(in_step, _TS_PACKET_SIZES))
