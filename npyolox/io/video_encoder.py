"""This module encodes RGB frames as H.264 in an MP4 file.

There are two sets of settings. A video that is made from a file is optimised for playback. A live
video, which is made from a camera or a stream, must keep up with its source and must stay playable
if the program is killed.
"""

from __future__ import annotations

import io
import os
from fractions import Fraction
from typing import Any

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox._base.files import PathLike
from npyolox.errors import ImageError

# The MP4 index is moved to the start, so that a browser can play the file while downloading it.
_MP4_OPTIONS = {"movflags": "+faststart"}
# A live video is a series of fragments. Each has an index and is written to disk immediately.
_LIVE_MP4_OPTIONS = {
    "movflags": "+empty_moov+default_base_moof",
    "frag_duration": "1000000",  # The unit is microseconds.
    "flush_packets": "1",
}

# The values of these x264 options are chosen, not measured.
_X264_OPTIONS = {
    "preset": "veryfast",
    "crf": "20",  # This sets the quality. Lower is better, and x264's default is 23.
    "bf": "0",  # Without B-frames, packets come out in display order and can be given durations.
}
_LIVE_X264_OPTIONS = {
    **_X264_OPTIONS,
    "preset": "ultrafast",
    "tune": "zerolatency",
    "g": "50",  # This is the maximum number of frames from one key frame to the next.
}

# Timestamps count ticks of the standard MPEG clock, which runs at 90 kHz.
_SECONDS_PER_TICK = Fraction(1, 90_000)
# This denominator is large enough for the NTSC frame rates, such as 30000/1001.
_MAX_FRAME_RATE_DENOMINATOR = 1001
# This is FFmpeg's code for BT.601, the colour matrix with which it converts RGB to YUV.
_COLORSPACE_BT601 = 6


def open_mp4_for_writing(av: Any, path: PathLike, live: bool) -> Any:
    """Create an MP4 file, and return its PyAV container."""
    options = _LIVE_MP4_OPTIONS if live else _MP4_OPTIONS
    return av.open(os.path.abspath(path), "w", "mp4", options)


def check_live_encoding(av: Any, pixels: Array, frame_rate: Fraction) -> None:
    """Encode uint8 RGB ``[H, W, 3]`` pixels in memory, and raise `ImageError` if that fails."""
    height, width = pixels.shape[:2]
    with av.open(io.BytesIO(), "w", "mp4", _LIVE_MP4_OPTIONS) as container:
        encoder = H264Encoder(av, container, (height, width), frame_rate, live=True)
        encoder.write_frame(pixels, Fraction(0), 1 / frame_rate)
        encoder.flush()


class H264Encoder:
    """Adds an H.264 stream to a container, and writes frames to the stream.

    Args:
        av: The PyAV module.
        container: A container from `open_mp4_for_writing`.
        frame_shape: The (height, width) of the frames. An odd side is extended by one pixel,
            because the 4:2:0 pixel format stores colour for blocks of 2x2 pixels.
        frame_rate: The nominal frames per second. The actual timing is given with each frame.
        live: Whether to encode with as little delay as possible.
    """

    def __init__(
        self, av: Any, container: Any, frame_shape: Shape, frame_rate: Fraction, live: bool
    ) -> None:
        self._av = av
        self._container = container
        self._previous_timestamp = -1
        # The encoder buffers frames, so each frame's duration is kept until its packet comes out.
        self._duration_by_timestamp: dict[int, int] = {}

        self._stream = container.add_stream(
            "libx264",
            frame_rate.limit_denominator(_MAX_FRAME_RATE_DENOMINATOR),
            _LIVE_X264_OPTIONS if live else _X264_OPTIONS,
        )
        height, width = frame_shape
        codec = self._stream.codec_context
        codec.height = height + height % 2
        codec.width = width + width % 2
        codec.pix_fmt = "yuv420p"
        codec.sample_aspect_ratio = Fraction(1)
        codec.colorspace = _COLORSPACE_BT601
        # "FRAME" threads encode while the caller draws the next frames. They also delay the output,
        # so a live video uses "SLICE" threads.
        codec.thread_type = "SLICE" if live else "FRAME"
        codec.time_base = _SECONDS_PER_TICK
        self._stream.time_base = _SECONDS_PER_TICK

    def write_frame(self, pixels: Array, time: Fraction, duration: Fraction) -> None:
        """Write uint8 RGB ``[H, W, 3]`` pixels, whose time and duration are given in seconds."""
        even_pixels = np.ascontiguousarray(_pad_to_even_sides(pixels))
        av_frame = self._av.VideoFrame.from_numpy_buffer(even_pixels, "rgb24")
        # Timestamps must increase strictly, even if two times round to the same tick.
        timestamp = max(round(time / _SECONDS_PER_TICK), self._previous_timestamp + 1)
        self._previous_timestamp = timestamp
        av_frame.pts = timestamp
        av_frame.time_base = _SECONDS_PER_TICK
        self._duration_by_timestamp[timestamp] = round(duration / _SECONDS_PER_TICK)
        self._encode_and_write(av_frame)

    def flush(self) -> None:
        """Write the frames that the encoder has buffered. Call this method after the last frame."""
        self._encode_and_write(None)

    def _encode_and_write(self, av_frame: Any) -> None:
        try:
            packets = self._stream.encode(av_frame)
        except self._av.FFmpegError as error:
            codec = self._stream.codec_context
            raise ImageError(
                f"the video cannot be encoded as H.264 at {codec.width}x{codec.height} "
                f"({error.strerror})"
            ) from error
        for packet in packets:
            packet.duration = self._duration_by_timestamp.pop(packet.pts)
            self._container.mux(packet)


def _pad_to_even_sides(pixels: Array) -> Array:
    """Repeat the last row or column where a side is odd. Unlike resizing, this moves no box."""
    height, width = pixels.shape[:2]
    extra_rows = height % 2
    extra_columns = width % 2
    if extra_rows == 0 and extra_columns == 0:
        return pixels
    return np.pad(pixels, [(0, extra_rows), (0, extra_columns), (0, 0)], "edge")
