"""Tests of the size limits for photos, and of the two shortcuts for large JPEGs.

One shortcut decodes directly into an array that has a padding byte after each pixel. The other
decodes at a reduced size, but only if the recipe (the set of pre-processing rules) contains
``decode=reduced``.

"shapes" is the name of the tiny built-in model, which the fixture `shapes_detector` runs. It has a
256x256 input, and its usual recipe is named "megvii". `PIXELS` is a small generated RGB image.
"""

import io
import subprocess
import sys
import types

import numpy as np
import PIL
import pytest
from image_files import EXIF_ROTATE_CLOCKWISE, PIXELS, encode_image, make_exif
from PIL import Image, ImageOps

from npyolox import Detector, ImageError, load_image
from npyolox.photos import headers
from npyolox.photos.images import read_photo
from npyolox.testing import assert_detections_close

LARGE_HEIGHT = 1921
LARGE_WIDTH = 2563

# This script loads big.jpg under a memory limit. Its argument is the number of bytes that it may
# allocate on top of the memory that it already uses.
LOAD_WITH_MEMORY_LIMIT = """
import resource
import sys
from pathlib import Path

from npyolox.photos.images import load_image

used_pages = int(Path("/proc/self/statm").read_text().split()[0])
limit = used_pages * resource.getpagesize() + int(sys.argv[1])
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
load_image("big.jpg")
"""


class ModuleWithReadOnlyPixelLimit(types.ModuleType):
    """A module type that fails the test if ``MAX_IMAGE_PIXELS`` is assigned, even temporarily."""

    def __setattr__(self, name, value):
        assert name != "MAX_IMAGE_PIXELS"
        super().__setattr__(name, value)


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_read_without_changing_pillows_limit(shapes_detector, scene):
    limit_before = Image.MAX_IMAGE_PIXELS
    huge_picture = Image.fromarray(scene.image).resize((16320, 12240), Image.Resampling.NEAREST)
    content = encode_image(huge_picture, "JPEG")
    del huge_picture  # This frees 800 MB before the photo is decoded again.

    assert sorted(shapes_detector(content).class_id) == sorted(scene.class_id)
    assert limit_before == Image.MAX_IMAGE_PIXELS


def test_a_pixel_limit_that_the_application_set_is_enforced(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(ImageError, match="MAX_IMAGE_PIXELS"):
        load_image(encode_image(PIXELS, "PNG"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "JPEG", "BMP"])
def test_an_image_over_pillows_default_limit_is_read_without_ever_changing_that_limit(
    file_format, monkeypatch
):
    if file_format == "TIFF" and int(PIL.__version__.split(".")[0]) >= 13:
        pytest.skip("from version 13, Pillow applies its own limit to a TIFF's header")
    content = encode_image(PIXELS, file_format, compression="tiff_lzw")  # Only TIFF uses LZW.
    # Pretend that Pillow's default limit is so low that the small test image exceeds it.
    monkeypatch.setattr(headers, "_PILLOW_DEFAULT_MAX_PIXELS", 1000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)

    # `Image` is a module. Changing its class is the way to intercept assignments to its attributes.
    Image.__class__ = ModuleWithReadOnlyPixelLimit
    try:
        assert load_image(content).shape == PIXELS.shape
    finally:
        Image.__class__ = types.ModuleType


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_over_pillows_limit_has_the_same_upright_pixels(progressive, monkeypatch):
    exif = make_exif(EXIF_ROTATE_CLOCKWISE)
    content = encode_image(PIXELS, "JPEG", exif=exif, progressive=progressive)
    expected = load_image(content)
    monkeypatch.setattr(headers, "_PILLOW_DEFAULT_MAX_PIXELS", 1000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    np.testing.assert_array_equal(load_image(content), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="the test reads /proc")
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("spare_megabytes", [200, 500])
def test_running_out_of_memory_is_not_reported_as_damage(
    working_folder, progressive, spare_megabytes
):
    Image.new("RGB", (12_000, 9_000)).save("big.jpg", progressive=progressive)
    command = [sys.executable, "-c", LOAD_WITH_MEMORY_LIMIT, str(spare_megabytes * 10**6)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "ImageError: big.jpg: out of memory" in process.stderr


@pytest.fixture(params=[1, EXIF_ROTATE_CLOCKWISE], ids=["stored upright", "stored rotated"])
def large_jpeg(request, scene):
    """Return the bytes of a 5-megapixel JPEG, which is large enough for both shortcuts."""
    orientation = request.param
    picture = Image.fromarray(scene.image).resize((LARGE_WIDTH, LARGE_HEIGHT))
    if orientation == EXIF_ROTATE_CLOCKWISE:
        picture = picture.transpose(Image.Transpose.ROTATE_90)
    return encode_image(picture, "JPEG", exif=make_exif(orientation))


def test_a_large_jpeg_has_the_same_pixels_as_in_pillow(large_jpeg):
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(large_jpeg)))
    np.testing.assert_array_equal(load_image(large_jpeg), expected)


def test_a_large_jpeg_gives_the_same_detections_as_its_array(shapes_detector, large_jpeg):
    from_array = shapes_detector(load_image(large_jpeg))
    assert_detections_close(shapes_detector(large_jpeg), from_array, box_tol=0, score_tol=0)


def test_a_stream_callback_gets_pixels_without_a_padding_byte(shapes_detector, large_jpeg):
    # For each photo, `stream` yields the result of the callback `then`.
    (pixels,) = shapes_detector.stream(large_jpeg, then=lambda pixels, detections: pixels)
    # A rotated photo is a view whose NumPy strides are swapped and may be negative.
    bytes_per_padded_pixel = 4
    assert bytes_per_padded_pixel not in np.abs(pixels.strides)


def test_decoding_at_a_reduced_size_gives_boxes_in_the_full_photo(shapes_detector, large_jpeg):
    detector = Detector("shapes", recipe="megvii,decode=reduced")
    # A tap is a callback that receives the name and the result of each stage of a detection, and
    # must return the result. `setdefault` stores the result under the name, and returns it.
    intermediate_values = {}
    detections = detector(large_jpeg, tap=intermediate_values.setdefault)
    assert intermediate_values["image"].shape[:2] == (241, 321)  # This is 1/8 of the full size.
    assert detections.image_shape == (LARGE_HEIGHT, LARGE_WIDTH)
    assert_detections_close(detections, shapes_detector(large_jpeg), box_tol=20, score_tol=0.1)

    # A stream's callback gets the full-size photo, because the boxes are in its coordinates.
    (callback_arguments,) = detector.stream(large_jpeg, then=lambda *arguments: arguments)
    callback_pixels, callback_detections = callback_arguments
    assert callback_pixels.shape == (LARGE_HEIGHT, LARGE_WIDTH, 3)
    assert_detections_close(callback_detections, detections)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_full_shape_of_a_reduced_jpeg_follows_its_exif_orientation(orientation):
    # At 1/8 of the size, both sides are rounded up to 321 pixels. The reduced shape therefore does
    # not show whether the orientation swapped the height and the width.
    content = encode_image(Image.new("RGB", (2563, 2561)), "JPEG", exif=make_exif(orientation))
    photo = read_photo(content, min_long_side=256)
    assert photo.pixels.shape[:2] == (321, 321)
    assert photo.full_shape == load_image(content).shape[:2]
