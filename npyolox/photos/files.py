"""Decoding a photo's file with Pillow: all that is whole, and nothing that is damaged."""

from __future__ import annotations

import io
import random
import struct
import zlib
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from npyolox._base.arrays import Array
from npyolox._base.extras import import_optional
from npyolox.errors import ImageError
from npyolox.ops.pixels import to_8_bits, white_level

MAX_PIXELS = 300_000_000  # phones reach 200 million
_IN_PLACE_PIXELS = 1 << 21
_PILLOWS_OWN_LIMIT = 89_478_485
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_HEIC_BRANDS = (b"hei", b"hev", b"mif", b"msf")
_END_OF_JPEG = b"\xff\xd9"


class Decoded(NamedTuple):
    """A file's first picture, loaded.

    Attributes:
        pages: How many pages or frames the file has.
        reduction: How many of the file's pixels, each way, one of the picture's stands for.
        size: The file's (width, height).
        pixels: Its own memory as ``[H, W, 3]``, if it was decoded into an array.
    """

    picture: Image.Image
    pages: int
    reduction: int
    size: tuple[int, int]
    pixels: Array | None = None


def decode_image_file(file: IO[bytes], least_side: int | None, packed: bool) -> Decoded:
    """Decode a file, with the choices that `read_photo` describes."""
    picture, reduction, pixels = read_header(file), 1, None
    size = picture.size
    if picture.format in ("JPEG", "MPO") and picture.mode == "RGB":
        if least_side and max(size) >= 2 * least_side:
            wanted = tuple(max(side * least_side // max(size), 1) for side in size)
            picture.draft(None, (wanted[0], wanted[1]))
            reduction = round(max(size) / max(picture.size))
        if not packed and picture.width * picture.height > _IN_PLACE_PIXELS:
            # Pillow keeps RGB in four bytes. Given such memory, it saves a copy of a large photo.
            memory = np.empty((picture.height, picture.width, 4), np.uint8)
            picture.im = Image.frombuffer("RGBX", picture.size, memory, "raw", "RGBX", 0, 1).im
            pixels = memory[..., :3]
    # The other pictures in a JPEG or HEIC are previews and gain maps.
    paged = picture.format in ("TIFF", "GIF", "PNG", "WEBP", "AVIF")
    pages = _count_pages(file) if paged and getattr(picture, "is_animated", False) else 1
    if picture.format == "PNG":
        _check_png(file)
    deep_colour = picture.mode.startswith("RGB") and ";16" in _raw_mode(picture)
    try:
        picture.load()
    except OSError:
        if picture.format in ("JPEG", "MPO") and (whole := _without_end_marker(file)):
            return Decoded(whole, pages, 1, size)
        raise
    loaded = _with_low_bytes(picture, file) if deep_colour else picture
    return Decoded(loaded, pages, reduction, size, pixels)


def read_header(file: IO[bytes]) -> ImageFile.ImageFile:
    """Open a picture by its content, and refuse one that is too large before it is decoded."""
    picture = _identify(file)
    # Pillow's own limit is below a phone's photo. One that the application has set holds.
    theirs = Image.MAX_IMAGE_PIXELS
    size, pixels = f"{picture.width}x{picture.height}", picture.width * picture.height
    if theirs is not None and theirs != _PILLOWS_OWN_LIMIT and pixels > theirs:
        raise ImageError(f"{size} is over PIL.Image.MAX_IMAGE_PIXELS, which is set to {theirs}")
    if pixels > MAX_PIXELS:
        raise ImageError(
            f"{size} is over the limit of {MAX_PIXELS // 10**6} megapixels; scale it down or cut "
            "it into tiles"
        )
    if picture.format == "TIFF" and pixels > _PILLOWS_OWN_LIMIT:
        # Pillow holds a TIFF against its limit again, unless its memory is there already.
        tags = picture.getexif()
        stored = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        picture.im = Image.new(picture.mode, stored).im
    return picture


def _identify(file: IO[bytes]) -> ImageFile.ImageFile:
    """Do as ``Image.open``, whose size limit could be lifted only for the whole process."""
    file.seek(0)
    head = file.read(16)
    Image.preinit()
    for kind in _FORMATS:
        if kind not in Image.OPEN:
            Image.init()
        factory, accepts = Image.OPEN.get(kind, (None, None))
        if factory and accepts and accepts(head) is True:
            try:
                file.seek(0)
                return factory(file, "")
            except (SyntaxError, IndexError, TypeError, struct.error):  # "not my format after all"
                continue
    if head[4:8] == b"ftyp" and head[8:11] in _HEIC_BRANDS:
        file.seek(0)
        heic: ImageFile.ImageFile = import_optional("pillow_heif", "heic").HeifImageFile(file)
        return heic
    if not head:
        raise ImageError("the file is empty")
    raise ImageError(
        f"not an image, or its header is damaged; expected HEIC or one of {', '.join(_FORMATS)}"
    )


def _count_pages(file: IO[bytes]) -> int:
    try:
        return int(getattr(_identify(file), "n_frames", 1))
    except Exception:  # a damaged later page costs nothing, since only the first is read
        return 2


def _check_png(file: IO[bytes]) -> None:
    """Pillow skips the checksums of the pixel data, and would decode a damaged stretch."""
    file.seek(8)
    while len(header := file.read(8)) == 8 and header[4:] != b"IEND":
        length = int.from_bytes(header[:4], "big")
        if header[4:] != b"IDAT":
            file.seek(length + 4, io.SEEK_CUR)
        elif zlib.crc32(file.read(length), zlib.crc32(b"IDAT")).to_bytes(4, "big") != file.read(4):
            raise ImageError("damaged or truncated (its pixels do not match their checksum)")


def _without_end_marker(file: IO[bytes]) -> Image.Image | None:
    """Return a JPEG that ends early, if no pixel depends on what is missing."""
    file.seek(0)
    data, pictures = file.read().removesuffix(b"\xff"), []
    noise = random.Random(0).randbytes(4096).replace(b"\xff", b"")
    for ending in b"", noise:
        pictures.append(picture := _identify(io.BytesIO(data + ending + _END_OF_JPEG)))
        try:
            picture.load()
        except OSError:
            return None
    return picture if pictures[0].tobytes() == picture.tobytes() else None


def _raw_mode(picture: ImageFile.ImageFile) -> str:
    arguments: Any = picture.tile[0].args if picture.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _with_low_bytes(high: ImageFile.ImageFile, file: IO[bytes]) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour, which is nearly black if 12 bits are filled."""
    upper = np.asarray(high).astype(np.uint16) << 8
    if white_level(upper[..., :3]) > 4095:
        return high
    low = read_header(file)
    raw = _raw_mode(low)
    # Read in the other byte order, the same decoder keeps the low byte. Grey and alpha has no
    # such mode, but its four bytes can be read as four channels.
    other = "RGBA" if raw == "LA;16B" else raw[:-1] + ("L" if raw.endswith("B") else "B")
    low.tile = [
        tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
        for tile in low.tile
    ]
    values = upper | (np.asarray(low)[..., [1, 1, 1, 3]] if raw == "LA;16B" else np.asarray(low))
    parts = np.split(values, [3], axis=2)  # alpha may have a depth of its own
    scaled = [to_8_bits(part, white_level(part)) for part in parts if part.size]
    high.frombytes(np.dstack(scaled).tobytes())
    return high
