"""Encode a picture as a JPEG, PNG or WebP file. All commands that write pictures use this code."""

from __future__ import annotations

import io
import os

from PIL import Image

from npyolox._base.files import PathLike
from npyolox._base.outputs import OutputFile
from npyolox.errors import InputError

_FORMAT_BY_SUFFIX = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP"}

# The largest width or height, in pixels, that each format's encoder accepts.
_MAX_SIDE_BY_FORMAT = {"JPEG": 65_500, "WEBP": 16_383, "PNG": 2**31}

# The next two settings are chosen, not measured. They are passed for every format, and Pillow
# ignores the one that does not apply.
_LOSSY_QUALITY = 92  # for JPEG and WebP, on Pillow's scale of 0 to 100
_PNG_COMPRESSION_LEVEL = 1  # zlib's fastest level that still compresses


def encode_picture(picture: Image.Image, file_name: PathLike) -> bytes:
    """Return the bytes of an image file, in the format that the suffix of ``file_name`` selects."""
    suffix = os.path.splitext(file_name)[1].lower()
    if suffix not in _FORMAT_BY_SUFFIX:
        raise InputError(f"{file_name}: a picture's name must end in .png, .jpg or .webp")
    file_format = _FORMAT_BY_SUFFIX[suffix]
    max_side = _MAX_SIDE_BY_FORMAT[file_format]
    if max(picture.size) > max_side:
        raise InputError(
            f"{file_name}: {picture.width}x{picture.height} is more than {file_format} can hold, "
            f"which is {max_side} pixels on each side"
        )
    buffer = io.BytesIO()
    picture.save(buffer, file_format, quality=_LOSSY_QUALITY, compress_level=_PNG_COMPRESSION_LEVEL)
    return buffer.getvalue()


def save_picture(picture: Image.Image, output: OutputFile) -> None:
    """Write a picture to ``output``. A failed write leaves no partial file behind."""
    output.write(encode_picture(picture, output.name))
