"""Build the conformance kit's ``preprocess`` and ``unletterbox`` cases.

The kit is a folder of test cases for a port, which is another implementation of the YOLOX pipeline.
In a ``preprocess`` case a port resizes, pads and normalises an image into the model's input tensor.
In an ``unletterbox`` case the port maps a box from that tensor back to the image. Both stages
depend on the recipe, which is the set of preprocessing settings that a model was trained with.
The recipe ``megvii`` is that of the original YOLOX code.

Each case has a rule, which says in words what the case tests. The expected results come from
`npyolox.reference`. All shapes are (height, width).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from npyolox import reference
from npyolox._base.arrays import Shape
from npyolox.conventions.recipes import RECIPES
from npyolox.validate.kit.case import Case, NamedArrays, make_case, reference_preprocess

# No built-in recipe stretches the image to fill the input, so the kit adds a recipe that does.
_TESTED_RECIPES = {**RECIPES, "stretch": RECIPES.resolve("megvii,placement=stretch")}


def letterbox_cases() -> Iterator[Case]:
    """Yield the same cases for every recipe, and then three edge cases of resizing."""
    for recipe_name in _TESTED_RECIPES:
        rule = "a photo is shrunk into a non-square input, leaving an odd amount of padding"
        yield _preprocess_case(
            recipe_name, "down", rule, image_shape=(91, 200), input_shape=(64, 96)
        )
        rule = "a small photo is enlarged"
        yield _preprocess_case(recipe_name, "up", rule, image_shape=(37, 23), input_shape=(64, 64))

        for input_shape in [(640, 640), (416, 416), (384, 640)]:
            yield _unletterbox_case(recipe_name, image_shape=(720, 1280), input_shape=input_shape)
        # This image is resized to 361 rows. A recipe that centres it cannot split the remaining
        # 279 rows of padding evenly between the top and the bottom.
        yield _unletterbox_case(recipe_name, image_shape=(722, 1280), input_shape=(640, 640))
        # In a portrait photo the height sets the scale, and the padding is beside the photo.
        for input_shape in [(640, 640), (384, 640)]:
            yield _unletterbox_case(recipe_name, image_shape=(1280, 962), input_shape=input_shape)

    # In float64, 720 * (416 / 720) is just below 416, so the resized width is one pixel short.
    rule = "the resized size is rounded down in float64, so a width of 720 becomes 415, not 416"
    yield _preprocess_case(
        "megvii", "short-side", rule, image_shape=(9, 720), input_shape=(32, 416)
    )
    rule = "a resized side is at least 1 pixel long"
    yield _preprocess_case("megvii", "strip", rule, image_shape=(1, 5000), input_shape=(64, 64))
    rule = "a 1x1 photo is a valid input"
    yield _preprocess_case("megvii", "one-pixel", rule, image_shape=(1, 1), input_shape=(64, 64))


def _preprocess_case(
    recipe_name: str, name: str, rule: str, image_shape: Shape, input_shape: Shape
) -> Case:
    recipe = _TESTED_RECIPES[recipe_name]
    # The image is noise, because different resize filters give similar results on smooth images.
    image = np.random.default_rng(0).integers(256, size=(*image_shape, 3), dtype=np.uint8)

    def compute_expected() -> NamedArrays:
        tensor, _ = reference_preprocess(image, input_shape, recipe)
        return {"tensor": tensor}

    return make_case(
        stage="preprocess",
        name=f"{recipe_name}-{name}",
        rule=rule,
        inputs={"image": image, "input_shape": input_shape},
        compute_expected=compute_expected,
        settings={"recipe": asdict(recipe)},
    )


def _unletterbox_case(recipe_name: str, image_shape: Shape, input_shape: Shape) -> Case:
    """Return a case that gives a box in the model's input pixels, and expects image pixels."""
    recipe = _TESTED_RECIPES[recipe_name]
    letterbox = reference.fit(image_shape, input_shape, recipe)
    scale_x, scale_y = letterbox.scale
    offset_x, offset_y = letterbox.offset
    # Choose an arbitrary box in the image, and map it into the model's input.
    image_boxes = np.array([[320, 180, 960, 540]])
    scaled_boxes = image_boxes * (scale_x, scale_y, scale_x, scale_y)
    input_boxes = np.add(scaled_boxes, (offset_x, offset_y, offset_x, offset_y)).astype(np.float32)

    image_height, image_width = image_shape
    input_height, input_width = input_shape
    return make_case(
        stage="unletterbox",
        name=f"{recipe_name}-{image_height}x{image_width}-in-{input_height}x{input_width}",
        rule="boxes are mapped back to the photo by (box - offset) / scale",
        inputs={"boxes": input_boxes, "image_shape": image_shape, "input_shape": input_shape},
        compute_expected=lambda: {"boxes": reference.to_photo(input_boxes, letterbox)},
        settings={"recipe": asdict(recipe)},
    )
