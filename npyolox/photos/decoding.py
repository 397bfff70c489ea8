"""This module decodes the pixels of an image file with Pillow.

Unlike plain Pillow, this module accepts a JPEG that lacks only its end marker, and refuses a PNG
with a wrong checksum. It can also save time and memory on large JPEGs. `npyolox.photos.images`
calls `decode_image_file`, and then converts the result to upright RGB.
"""

from __future__ import annotations

import io
import random
import struct
import zlib
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageFile

from npyolox._base.arrays import Array
from npyolox.errors import ImageError
from npyolox.photos.colour_16_bit import is_16_bit_colour, rescale_16_bit_colour
from npyolox.photos.headers import open_without_size_check, read_header

# MPO is Pillow's name for a JPEG with further images appended. Many cameras write such files.
_JPEG_FORMATS = ("JPEG", "MPO")
# A file in one of these formats may hold several pages or animation frames. The extra images in a
# JPEG or HEIC file do not count as pages, because they are only previews and HDR brightness data.
_MULTI_PAGE_FORMATS = ("TIFF", "GIF", "PNG", "WEBP", "AVIF")

# A JPEG with more pixels than this (about 2 megapixels) can be decoded directly into a NumPy array,
# which saves a copy. The value is chosen, not measured.
_DECODE_INTO_ARRAY_ABOVE_PIXELS = 2**21

# Every JPEG marker is this byte followed by a byte that gives the marker's type.
_JPEG_MARKER_PREFIX = b"\xff"
_JPEG_END_MARKER = b"\xff\xd9"
# `_decode_jpeg_without_end_marker` appends this many random bytes to a JPEG that ends early, to
# test whether the decoder reads past the end. The value is chosen, not measured.
_JPEG_FILLER_LENGTH = 4096

# A PNG is a signature followed by chunks. Each chunk is a header (the length of the data and the
# chunk's type), the data, and a checksum of the type and the data.
_PNG_SIGNATURE_LENGTH = 8
_PNG_CHUNK_HEADER = struct.Struct(">I4s")
_PNG_CHECKSUM = struct.Struct(">I")
_PNG_PIXEL_CHUNK_TYPE = b"IDAT"
_PNG_END_CHUNK_TYPE = b"IEND"


class DecodedImage(NamedTuple):
    """The first image of a file, decoded but not yet converted to RGB or rotated.

    Attributes:
        picture: The loaded PIL image.
        page_count: The number of pages or animation frames in the file.
        full_size: If the image was decoded at a reduced size, its (width, height) in the file.
        pixels: If the image was decoded directly into an array, that uint8 ``[H, W, 3]`` array.
            It shares its memory with ``picture``.
    """

    picture: Image.Image
    page_count: int = 1
    full_size: tuple[int, int] | None = None
    pixels: Array | None = None


def decode_image_file(file: IO[bytes], min_long_side: int | None, packed: bool) -> DecodedImage:
    """Decode the first image of a file.

    Args:
        min_long_side: If given, a colour JPEG may be decoded at a reduced size, as long as its long
            side keeps at least this many pixels.
        packed: Whether the caller needs an array with no gaps between its pixels. If false, a large
            colour JPEG is decoded directly into an array with an unused byte after each pixel.
    """
    picture = read_header(file)
    if picture.format in _JPEG_FORMATS:
        return _decode_jpeg(picture, file, min_long_side, packed)

    page_count = _count_pages(picture, file)
    if picture.format == "PNG":
        _verify_png_checksums(file)
    # The bit depth must be checked before `load`, which discards that information.
    needs_rescaling = is_16_bit_colour(picture)
    picture.load()
    if needs_rescaling:
        rescale_16_bit_colour(picture, file)
    return DecodedImage(picture, page_count)


def _decode_jpeg(
    picture: ImageFile.ImageFile, file: IO[bytes], min_long_side: int | None, packed: bool
) -> DecodedImage:
    full_size = None
    pixels = None
    if picture.mode == "RGB":
        if min_long_side:
            full_size = _request_reduced_decoding(picture, min_long_side)
        if not packed and picture.width * picture.height > _DECODE_INTO_ARRAY_ABOVE_PIXELS:
            pixels = _attach_pixel_array(picture)
    try:
        picture.load()
    except OSError:
        recovered_picture = _decode_jpeg_without_end_marker(file)
        if recovered_picture is None:
            raise
        return DecodedImage(recovered_picture)
    return DecodedImage(picture, full_size=full_size, pixels=pixels)


