"""Tests that images of every format, orientation and bit depth are read as upright 8-bit RGB.

Most test files are made from `PIXELS`, a generated RGB image of 48 rows and 80 columns. "shapes" is
the name of the tiny built-in model, which the fixture `shapes_detector` runs.
"""

import io
import sys
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
from image_files import (
    EXIF_ROTATE_CLOCKWISE,
    PIXELS,
    PNG_COLOUR_TYPE_GREY_ALPHA,
    build_png,
    build_rgb565_bmp,
    encode_image,
    make_exif,
)
from PIL import ExifTags, Image, ImageOps

from npyolox import Detector, ImageError, load_image
from npyolox.photos import images

GREY = PIXELS[..., 1]
GREY_12_BIT = np.rint(GREY / 255 * 4095).astype(np.uint16)
GREY_16_BIT = GREY.astype(np.uint16) * 257  # This maps 255 to 65535.
GREY_0_TO_1 = GREY / np.float32(255)

# For each EXIF orientation code, this transposition turns an upright image into the stored image.
STORAGE_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def make_stored_image(orientation):
    """Return `PIXELS` as a camera would store them under an EXIF orientation code."""
    upright_image = Image.fromarray(PIXELS)
    if orientation == 1:
        return upright_image
    return upright_image.transpose(STORAGE_TRANSPOSITIONS[orientation])


def assert_close_to_original(pixels):
    """Assert that an image differs from `PIXELS` by no more than lossy compression explains."""
    assert abs(pixels.astype(int) - PIXELS).mean() < 6


@pytest.fixture(params=["in one piece", "in strips"])
def with_and_without_strips(request, monkeypatch):
    """Run a test twice, the second time as if its images were large.

    To save memory, a large image is converted to RGB in horizontal strips.
    """
    if request.param == "in strips":
        monkeypatch.setattr(images, "_MAX_STRIP_PIXELS", 500)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_turned_upright(file_format, orientation, working_folder):
    save_options = {"exif": make_exif(orientation)}
    if file_format != "TIFF":
        save_options["quality"] = 95
    content = encode_image(make_stored_image(orientation), file_format, **save_options)
    Path("photo").write_bytes(content)

    already_upright = ImageOps.exif_transpose(Image.open("photo"))
    for image in [content, "photo", Image.open("photo"), already_upright]:
        assert_close_to_original(load_image(image))


def test_a_pil_image_that_the_user_rotated_is_not_rotated_again():
    stored_image = make_stored_image(EXIF_ROTATE_CLOCKWISE)
    content = encode_image(stored_image, "PNG", exif=make_exif(EXIF_ROTATE_CLOCKWISE))
    rotated_by_user = Image.open(io.BytesIO(content)).rotate(-90, expand=True)
    assert rotated_by_user.getexif()[ExifTags.Base.Orientation] == EXIF_ROTATE_CLOCKWISE

    np.testing.assert_array_equal(load_image(rotated_by_user), PIXELS)
    np.testing.assert_array_equal(
        load_image(rotated_by_user.crop((0, 0, 20, 10))), PIXELS[:10, :20]
    )


@pytest.mark.parametrize(
    ("file_format", "grey_values"),
    [
        ("PNG", GREY_16_BIT),
        ("TIFF", GREY_16_BIT),
        ("TIFF", GREY_16_BIT.astype(">u2")),  # The bytes are big-endian.
        ("PNG", GREY_12_BIT),
        ("TIFF", GREY.astype(np.int32)),
        ("TIFF", GREY_0_TO_1),
        ("TIFF", GREY.astype(np.float32)),
        ("PNG", GREY),
    ],
)
@pytest.mark.usefixtures("with_and_without_strips")
def test_grey_of_any_bit_depth_equals_the_8_bit_original(file_format, grey_values):
    loaded = load_image(encode_image(grey_values, file_format))
    np.testing.assert_array_equal(loaded, np.dstack([GREY, GREY, GREY]))


