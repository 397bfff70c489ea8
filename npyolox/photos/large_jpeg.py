"""Open a JPEG that has more pixels than Pillow allows by default, such as a 200-megapixel photo.

From version 13, Pillow applies its pixel limit while it parses a JPEG's header. Pillow is therefore
given a copy of the file whose header states a size of 1x1, and the true size is then restored. The
caller must check that size against a limit of its own before it decodes the pixels.
"""

from __future__ import annotations

import io
import struct
from typing import IO

from PIL import ImageFile

# A JPEG is a series of segments. Each starts with a two-byte marker and a two-byte length.
_MARKER_AND_LENGTH = struct.Struct(">HH")
_START_OF_IMAGE = b"\xff\xd8"
# These mark the segment with the image's size, in a baseline, an extended and a progressive JPEG.
_START_OF_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)
# That segment's content starts with one byte for the bit depth, followed by the height and width.
_DEPTH_HEIGHT_WIDTH = struct.Struct(">BHH")


def open_large_jpeg(file: IO[bytes], min_pixels: int) -> ImageFile.ImageFile | None:
    """Return the undecoded image, or ``None`` unless it is a JPEG of more than ``min_pixels``."""
    offset = _find_frame_header(file)
    if offset is None:
        return None
    file.seek(offset)
    frame_header = file.read(_DEPTH_HEIGHT_WIDTH.size)
    if len(frame_header) < _DEPTH_HEIGHT_WIDTH.size:
        return None
    bit_depth, height, width = _DEPTH_HEIGHT_WIDTH.unpack(frame_header)
    if height * width <= min_pixels:
        return None

    from PIL.JpegImagePlugin import JpegImageFile

    file.seek(0)
    copy = io.BytesIO(file.read())
    _DEPTH_HEIGHT_WIDTH.pack_into(copy.getbuffer(), offset, bit_depth, 1, 1)
    picture = JpegImageFile(copy)
    _DEPTH_HEIGHT_WIDTH.pack_into(copy.getbuffer(), offset, bit_depth, height, width)
    # Pillow documents `_size` and `tile` as the way for a plugin to describe an image.
    picture._size = (width, height)
    picture.tile = [tile._replace(extents=(0, 0, width, height)) for tile in picture.tile]
    return picture


def _find_frame_header(file: IO[bytes]) -> int | None:
    """Return the offset of the bit depth, height and width, or ``None`` if they are not found."""
    file.seek(0)
    if file.read(len(_START_OF_IMAGE)) != _START_OF_IMAGE:
        return None
    while len(start := file.read(_MARKER_AND_LENGTH.size)) == _MARKER_AND_LENGTH.size:
        marker, length = _MARKER_AND_LENGTH.unpack(start)
        if marker in _START_OF_FRAME_MARKERS:
            return file.tell()
        content_length = length - 2  # The length counts its own two bytes.
        if marker < 0xFF00 or content_length < 0:
            return None
        file.seek(content_length, io.SEEK_CUR)
    return None