def _request_reduced_decoding(
    picture: ImageFile.ImageFile, min_long_side: int
) -> tuple[int, int] | None:
    """Ask Pillow to decode a JPEG at 1/2, 1/4 or 1/8 of its size, if it stays large enough.

    Returns:
        The full (width, height) if the JPEG will be reduced, and otherwise None.
    """
    full_width, full_height = picture.size
    full_long_side = max(full_width, full_height)
    if full_long_side < 2 * min_long_side:
        return None
    min_width = max(full_width * min_long_side // full_long_side, 1)
    min_height = max(full_height * min_long_side // full_long_side, 1)
    # Pillow's `draft` selects the strongest reduction that keeps at least this size. It also
    # changes `picture.size` to the reduced size.
    picture.draft(mode=None, size=(min_width, min_height))
    reduction_factor = round(full_long_side / max(picture.size))
    return (full_width, full_height) if reduction_factor > 1 else None


def _attach_pixel_array(picture: ImageFile.ImageFile) -> Array:
    """Make Pillow decode an RGB image into a new array, and return an ``[H, W, 3]`` view of it."""
    # Pillow stores an RGB pixel in four bytes, a format that it calls RGBX.
    rgbx = np.empty((picture.height, picture.width, 4), np.uint8)
    # The last four arguments make Pillow share the array's memory instead of copying it.
    picture.im = Image.frombuffer("RGBX", picture.size, rgbx, "raw", "RGBX", 0, 1).im
    return rgbx[..., :3]


def _decode_jpeg_without_end_marker(file: IO[bytes]) -> Image.Image | None:
    """Decode a JPEG that ends early. Return None if any pixel data is missing.

    The file is decoded twice: once with only an end marker appended, and once with random bytes
    and then the marker. If the two images are equal, the decoder did not use the random bytes, so
    the file holds all of the pixel data.
    """
    file.seek(0)
    # The file may have been cut in the middle of its end marker.
    content = file.read().removesuffix(_JPEG_MARKER_PREFIX)
    # The random bytes must not contain anything that the decoder would read as a marker.
    filler = random.Random(0).randbytes(_JPEG_FILLER_LENGTH).replace(_JPEG_MARKER_PREFIX, b"")

    without_filler = _try_decoding(content + _JPEG_END_MARKER)
    if without_filler is None:
        return None
    with_filler = _try_decoding(content + filler + _JPEG_END_MARKER)
    if with_filler is None or with_filler.tobytes() != without_filler.tobytes():
        return None
    return with_filler


def _try_decoding(content: bytes) -> Image.Image | None:
    picture = open_without_size_check(io.BytesIO(content))
    try:
        picture.load()
    except OSError:
        return None
    return picture


def _count_pages(picture: ImageFile.ImageFile, file: IO[bytes]) -> int:
    """Return the number of pages or animation frames in the file that ``picture`` was read from."""
    if picture.format not in _MULTI_PAGE_FORMATS or not getattr(picture, "is_animated", False):
        return 1
    try:
        # Counting can seek through every page. Open the file again, to leave `picture` untouched.
        return int(getattr(open_without_size_check(file), "n_frames", 1))
    except Exception:
        # A later page is damaged, which is harmless because only the first page is used.
        # `is_animated` has shown that the file has at least two pages.
        return 2


def _verify_png_checksums(file: IO[bytes]) -> None:
    """Raise `ImageError` if a PNG's pixel data fails its checksums. Pillow skips this check."""
    file.seek(_PNG_SIGNATURE_LENGTH)
    while True:
        header = file.read(_PNG_CHUNK_HEADER.size)
        if len(header) < _PNG_CHUNK_HEADER.size:
            return  # A file that lacks only its end chunk is accepted.
        data_length, chunk_type = _PNG_CHUNK_HEADER.unpack(header)
        if chunk_type == _PNG_END_CHUNK_TYPE:
            return
        if chunk_type != _PNG_PIXEL_CHUNK_TYPE:
            file.seek(data_length + _PNG_CHECKSUM.size, io.SEEK_CUR)
            continue

        type_checksum = zlib.crc32(chunk_type)
        computed_checksum = zlib.crc32(file.read(data_length), type_checksum)
        if file.read(_PNG_CHECKSUM.size) != _PNG_CHECKSUM.pack(computed_checksum):
            raise ImageError("damaged or truncated (the pixel data does not match its checksum)")