@pytest.mark.parametrize(
    ("grey_values", "value_above_white"), [(GREY_12_BIT, 4096), (GREY_0_TO_1, 2)]
)
def test_one_pixel_above_white_does_not_darken_the_other_pixels(grey_values, value_above_white):
    # Grey values are scaled so that white becomes 255, and white is estimated from the brightest
    # pixels. That estimate must ignore a hot pixel, which is a sensor defect that reads too bright.
    with_hot_pixel = grey_values.copy()
    with_hot_pixel[0, 0] = value_above_white
    loaded = load_image(encode_image(with_hot_pixel, "TIFF"))
    np.testing.assert_array_equal(loaded[1:, :, 0], GREY[1:])


@pytest.mark.parametrize("white", [1023, 4095, 65535])
@pytest.mark.parametrize("has_alpha", [False, True])
@pytest.mark.parametrize(
    ("suffix", "opencv_options"),
    [(".png", []), (".tif", []), (".tif", [cv2.IMWRITE_TIFF_COMPRESSION, 1])],
    ids=["PNG", "compressed TIFF", "uncompressed TIFF"],
)
def test_16_bit_colour_equals_the_8_bit_original(suffix, opencv_options, has_alpha, white):
    # Pillow cannot write 16-bit colour, so the file is written by OpenCV, which expects BGR.
    values = np.rint(PIXELS[..., ::-1] / 255 * white).astype(np.uint16)
    if has_alpha:
        opaque = np.full(GREY.shape, 65535, np.uint16)
        values = np.dstack([values, opaque])
    _succeeded, content = cv2.imencode(suffix, values, opencv_options)
    np.testing.assert_array_equal(load_image(content.tobytes()), PIXELS)


def test_12_bit_grey_with_alpha_equals_the_8_bit_original():
    opaque = np.full(GREY.shape, 4095)
    big_endian_values = np.dstack([GREY_12_BIT, opaque]).astype(">u2")
    # Each row of a PNG starts with the number of its filter, and 0 means no filter.
    scanlines = b"".join(b"\0" + row.tobytes() for row in big_endian_values)
    height, width = GREY.shape
    content = build_png(
        width, height, bit_depth=16, colour_type=PNG_COLOUR_TYPE_GREY_ALPHA, scanlines=scanlines
    )
    blue_channel = load_image(content)[..., 2]
    np.testing.assert_array_equal(blue_channel, GREY)


@pytest.mark.usefixtures("with_and_without_strips")
def test_an_alpha_channel_is_blended_over_white():
    # The three columns are transparent, opaque and half transparent.
    rgba_row = [[10, 20, 30, 0], [10, 20, 30, 255], [0, 100, 255, 128]]
    rgba = np.array([rgba_row] * 200, np.uint8)  # These are enough rows for two strips.
    for image in [rgba, encode_image(rgba, "PNG")]:
        last_row = load_image(image)[-1]
        assert last_row.tolist() == [[255, 255, 255], [10, 20, 30], [127, 177, 255]]

    red, _green, _blue, alpha = np.moveaxis(rgba, 2, 0)
    grey_with_alpha = encode_image(np.dstack([red, alpha]), "PNG")
    last_row = load_image(grey_with_alpha)[-1]
    assert last_row.tolist() == [[255, 255, 255], [10, 10, 10], [127, 127, 127]]


@pytest.mark.parametrize("file_format", ["PNG", "GIF"])
@pytest.mark.usefixtures("with_and_without_strips")
def test_a_transparent_palette_entry_becomes_white(file_format):
    red = [200, 0, 0]
    blue = [0, 0, 200]
    palette_image = Image.fromarray(np.array([[0, 1]] * 300, np.uint8)).convert("P")
    palette_image.putpalette(red + blue)
    red_index = 0
    last_row = load_image(encode_image(palette_image, file_format, transparency=red_index))[-1]
    assert last_row.tolist() == [[255, 255, 255], blue]


