"""Helpers that encode image files in memory, for the tests of `npyolox.photos`."""

import io
import struct
import zlib

import numpy as np
from PIL import ExifTags, Image

from npyolox.scenes import make_scene

# This small RGB image is the original from which most of the test files are made.
PIXELS = make_scene(1, (48, 80)).image

# This EXIF orientation code tells a viewer to rotate the stored image clockwise by 90 degrees.
EXIF_ROTATE_CLOCKWISE = 6

PNG_COLOUR_TYPE_RGB = 2
PNG_COLOUR_TYPE_GREY_ALPHA = 4


def encode_image(image, file_format, **save_options):
    """Encode an array or a PIL image in ``file_format``, and return the file's bytes."""
    picture = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    file = io.BytesIO()
    picture.save(file, file_format, **save_options)
    return file.getvalue()


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def build_rgb565_bmp(values):
    """Return the bytes of a BMP whose pixels have 5 bits of red, 6 of green and 5 of blue.

    ``values`` is ``[H, W]``, with one 16-bit number for each pixel. W must be even, because a BMP
    row must be a multiple of 4 bytes long and this function adds no padding.
    """
    height, width = values.shape
    pixel_data = values[::-1].astype("<u2").tobytes()  # The bottom row is stored first.
    colour_masks = struct.pack("<III", 0xF800, 0x07E0, 0x001F)
    # The fields are the header's length, the width, the height, 1 plane, 16 bits per pixel, and the
    # code for "colour masks follow". The remaining 20 bytes may be zero.
    image_header = struct.pack("<IiiHHI20x", 40, width, height, 1, 16, 3)
    file_header_format = struct.Struct("<2sI4xI")
    pixel_offset = file_header_format.size + len(image_header) + len(colour_masks)
    file_size = pixel_offset + len(pixel_data)
    file_header = file_header_format.pack(b"BM", file_size, pixel_offset)
    return file_header + image_header + colour_masks + pixel_data


def build_png(width, height, bit_depth=8, colour_type=PNG_COLOUR_TYPE_RGB, scanlines=None):
    """Return the bytes of a PNG, for variants that Pillow cannot write.

    ``scanlines`` is the uncompressed pixel data. If it is None, the PNG declares its size but
    holds no pixels.
    """
    # The last three fields select the default compression, filtering and interlacing.
    header = struct.pack(">IIBBBBB", width, height, bit_depth, colour_type, 0, 0, 0)
    pixel_data = zlib.compress(scanlines) if scanlines else b""
    signature = b"\x89PNG\r\n\x1a\n"
    return signature + build_png_chunk(b"IHDR", header) + build_png_chunk(b"IDAT", pixel_data)


def build_png_chunk(chunk_type, chunk_data):
    length = struct.pack(">I", len(chunk_data))
    checksum = struct.pack(">I", zlib.crc32(chunk_type + chunk_data))
    return length + chunk_type + chunk_data + checksum
