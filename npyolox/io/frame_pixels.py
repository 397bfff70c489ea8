"""This module converts a decoded video frame into the RGB image that a video player would show.

A frame may be stored rotated or mirrored, with non-square pixels, in HDR, or with 16 bits per
channel. The readers of video files and of live streams create one `FrameConverter` per video,
which turns any such frame into upright uint8 RGB with square pixels.
"""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from npyolox._base.arrays import Array
from npyolox.errors import ImageError
from npyolox.ops.pixels import Orientation, as_rgb, find_white_level, to_8_bits

# FFmpeg identifies transfer curves (`color_trc`) and colour primaries by the codes of ITU-T H.273.
_COLOR_UNSPECIFIED = 2
_TRANSFER_PQ = 16
_TRANSFER_HLG = 18
_HDR_TRANSFERS = (_TRANSFER_PQ, _TRANSFER_HLG)

# If a header says that pixels are more than this many times as wide as tall, or as tall as wide,
# the header is assumed to be wrong. The value is chosen, not measured.
_MAX_PIXEL_ASPECT = 8


class FrameConverter:
    """Converts the frames of one video. Every frame must be passed to `defer_conversion`, in order.

    Args:
        av: The PyAV module.
        video_name: The name of the video in error messages.
        pixel_aspect: The width of a stored pixel divided by its height, if the video states it.
    """

    def __init__(self, av: Any, video_name: str, pixel_aspect: Fraction | None) -> None:
        self._av = av
        self._video_name = video_name
        self._pixel_aspect = Fraction(1)
        if pixel_aspect and 1 / _MAX_PIXEL_ASPECT <= pixel_aspect <= _MAX_PIXEL_ASPECT:
            self._pixel_aspect = pixel_aspect
        # All frames share one reformatter, because its set-up takes longer than a conversion.
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._orientation: Orientation | None = None
        self._max_white_level = 0.0
        # The filter graph for HDR is reused until the size or the colour format of a frame changes.
        self._hdr_graph: Any = None
        self._hdr_frame_description: str | None = None

    def defer_conversion(self, av_frame: Any) -> Callable[[], Array]:
        """Return a function that converts a PyAV frame to upright uint8 RGB ``[H, W, 3]``."""
        if self._orientation is None:  # The first frame's orientation applies to the entire video.
            self._orientation = _read_orientation(av_frame)
        orientation = self._orientation

        if not _is_16_bit_grey_or_rgb(av_frame):
            return lambda: orientation.apply(self._convert(av_frame, "rgb24"))

        # Sensors often use only 10 or 12 of the 16 bits, so the value of white is estimated from
        # the pixels. Using the maximum so far keeps the brightness from flickering. The estimate
        # is updated here, even for frames that the caller skips, so that a frame gets the same
        # pixels when `detect --resume` skips the frames before it.
        pixel_format = "rgb48le" if av_frame.format.is_rgb else "gray16le"
        pixels_16_bit = self._convert(av_frame, pixel_format)
        white = max(self._max_white_level, find_white_level(pixels_16_bit))
        self._max_white_level = white
        return lambda: orientation.apply(as_rgb(to_8_bits(pixels_16_bit, white)))

    def _convert(self, av_frame: Any, pixel_format: str) -> Array:
        """Return a frame as an array in an FFmpeg pixel format, resized to have square pixels."""
        display_width = max(round(av_frame.width * self._pixel_aspect), 1)
        try:
            if av_frame.color_trc in _HDR_TRANSFERS:
                converted = self._convert_hdr(av_frame, display_width, pixel_format)
            else:
                converted = self._convert_sdr(av_frame, display_width, pixel_format)
        except (self._av.FFmpegError, MemoryError) as error:
            cause = getattr(error, "strerror", "out of memory")
            raise ImageError(
                f"{self._video_name}: FFmpeg cannot convert the video's colours "
                f"({av_frame.format.name}, matrix {av_frame.colorspace}) to RGB ({cause}); "
                "re-encode the video as BT.709"
            ) from error
        pixels: Array = converted.to_ndarray()
        return pixels

    def _convert_sdr(self, av_frame: Any, display_width: int, pixel_format: str) -> Any:
        """Convert a frame that is not HDR, without changing its transfer curve or primaries."""
        # FFmpeg refuses to convert some transfer curves and primaries, so both tags are cleared.
        av_frame.color_trc = _COLOR_UNSPECIFIED
        av_frame.color_primaries = _COLOR_UNSPECIFIED
        return self._reformatter.reformat(av_frame, display_width, av_frame.height, pixel_format)

    def _convert_hdr(self, av_frame: Any, display_width: int, pixel_format: str) -> Any:
        """Convert an HDR frame to BT.709 with FFmpeg's scale filter.

        The reformatter of PyAV 17 is not used, because it changes the tags but not the colours.
        """
        frame_description = (
            f"video_size={av_frame.width}x{av_frame.height}:pix_fmt={av_frame.format.name}:"
            f"time_base=1/1:colorspace={av_frame.colorspace}:range={av_frame.color_range}"
        )
        if frame_description != self._hdr_frame_description:
            # In FFmpeg's filter syntax, "ih" is the height of the input.
            scale_options = (
                f"{display_width}:ih:flags=bilinear:out_transfer=bt709:out_primaries=bt709"
            )
            graph = self._av.filter.Graph()
            graph.link_nodes(
                graph.add("buffer", frame_description),
                graph.add("scale", scale_options),
                graph.add("format", pixel_format),
                graph.add("buffersink"),
            ).configure()
            self._hdr_graph = graph
            self._hdr_frame_description = frame_description
        self._hdr_graph.vpush(av_frame)
        return self._hdr_graph.vpull()


def _is_16_bit_grey_or_rgb(av_frame: Any) -> bool:
    """Return whether a frame stores grey or RGB values as 16-bit integers."""
    pixel_format = av_frame.format
    if not (pixel_format.is_rgb or pixel_format.name.startswith("gray")):
        return False
    is_half_float = "f16" in pixel_format.name
    return pixel_format.components[0].bits == 16 and not is_half_float


def _read_orientation(av_frame: Any) -> Orientation:
    """Return the rotation and mirroring that a frame's display matrix specifies.

    The matrix maps a stored position to a displayed position::

        displayed_x = x_from_x * stored_x + x_from_y * stored_y
        displayed_y = y_from_x * stored_x + y_from_y * stored_y

    A rotation is rounded to the nearest multiple of 90 degrees.
    """
    matrix_bytes = av_frame.side_data.get("DISPLAYMATRIX")
    if matrix_bytes is None:
        return Orientation()
    matrix = np.frombuffer(matrix_bytes, np.int32).reshape(3, 3)
    x_from_x, y_from_x = matrix[0, :2].tolist()
    x_from_y, y_from_y = matrix[1, :2].tolist()

    swaps_axes = abs(y_from_x) > abs(x_from_x)
    y_factor = y_from_x if swaps_axes else y_from_y
    x_factor = x_from_y if swaps_axes else x_from_x
    row_step = -1 if y_factor < 0 else 1
    column_step = -1 if x_factor < 0 else 1
    return Orientation(swaps_axes, row_step, column_step)