@pytest.mark.parametrize(
    ("name", "mode", "file_format", "save_options"),
    [
        ("a.jpg", "CMYK", "JPEG", {"quality": 95}),
        ("a.JPG", "RGB", "JPEG", {"progressive": True, "quality": 95}),
        ("a.webp", "RGB", "WEBP", {"lossless": True}),
        ("a.avif", "RGB", "AVIF", {"quality": 95}),
        ("a.bmp", "RGB", "BMP", {}),
        ("really-png.jpg", "RGB", "PNG", {}),
    ],
)
def test_each_format_is_recognised_by_its_content(
    name, mode, file_format, save_options, working_folder
):
    picture = Image.fromarray(PIXELS).convert(mode)
    Path(name).write_bytes(encode_image(picture, file_format, **save_options))
    assert_close_to_original(load_image(name))


@pytest.mark.parametrize("orientation", [1, EXIF_ROTATE_CLOCKWISE])
def test_heic_is_read_with_pillow_heif_and_refused_without_it(orientation, monkeypatch):
    stored_image = make_stored_image(orientation)
    exif = make_exif(orientation).tobytes()
    file = io.BytesIO()
    pillow_heif.encode(
        "RGB", stored_image.size, stored_image.tobytes(), file, quality=95, exif=exif
    )

    assert_close_to_original(load_image(file.getvalue()))
    # npyolox must not register the HEIF plugin, which would change Pillow for the whole process.
    assert "HEIF" not in Image.OPEN

    monkeypatch.setitem(sys.modules, "pillow_heif", None)  # This makes the import fail.
    with pytest.raises(ImageError, match="'heic' extra"):
        load_image(file.getvalue())


# A recipe is a set of rules for resizing and padding a photo into the input tensor. These two
# recipes use different resizing code.
@pytest.mark.parametrize("recipe", ["megvii", "centered"])
@pytest.mark.parametrize("shape", [(1, 5000), (5000, 1), (1, 1)])
def test_an_image_with_a_side_of_one_pixel_is_accepted(shape, recipe):
    detector = Detector("shapes", recipe=recipe)
    assert detector(np.zeros((*shape, 3), np.uint8)).image_shape == shape


def test_grey_and_rgba_arrays_give_the_same_boxes_as_rgb(shapes_detector, scene):
    grey = scene.image[..., 1]
    opaque = np.full_like(grey, 255)
    expected_boxes = shapes_detector(np.dstack([grey, grey, grey])).xyxy
    for array in [grey, grey[..., None], np.dstack([grey, grey, grey, opaque])]:
        np.testing.assert_array_equal(shapes_detector(array).xyxy, expected_boxes)


@pytest.mark.parametrize(
    ("array", "message_pattern"),
    [
        (PIXELS / 255, "float64"),
        (PIXELS.astype(np.uint16), "uint16"),
        (PIXELS.transpose(2, 0, 1), "CHW"),
        (PIXELS[:0], "empty"),
        (PIXELS[None], r"\[1, 48, 80, 3\]"),
    ],
)
def test_an_array_of_the_wrong_type_or_shape_is_refused(shapes_detector, array, message_pattern):
    with pytest.raises(ImageError, match=message_pattern):
        shapes_detector(array)


@pytest.mark.parametrize(
    ("stored_value", "expected_rgb"),
    [(0x0000, (0, 0, 0)), (0x0001, (0, 0, 8)), (0xF800, (255, 0, 0))],
    ids=["black", "nearly black", "red"],
)
def test_a_bmp_with_16_bits_per_pixel_is_read_however_dark_it_is(stored_value, expected_rgb):
    # A dark image with 16 bits per channel is brightened. This BMP must not be mistaken for one.
    content = build_rgb565_bmp(np.full((4, 6), stored_value))
    np.testing.assert_array_equal(load_image(content), np.full((4, 6, 3), expected_rgb))
