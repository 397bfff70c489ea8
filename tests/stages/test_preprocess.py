import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from npyolox import RECIPES, InputError, Letterbox, preprocess

sides = st.tuples(st.integers(1, 300), st.integers(1, 300))
ALL_RECIPES = [*RECIPES, "megvii,placement=stretch"]


def noise(shape):
    return np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)


def resized(image, shape, method):
    return preprocess(image, shape, f"megvii,channels=rgb,placement=stretch,resize={method}")[0][
        0
    ].transpose(1, 2, 0)


@given(sides, sides)
@example((1080, 1920), (360, 640))
@example((1080, 1920), (234, 416))
@example((128, 256), (64, 128))
def test_resizes_equal_opencv_to_the_bit(source, target):
    image = noise(source)
    for method, flag in ("linear", cv2.INTER_LINEAR), ("nearest", cv2.INTER_NEAREST):
        expected = cv2.resize(image, target[::-1], interpolation=flag)
        np.testing.assert_array_equal(resized(image, target, f"opencv-{method}"), expected)


@pytest.mark.parametrize("target", [(52, 65), (150, 210)])
@pytest.mark.parametrize(("method", "flag"), [("cubic", cv2.INTER_CUBIC), ("area", cv2.INTER_AREA)])
def test_other_filters_are_within_a_grey_level(method, flag, target):
    image = noise((80, 100))
    expected = cv2.resize(image, target[::-1], interpolation=flag)
    np.testing.assert_allclose(resized(image, target, f"opencv-{method}"), expected, atol=1)


def test_megvii_is_bgr_at_the_top_left_and_can_come_out_one_short():
    image, expected = noise((405, 720)), np.full((416, 416, 3), 114)
    expected[:233, :415] = cv2.resize(image[..., ::-1], (415, 233))
    tensor, letterbox = preprocess(image, (416, 416))
    assert tensor.dtype == np.float32
    assert tensor.flags.c_contiguous
    assert letterbox.resized_shape == (233, 415)
    np.testing.assert_array_equal(tensor[0].transpose(1, 2, 0), expected)


@pytest.mark.parametrize("recipe", ["legacy", "centered"])
def test_normalised_recipes(recipe):
    image, expected = noise((91, 200)), np.full((64, 96, 3), 114 if recipe == "legacy" else 128)
    if recipe == "legacy":
        expected[:43] = cv2.resize(image, (96, 43))
    else:
        expected[10:53] = Image.fromarray(image).resize((96, 43), Image.Resampling.BICUBIC)
    expected = (expected / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(
        preprocess(image, (64, 96), recipe)[0][0].transpose(1, 2, 0), expected, atol=1e-5
    )


@given(sides, sides, st.sampled_from(["top-left", "center", "stretch"]))
def test_the_letterbox_round_trips(photo, shape, placement):
    letterbox = Letterbox.fit(photo, shape, placement)
    whole = [[0, 0, photo[1], photo[0]]]
    np.testing.assert_allclose(letterbox.to_image(letterbox.to_input(whole)), whole, atol=1e-9)
    assert (letterbox.to_input(whole)[0, 2:] <= np.add(shape[::-1], 1)).all()


@pytest.mark.parametrize("recipe", ALL_RECIPES)
@pytest.mark.parametrize("shape", [(640, 640), (416, 416), (384, 640)])
@pytest.mark.parametrize("height", [720, 722])
def test_a_painted_box_maps_back(recipe, shape, height):
    image = np.zeros((height, 1280, 3), np.uint8)
    image[180:540, 320:960] = 255
    tensor, letterbox = preprocess(image, shape, recipe)
    rows, columns = np.nonzero(tensor[0, 1] > 0.4 * tensor[0, 1].min() + 0.6 * tensor[0, 1].max())
    seen = [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
    np.testing.assert_allclose(
        letterbox.to_image(seen), [[320, 180, 960, 540]], atol=1 / min(letterbox.scale)
    )


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_memory_order_and_channel_order_do_not_matter(recipe):
    image = noise((50, 70))
    image.flags.writeable = False
    expected = preprocess(image, 64, recipe)[0]
    for same in np.asfortranarray(image), image.repeat(2, 1)[:, ::2], Image.fromarray(image):
        np.testing.assert_array_equal(preprocess(same, 64, recipe)[0], expected)
    np.testing.assert_array_equal(
        preprocess(image[..., ::-1].copy(), 64, recipe, channels="bgr")[0], expected
    )


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("meg", "choose from megvii"),
        ("megvii,colour=rgb", "no 'colour'"),
        ("megvii,channels=gbr", "rgb, bgr"),
        ("megvii,pad_value=x", "int"),
    ],
)
def test_a_bad_recipe_is_named(recipe, words):
    with pytest.raises(InputError, match=words):
        preprocess(noise((8, 8)), 32, recipe)
