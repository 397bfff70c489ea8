"""Photos as people have them, read into upright 8-bit RGB."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from npyolox._base.arrays import Array, Shape
from npyolox.errors import ImageError, InputError
from npyolox.ops.pixels import Orientation, as_rgb, to_8_bits, white_level
from npyolox.photos.files import decode_image_file, read_header

ImageLike = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | Array

_BAND_PIXELS = 1 << 21  # large photos are converted in bands, so that no third copy exists

# EXIF orientation: the fields of an Orientation.
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class Photo(NamedTuple):
    """A file's first picture as uint8 RGB ``[H, W, 3]``.

    Attributes:
        pages: How many pages or frames the file has.
        full_shape: The upright photo's (height, width), if the pixels are a reduction of it.
    """

    pixels: Array
    pages: int = 1
    full_shape: Shape | None = None


def load_image(image: ImageLike, channels: str = "rgb", *, upright: bool = True) -> Array:
    """Return a photo as uint8 RGB ``[H, W, 3]``, rotated as its EXIF orientation says.

    Args:
        image: A path, a file's bytes, an open binary file, a PIL image or a uint8 array. A PIL
            image is rotated only if it is as ``Image.open`` returned it.
        channels: ``bgr`` for an array from OpenCV. Other inputs know their own order.
        upright: ``False`` ignores the orientation, as many ports do.
    """
    return read_photo(image, channels, upright).pixels


def read_photo(
    image: ImageLike,
    channels: str = "rgb",
    upright: bool = True,
    name: str | None = None,
    least_side: int | None = None,
    packed: bool = True,
) -> Photo:
    """Like `load_image`, with more about the file.

    Args:
        name: What errors call a file's bytes.
        least_side: Lets a JPEG be reduced, as long as its long side is no shorter.
        packed: ``False`` lets pixels lie four bytes apart, which saves a copy of a large JPEG.
    """
    if isinstance(image, np.ndarray):
        return Photo(as_rgb(image, channels))
    if isinstance(image, Image.Image):
        with name_image_in_errors(getattr(image, "filename", "") or "the PIL image"):
            return Photo(_to_array(image, upright))
    with _opened(image, name) as file:
        picture, pages, reduction, (width, height), pixels = decode_image_file(
            file, least_side, packed
        )
        pixels = _to_array(picture, upright, pixels)
        swapped = pixels.shape[:2] != picture.size[::-1]
        full_shape = (width, height) if swapped else (height, width)
        return Photo(pixels, pages, full_shape if reduction > 1 else None)


def read_orientation(image: ImageLike) -> int:
    """Return the EXIF orientation that `load_image` applies, from 1 (none) to 8."""
    if isinstance(image, np.ndarray):
        return 1
    if isinstance(image, Image.Image):
        return _orientation(image)
    with _opened(image) as file:
        return _orientation(read_header(file))


def read_image_shape(image: ImageLike) -> Shape:
    """Return the upright (height, width) of a photo's file, from its header alone."""
    with _opened(image) as file:
        picture = read_header(file)
        # Pillow reports a TIFF's size as it will be once turned.
        turned = _orientation(picture) >= 5 and picture.format != "TIFF"
        return picture.size if turned else (picture.height, picture.width)


def read_open_file(file: IO[bytes]) -> bytes:
    """Return all of an open file, wherever it has been read to."""
    with name_image_in_errors("the open file"):
        if getattr(file, "closed", False) or isinstance(file, io.TextIOBase):
            raise ImageError("it must be open, in binary mode")
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        return file.read()


def read_file_bytes(path: str) -> bytes:
    """Return a photo's file as it is, to send to another machine."""
    with _opened(path) as file:
        return file.read()


