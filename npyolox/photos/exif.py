"""This module reads the EXIF orientation of a photo, and defines what each orientation means.

A camera stores the pixels as its sensor recorded them, and adds an orientation code from 1 to 8
that says how to rotate or mirror the pixels for display. `npyolox.photos.images` applies that code.
"""

from __future__ import annotations

from PIL import ExifTags, Image, ImageFile

from npyolox.ops.pixels import Orientation

EXIF_UPRIGHT = 1

# Each `Orientation` says how to turn the stored pixels upright: first swap the rows and columns if
# `swap` is true, and then take pixels[::row_step, ::column_step]. `row_step` and `column_step` are
# 1 by default.
ORIENTATION_BY_EXIF_CODE = {
    EXIF_UPRIGHT: Orientation(),
    2: Orientation(column_step=-1),  # Mirror left to right.
    3: Orientation(row_step=-1, column_step=-1),  # Rotate by 180 degrees.
    4: Orientation(row_step=-1),  # Mirror top to bottom.
    5: Orientation(swap=True),  # Mirror along the main diagonal.
    6: Orientation(swap=True, column_step=-1),  # Rotate clockwise by 90 degrees.
    7: Orientation(swap=True, row_step=-1, column_step=-1),  # Mirror along the anti-diagonal.
    8: Orientation(swap=True, row_step=-1),  # Rotate anticlockwise by 90 degrees.
}
EXIF_CODES_THAT_SWAP_AXES = (5, 6, 7, 8)


def read_exif_orientation(picture: Image.Image) -> int:
    """Return the orientation code of a PIL image, or `EXIF_UPRIGHT` if it has no usable code."""
    # The result of a PIL method such as `rotate` or `crop` inherits the orientation code, even if
    # its pixels are upright already. The code is therefore trusted only on an `ImageFile`, the
    # type that opening a file returns.
    if not isinstance(picture, ImageFile.ImageFile):
        return EXIF_UPRIGHT
    try:
        code = picture.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Damaged EXIF data is no reason to refuse the pixels.
        return EXIF_UPRIGHT
    return code if code in ORIENTATION_BY_EXIF_CODE else EXIF_UPRIGHT
