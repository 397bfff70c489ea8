"""Copy a photo into the ``images/`` folder of a data set, in a form that other tools can read.

Trainers and labelling tools skip some formats, such as GIF, and decode others differently from
npyolox: a 12-bit photo comes out nearly black. All of them agree on ordinary JPEG and PNG files, so
those are copied unchanged. Any other photo is stored with the pixels that the model was given.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from npyolox.photos.colour_16_bit import is_16_bit_colour
from npyolox.photos.exif import EXIF_UPRIGHT, read_exif_orientation
from npyolox.photos.headers import read_header
from npyolox.photos.images import load_image, name_image_in_errors, to_pillow

_COMMON_SUFFIXES = (".jpg", ".jpeg", ".png")
_RARE_JPEG_SUFFIXES = (".jfif", ".jpe", ".mpo")


def copy_suffix(source: str) -> str:
    """Return the suffix of a photo's copy, which depends only on the photo's own suffix."""
    _, suffix = os.path.splitext(source)
    if suffix.lower() in _COMMON_SUFFIXES:
        return suffix
    return ".jpg" if suffix.lower() in _RARE_JPEG_SUFFIXES else ".png"


def write_copy(source: str, destination: Path) -> None:
    """Write a photo to ``destination``, in the format that `copy_suffix` stands for."""
    if not needs_conversion(source):
        shutil.copyfile(source, destination)
        return
    picture = to_pillow(load_image(source))
    if _is_copied_as_png(source):
        picture.save(destination, "PNG", compress_level=1)  # zlib's fastest level
    else:
        picture.save(destination, "JPEG", quality=100, subsampling=0)


def needs_conversion(source: str) -> bool:
    """Return whether other tools would skip or misread an exact copy of a photo."""
    with name_image_in_errors(source), open(source, "rb") as file:
        picture = read_header(file)
        if picture.mode not in ("RGB", "L") or picture.has_transparency_data:
            return True
        if not _is_copied_as_png(source):
            # MPO is Pillow's name for a JPEG with further images appended, as cameras write it.
            return picture.format not in ("JPEG", "MPO")
        if picture.format != "PNG" or is_16_bit_colour(picture):
            return True
        # Other tools apply the EXIF orientation of a JPEG, but not all apply that of a PNG.
        return read_exif_orientation(picture) != EXIF_UPRIGHT


def _is_copied_as_png(source: str) -> bool:
    return copy_suffix(source).lower() == ".png"