def to_pillow(pixels: Array) -> Image.Image:
    """Copy uint8 RGB ``[H, W, 3]`` into a new PIL image."""
    height, width = pixels.shape[:2]
    picture = Image.new("RGB", (width, height), None)
    for band in _bands(height, width):
        rows = pixels[band]
        if rows.strides[2] != 1:  # BGR or grey: quickest to copy plane by plane
            rows = np.dstack([rows[..., channel] for channel in range(3)])
        picture.paste(Image.fromarray(rows), (0, band.start))
    return picture


def resize_with_pillow(pixels: Array, shape: Shape, method: str) -> Array:
    """Resize ``[H, W, 3]`` with the Pillow filter of that name, such as ``bicubic``."""
    return np.asarray(to_pillow(pixels).resize(shape[::-1], Image.Resampling[method.upper()]))


@contextlib.contextmanager
def name_image_in_errors(name: str) -> Iterator[None]:
    """Turn whatever goes wrong with a photo into an `ImageError` that names it and the cause."""
    try:
        yield
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        if isinstance(error, InputError | Image.DecompressionBombError):
            cause = str(error)
        elif isinstance(error, MemoryError):
            cause = "out of memory; scale it down, or work on fewer at once"
        else:
            cause = getattr(error, "strerror", None) or f"damaged or truncated ({error})"
        raise ImageError(f"{name}: {cause}") from error


@contextlib.contextmanager
def _opened(image: object, name: str | None = None) -> Iterator[IO[bytes]]:
    if hasattr(image, "read"):
        image = read_open_file(image)  # type: ignore[arg-type]
    if isinstance(image, bytes | bytearray | memoryview):
        with name_image_in_errors(name or "the image bytes"):
            yield io.BytesIO(image)
        return
    if not isinstance(image, str | os.PathLike):
        kinds = "a path, bytes, an open file, a PIL image or a uint8 array"
        raise ImageError(f"an image must be {kinds}, got {type(image).__name__}")

    def without_waiting(path: str, flags: int) -> int:  # a FIFO would wait for a writer for ever
        return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))

    with name_image_in_errors(os.fspath(image)), open(image, "rb", opener=without_waiting) as file:
        mode = os.fstat(file.fileno()).st_mode
        if stat.S_ISREG(mode):
            yield file
            return
        if not stat.S_ISFIFO(mode):
            raise ImageError("a device, not a photo's file")
        os.set_blocking(file.fileno(), True)
        if not (data := file.read()):
            raise ImageError("a pipe (FIFO) that nothing writes to, not a photo's file")
        yield io.BytesIO(data)


def _to_array(picture: Image.Image, upright: bool, pixels: Array | None = None) -> Array:
    picture.load()  # first, because Pillow rotates a TIFF as it loads and then drops the tag
    width, height = picture.size
    white = white_level(np.asarray(picture)) if picture.mode[0] in "IF" else None
    if pixels is None and width * height <= _BAND_PIXELS:
        pixels = _to_rgb(picture, white)
    elif pixels is None:
        pixels = np.empty((height, width, 3), np.uint8)
        for band in _bands(height, width):
            pixels[band] = _to_rgb(picture.crop((0, band.start, width, band.stop)), white)
    orientation = _orientation(picture) if upright else 1
    return Orientation(*_ORIENTATIONS.get(orientation, ())).apply(pixels)


def _orientation(picture: Image.Image) -> int:
    # A copy keeps the tag of its original, whether or not it has been rotated since.
    if not isinstance(picture, ImageFile.ImageFile):
        return 1
    try:
        orientation = picture.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # unreadable EXIF leaves the pixels whole
        return 1
    return orientation if orientation in _ORIENTATIONS else 1


def _to_rgb(picture: Image.Image, white: float | None) -> Array:
    if white:
        return as_rgb(to_8_bits(np.asarray(picture), white))
    mode = "RGBA" if picture.has_transparency_data else "RGB"
    return as_rgb(np.asarray(picture if picture.mode == mode else picture.convert(mode)))


def _bands(height: int, width: int) -> list[slice]:
    step = max(_BAND_PIXELS // width, 1)
    return [slice(top, min(top + step, height)) for top in range(0, height, step)]
