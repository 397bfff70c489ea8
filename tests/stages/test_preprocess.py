"""`preprocess` reproduces the results of OpenCV and Pillow, and its letterbox maps boxes back.

A recipe is a named set of pre-processing choices. The default recipe is ``megvii``, that of the
original YOLOX code, and text such as ``megvii,placement=stretch`` changes some of its fields. A
`Letterbox` records the scale and the offset of the photo within the input tensor.

Shapes are (height, width), but the resize functions of OpenCV and Pillow take (width, height).
"""

import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from npyolox import RECIPES, InputError, Letterbox, preprocess

IMAGE_SHAPES = st.tuples(st.integers(1, 300), st.integers(1, 300))
ALL_RECIPES = [*RECIPES, "megvii,placement=stretch"]
IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]


def make_random_image(shape):
    return np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)


def tensor_to_image(tensor):
    """Convert a ``[1, 3, H, W]`` tensor to ``[H, W, 3]``."""
    return tensor[0].transpose(1, 2, 0)


def resize_with_npyolox(image, shape, method):
    """Run `preprocess` with a recipe that does nothing but resize."""
    tensor, _ = preprocess(image, shape, f"megvii,channels=rgb,placement=stretch,resize={method}")
    return tensor_to_image(tensor)


def resize_with_opencv(image, shape, interpolation):
    height, width = shape
    return cv2.resize(image, (width, height), interpolation=interpolation)


@given(IMAGE_SHAPES, IMAGE_SHAPES)
@example((1080, 1920), (360, 640))
@example((1080, 1920), (234, 416))
@example((128, 256), (64, 128))
def test_linear_and_nearest_resizing_equal_opencv_exactly(source_shape, target_shape):
    image = make_random_image(source_shape)
    interpolations = {"opencv-linear": cv2.INTER_LINEAR, "opencv-nearest": cv2.INTER_NEAREST}
    for method, interpolation in interpolations.items():
        expected = resize_with_opencv(image, target_shape, interpolation)
        np.testing.assert_array_equal(resize_with_npyolox(image, target_shape, method), expected)


@pytest.mark.parametrize("target_shape", [(52, 65), (150, 210)])
@pytest.mark.parametrize(
    ("method", "interpolation"),
    [("opencv-cubic", cv2.INTER_CUBIC), ("opencv-area", cv2.INTER_AREA)],
)
def test_cubic_and_area_resizing_are_within_one_grey_level_of_opencv(
    method, interpolation, target_shape
):
    image = make_random_image((80, 100))
    expected = resize_with_opencv(image, target_shape, interpolation)
    np.testing.assert_allclose(resize_with_npyolox(image, target_shape, method), expected, atol=1)


def test_the_default_recipe_puts_a_bgr_photo_at_the_top_left():
    image = make_random_image((405, 720))
    # In floating point, 720 * (416 / 720) is just below 416, so the width is rounded down to 415.
    expected = np.full((416, 416, 3), 114)  # YOLOX pads with the grey level 114.
    expected[:233, :415] = cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2BGR), (415, 233))

    tensor, letterbox = preprocess(image, (416, 416))
    assert tensor.dtype == np.float32
    assert tensor.flags.c_contiguous
    assert letterbox.resized_shape == (233, 415)
    np.testing.assert_array_equal(tensor_to_image(tensor), expected)


@pytest.mark.parametrize("recipe", ["legacy", "centered"])
def test_the_imagenet_recipes_normalise_both_photo_and_padding(recipe):
    image = make_random_image((91, 200))
    # The photo is resized to 43 rows of 96 pixels. The recipe "legacy" resizes with OpenCV and pads
    # below. The recipe "centered" resizes with Pillow, and pads above and below.
    if recipe == "legacy":
        padded = np.full((64, 96, 3), 114)
        padded[:43] = cv2.resize(image, (96, 43))
    else:
        padded = np.full((64, 96, 3), 128)
        padded[10:53] = Image.fromarray(image).resize((96, 43), Image.Resampling.BICUBIC)
    expected = (padded / 255 - IMAGENET_MEAN) / IMAGENET_STD

    tensor, _ = preprocess(image, (64, 96), recipe)
    np.testing.assert_allclose(tensor_to_image(tensor), expected, atol=1e-5)


@given(IMAGE_SHAPES, IMAGE_SHAPES, st.sampled_from(["top-left", "center", "stretch"]))
def test_a_box_around_the_whole_photo_maps_into_the_input_and_back(
    photo_shape, input_shape, placement
):
    photo_height, photo_width = photo_shape
    input_height, input_width = input_shape
    letterbox = Letterbox.fit(photo_shape, input_shape, placement)
    box_in_photo = [[0, 0, photo_width, photo_height]]

    box_in_input = letterbox.to_input(box_in_photo)
    np.testing.assert_allclose(letterbox.to_image(box_in_input), box_in_photo, atol=1e-9)
    # The size of the resized photo is rounded to whole pixels, so allow 1 pixel beyond the input.
    _, _, x2, y2 = box_in_input[0]
    assert x2 <= input_width + 1
    assert y2 <= input_height + 1


@pytest.mark.parametrize("recipe", ALL_RECIPES)
@pytest.mark.parametrize("input_shape", [(640, 640), (416, 416), (384, 640)])
@pytest.mark.parametrize("photo_height", [720, 722])  # 722 leaves an odd number of padding rows.
def test_a_white_rectangle_in_the_tensor_maps_back_to_its_place_in_the_photo(
    recipe, input_shape, photo_height
):
    x1, y1, x2, y2 = 320, 180, 960, 540
    image = np.zeros((photo_height, 1280, 3), np.uint8)
    image[y1:y2, x1:x2] = 255
    tensor, letterbox = preprocess(image, input_shape, recipe)

    # The threshold lies 60% of the way from black to white, so that the grey padding is below it.
    green = tensor[0, 1]
    rows, columns = np.nonzero(green > 0.4 * green.min() + 0.6 * green.max())
    box_in_tensor = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    photo_pixels_per_tensor_pixel = 1 / min(letterbox.scale)
    np.testing.assert_allclose(
        letterbox.to_image([box_in_tensor]), [[x1, y1, x2, y2]], atol=photo_pixels_per_tensor_pixel
    )


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_non_contiguous_arrays_bgr_arrays_and_pillow_images_give_the_same_tensor(recipe):
    image = make_random_image((50, 70))
    image.flags.writeable = False
    expected, _ = preprocess(image, 64, recipe)

    column_major = np.asfortranarray(image)
    non_contiguous = image.repeat(2, axis=1)[:, ::2]
    for equivalent_image in (column_major, non_contiguous, Image.fromarray(image)):
        tensor, _ = preprocess(equivalent_image, 64, recipe)
        np.testing.assert_array_equal(tensor, expected)

    bgr_image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    tensor, _ = preprocess(bgr_image, 64, recipe, channels="bgr")
    np.testing.assert_array_equal(tensor, expected)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("meg", "choose from megvii"),
        ("megvii,colour=rgb", "no field 'colour'"),
        ("megvii,channels=gbr", "rgb, bgr"),
        ("megvii,pad_value=x", "must be of type int"),
    ],
)
def test_the_error_for_an_invalid_recipe_says_what_is_wrong(recipe, message):
    with pytest.raises(InputError, match=message):
        preprocess(make_random_image((8, 8)), 32, recipe)
