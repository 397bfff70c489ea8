"""Build the conformance kit's ``load`` cases, in which a port reads an image file as upright RGB.

The kit is a folder of test cases for a port, which is another implementation of the YOLOX pipeline.
Each case has a rule, which says in words what the case tests.

The expected pixels come from `load_image`, because `npyolox.reference`, the plain implementation
that serves as the specification, does not read files. If `load_image` refuses a file, the case
expects the port to refuse it too.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from npyolox.photos.images import load_image
from npyolox.scenes import make_scene
from npyolox.validate.kit.case import Case, make_case

# EXIF orientation 1 is an upright photo. The others are its rotations and mirror images.
_NON_UPRIGHT_ORIENTATIONS = range(2, 9)


def load_cases() -> Iterator[Case]:
    """Yield cases for unusual pixel formats, transparency, damaged files and EXIF orientations."""
    height, width = 24, 40
    rgb = make_scene(seed=3, shape=(height, width)).image
    picture = Image.fromarray(rgb)
    grey = rgb[..., 1]  # the green channel serves as a greyscale image

    rule = "a greyscale image is copied to all three channels"
    yield _image_file_case("grey.png", rule, _encode(Image.fromarray(grey)))

    rule = "16-bit and floating-point greyscale is scaled to 8 bits"
    grey_16_bit = grey.astype(np.uint16) * 257  # 255 * 257 = 65535
    grey_float = grey / np.float32(255)
    yield _image_file_case("16-bit.png", rule, _encode(Image.fromarray(grey_16_bit)))
    yield _image_file_case("float.tif", rule, _encode(Image.fromarray(grey_float), "TIFF"))

    rule = "CMYK is converted to RGB"
    yield _image_file_case("cmyk.tif", rule, _encode(picture.convert("CMYK"), "TIFF"))

    rule = "transparent pixels are blended onto a white background"
    alpha_ramp = np.linspace(0, 255, width).astype(np.uint8)
    alpha = np.broadcast_to(alpha_ramp, (height, width))
    yield _image_file_case("rgba.png", rule, _encode(Image.fromarray(np.dstack([rgb, alpha]))))
    grey_with_alpha = Image.fromarray(np.dstack([grey, alpha]))  # Pillow calls this mode "LA".
    yield _image_file_case("la.png", rule, _encode(grey_with_alpha))
    # `transparency=0` makes the palette's first colour transparent.
    yield _image_file_case("palette.png", rule, _encode(picture.quantize(colors=8), transparency=0))

    rule = "the format is read from the file's content, not from its suffix"
    png_data = _encode(picture)
    yield _image_file_case("wrong-suffix.jpg", rule, png_data)

    rule = "a damaged file is an error"
    yield _image_file_case("truncated.png", rule, png_data[:200])
    yield _image_file_case("empty.jpg", rule, b"")
    yield _image_file_case("text.jpg", rule, b"not a picture\n")

    rule = "a photo is turned upright according to its EXIF orientation"
    for orientation in _NON_UPRIGHT_ORIENTATIONS:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        yield _image_file_case(f"exif-{orientation}.png", rule, _encode(picture, exif=exif))


def _image_file_case(file_name: str, rule: str, file_data: bytes) -> Case:
    """Return a case that is named after an image file and has that file as its only input."""
    file_stem, _, _ = file_name.partition(".")
    case = make_case(
        stage="load",
        name=file_stem,
        rule=rule,
        inputs={},
        compute_expected=lambda: {"image": load_image(file_data)},
    )
    case.files = {file_name: file_data}
    return case


def _encode(picture: Image.Image, file_format: str = "PNG", **save_options: Any) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, file_format, **save_options)
    return buffer.getvalue()
