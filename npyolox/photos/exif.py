"""This module reads the EXIF orientation of a photo, and defines what each orientation means.

A camera stores the pixels as its sensor recorded them, and adds an orientation code from 1 to 8
that says how to rotate or mirror the pixels for display. `npyolox.photos.images` applies that code.
"""

from __future__ import annotations

from PIL import ExifTags, Image, ImageFile

from npyolox.ops.pixels import Orientation

EXIF_UPRIGHT = 1

# Each `Orientation` says how to turn the stored pixels upright. Its three fields are: whether to
# swap rows and columns, the row step, and the column step. A step of -1 reverses the order.
ORIENTATION_BY_EXIF_CODE = {
    EXIF_UPRIGHT: Orientation(False, 1, 1),
    2: Orientation(False, 1, -1),  # Mirror left to right.
    3: Orientation(False, -1, -1),  # Rotate by 180 degrees.
    4: Orientation(False, -1, 1),  # Mirror top to bottom.
    5: Orientation(True, 1, 1),  # Mirror along the main diagonal.
    6: Orientation(True, 1, -1),  # Rotate clockwise by 90 degrees.
    7: Orientation(True, -1, -1),  # Mirror along the other diagonal.
    8: Orientation(True, -1, 1),  # Rotate anticlockwise by 90 degrees.
}
EXIF_CODES_THAT_SWAP_AXES = (5, 6, 7, 8)


def read_exif_orientation(picture: Image.Image) -> int:
    """Return the orientation code of a PIL image, or `EXIF_UPRIGHT` if it has no usable code."""
    # The result of a PIL method such as `rotate` or `crop` inherits the orientation code, even if
    # its pixels are upright already. The code is therefore trusted only on an image from a file.
    if not isinstance(picture, ImageFile.ImageFile):
        return EXIF_UPRIGHT
    try:
        code = picture.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Damaged EXIF data is no reason to refuse the pixels.
        return EXIF_UPRIGHT
    return code if code in ORIENTATION_BY_EXIF_CODE else EXIF_UPRIGHT
