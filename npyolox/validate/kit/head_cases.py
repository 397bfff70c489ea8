"""Build the conformance kit's ``decode`` and ``postprocess`` cases from synthetic model outputs.

The kit is a folder of test cases for a port, which is another implementation of the YOLOX pipeline.

The outputs are the raw heads of a model with three classes: one ``[1, 8, h, w]`` tensor of logits
for each stride. Each cell of a head is an anchor, which predicts one box. Most cases set a few
anchors of the finest head (stride 8) by hand, and leave all the other anchors without an object.
Anchors are numbered row by row. The expected results come from `npyolox.reference`.

A case has a rule, which says in words what it tests. A case also names a layout (the form in
which a model returns its outputs), a preset (thresholds and NMS settings) and a recipe
(preprocessing settings). Each of these has a variant named ``megvii``, which follows Megvii's
original YOLOX code. The shapes of inputs and photos are (height, width).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from math import inf, nan
from typing import NamedTuple

import numpy as np

from npyolox import reference
from npyolox._base.arrays import Array, Shape
from npyolox.conventions.layouts import LAYOUTS
from npyolox.conventions.presets import PRESETS
from npyolox.conventions.recipes import RECIPES
from npyolox.validate.kit.case import Case, NamedArrays, layout_settings, make_case, name_outputs

_STRIDES = (8, 16, 32)

_CHANNEL_COUNT = 8
_BOX_CHANNELS = slice(0, 4)
_SIZE_CHANNELS = slice(2, 4)
_SCORE_CHANNELS = slice(4, None)  # the objectness and the three classes

_BACKGROUND_LOGIT = -20  # a probability of about 2e-9, far below every preset's threshold

# This input is wider than it is tall, so a port that swaps rows and columns fails.
_WIDE_INPUT = (64, 96)


class _Prediction(NamedTuple):
    """One anchor's raw values. The defaults are a confident object of class 0 that fills a cell."""

    centre_offset: tuple[float, float] = (0.5, 0.5)  # x and y, in cells
    log_size: tuple[float, float] = (0, 0)  # the logarithms of the width and height in cells
    objectness_logit: float = 9
    class_logits: tuple[float, float, float] = (9, -9, -9)

    def to_channels(self) -> list[float]:
        """Return the values in the order of a head's channels."""
        return [*self.centre_offset, *self.log_size, self.objectness_logit, *self.class_logits]


class _DecodingEdgeCase(NamedTuple):
    """A rule of decoding in words, and the predictions (by anchor index) that test the rule."""

    name: str
    rule: str
    input_shape: Shape
    predictions: dict[int, _Prediction]


_DECODING_EDGE_CASES = [
    # The finest head has 80 columns here, so anchor 161 is in row 2 and column 1.
    _DecodingEdgeCase(
        name="anchor-161",
        rule="anchors are numbered row by row, and no 0.5 is added to a cell's position",
        input_shape=(640, 640),
        predictions={161: _Prediction()},
    ),
    # The finest head has 8 rows and 12 columns here, so anchor 8 is still in the first row.
    _DecodingEdgeCase(
        name="non-square",
        rule="the number of grid columns comes from the input's width",
        input_shape=_WIDE_INPUT,
        predictions={8: _Prediction(centre_offset=(0, 0))},
    ),
    _DecodingEdgeCase(
        name="extreme-logits",
        rule="the width and height logits are capped at 30",  # before exp() turns them into sizes
        input_shape=_WIDE_INPUT,
        predictions={
            8: _Prediction(
                centre_offset=(0, 0),
                log_size=(89, -1000),  # exp(89) overflows float32
                objectness_logit=1000,
                class_logits=(-1000, 1000, 0),
            )
        },
    ),
    # In float32, the sigmoid of each of these class logits is exactly 1, so the classes tie.
    _DecodingEdgeCase(
        name="saturated-classes",
        rule="among classes with equal probabilities, the lowest class id is chosen",
        input_shape=_WIDE_INPUT,
        predictions={8: _Prediction(class_logits=(17, 18, 20))},
    ),
    _DecodingEdgeCase(
        name="minus-infinity",
        rule="a logit of minus infinity is a probability of 0",
        input_shape=_WIDE_INPUT,
        predictions={
            8: _Prediction(class_logits=(-inf, 9, -inf)),
            40: _Prediction(objectness_logit=-inf, class_logits=(9, 9, 9)),
        },
    ),
]


def decode_cases() -> Iterator[Case]:
    """Yield a ``decode`` case for each edge case of decoding."""
    for name, rule, input_shape, predictions in _DECODING_EDGE_CASES:
        yield _decode_case(name, rule, _make_heads(input_shape, predictions), input_shape)


def postprocess_cases() -> Iterator[Case]:
    """Yield the ``postprocess`` cases, in which a port turns model outputs into detections."""
    for name, rule, input_shape, predictions in _DECODING_EDGE_CASES:
        heads = _make_heads(input_shape, predictions)
        yield from _cases_in_both_layouts(name, rule, heads, input_shape)
    yield from _output_format_cases()
    yield from _non_finite_cases()
    yield from _confidence_threshold_cases()
    yield from _crowd_cases()
    yield from _scaled_photo_cases()
    yield from _many_candidates_cases()


def _output_format_cases() -> Iterator[Case]:
    """Yield cases that test the class count, wrong input sizes, and already decoded outputs."""
    # A 416x416 input has 52 * 52 + 26 * 26 + 13 * 13 = 3549 anchors.
    heads_for_416 = _make_heads((416, 416), {161: _Prediction()})
    rule = "an output of shape [1, 3549, 8] has 3 classes"
    yield _postprocess_case("three-classes", rule, heads_for_416, input_shape=(416, 416))
    rule = "3549 anchors do not fit a 640x640 input, which is an error"
    yield _postprocess_case("wrong-size", rule, heads_for_416, input_shape=(640, 640))
    rule = "an input size of 1080 is not a multiple of 32, which is an error"
    yield _postprocess_case("size-1080", rule, heads_for_416, input_shape=(1080, 1080))

    rule = "decoded boxes are not decoded again"
    heads = _make_heads(_WIDE_INPUT, {8: _Prediction()})
    yield _postprocess_case("already-decoded", rule, heads, _WIDE_INPUT, layout_name="decoded")


def _non_finite_cases() -> Iterator[Case]:
    """Yield cases in which some or all of the anchors hold NaN or infinity."""
    rule = "an anchor that holds NaN is left out, and does not affect other anchors"
    # Anchor 9 has a NaN width, the same box centre as anchor 8, and a higher score. So a port that
    # fails to drop anchor 9 may let it suppress anchor 8.
    nan_width = _Prediction(
        centre_offset=(-0.5, 0.5), log_size=(nan, 0), objectness_logit=12, class_logits=(12, -9, -9)
    )
    heads = _make_heads(_WIDE_INPUT, {8: _Prediction(), 9: nan_width})
    yield from _cases_in_both_layouts("one-nan", rule, heads, _WIDE_INPUT)

    rule = "an anchor that holds infinity is left out, and does not affect other anchors"
    infinite_objectness = _Prediction(objectness_logit=inf, class_logits=(9, 9, 9))
    infinite_width = _Prediction(centre_offset=(0, 0), log_size=(inf, 0))
    heads = _make_heads(_WIDE_INPUT, {8: _Prediction(), 9: infinite_objectness, 40: infinite_width})
    yield from _cases_in_both_layouts("infinity", rule, heads, _WIDE_INPUT)

    rule = "outputs that hold only NaN are an error"
    heads = [np.full_like(head, nan) for head in _make_heads(_WIDE_INPUT, {})]
    yield from _cases_in_both_layouts("only-nan", rule, heads, _WIDE_INPUT)


def _confidence_threshold_cases() -> Iterator[Case]:
    """Yield cases in which no score reaches the confidence threshold, or one score equals it."""
    rule = "outputs without an object give no detections"
    yield from _cases_in_both_layouts("nothing", rule, _make_heads(_WIDE_INPUT, {}), _WIDE_INPUT)

    # Two logits of 0 give a score of exactly 0.5 * 0.5 = 0.25, the megvii preset's threshold.
    at_threshold = _Prediction(centre_offset=(0, 0), objectness_logit=0, class_logits=(0, -9, -9))
    heads = _make_heads(_WIDE_INPUT, {8: at_threshold})
    rule = "a score that equals the threshold passes"
    yield from _cases_in_both_layouts("at-conf", rule, heads, _WIDE_INPUT)
    rule = "a score that equals the threshold does not pass if the preset is strict"
    yield from _cases_in_both_layouts(
        "at-conf-strict", rule, heads, _WIDE_INPUT, preset_name="megvii,strict=true"
    )


def _crowd_cases() -> Iterator[Case]:
    """Yield cases that run every built-in preset on the same random, heavily overlapping boxes."""
    rng = np.random.default_rng(1)
    heads = _make_heads(_WIDE_INPUT, {})
    for head in heads:
        head[:] = rng.normal(0, 0.4, head.shape)
        head[:, _SIZE_CHANNELS] += 1.2  # boxes about three cells wide, so that neighbours overlap
        head[:, _SCORE_CHANNELS] *= 5  # spreads the probabilities over most of the range 0 to 1
    rule = "many overlapping boxes in a non-square input"
    for preset_name in PRESETS:
        name = f"crowd-{preset_name}"
        yield from _cases_in_both_layouts(name, rule, heads, _WIDE_INPUT, preset_name)


def _scaled_photo_cases() -> Iterator[Case]:
    """Yield cases whose boxes must be mapped back to a photo that is larger than the input."""
    # The portrait photo fills only the left third of the input, and the rest is padding. Anchors 13
    # and 62 are in columns 1 and 2 of 12, so their boxes lie on the photo.
    heads = _make_heads(_WIDE_INPUT, {13: _Prediction(), 62: _Prediction(log_size=(0.5, 0.25))})
    for orientation, image_shape in [("landscape", (250, 480)), ("portrait", (480, 250))]:
        rule = f"boxes are mapped back to the pixels of a {orientation} photo"
        yield from _cases_in_both_layouts(
            f"scaled-{orientation}", rule, heads, _WIDE_INPUT, image_shape=image_shape
        )


def _many_candidates_cases() -> Iterator[Case]:
    """Yield cases that a port fails if it limits NMS to a fixed number of top-scoring boxes."""
    # The finest head has 16 rows and 24 columns. All its anchors but the last predict the same box,
    # which NMS keeps once. The last anchor predicts a second object, and has the lowest score.
    input_shape = (128, 192)
    num_rows, num_columns = 16, 24
    last_anchor = num_rows * num_columns - 1
    predictions = {last_anchor: _Prediction(objectness_logit=1)}
    for anchor_index in range(last_anchor):
        row, column = divmod(anchor_index, num_columns)
        offset_to_first_cell = (0.5 - column, 0.5 - row)
        falling_logit = 6 - anchor_index / 100  # avoids ties, and stays above the last anchor's 1
        predictions[anchor_index] = _Prediction(
            centre_offset=offset_to_first_cell, objectness_logit=falling_logit
        )
    rule = f"all {len(predictions)} candidates take part in NMS, and not only the best 100 or 300"
    heads = _make_heads(input_shape, predictions)
    yield from _cases_in_both_layouts("many-candidates", rule, heads, input_shape)


def _make_heads(input_shape: Shape, predictions: Mapping[int, _Prediction]) -> list[Array]:
    """Return raw heads that hold no object, apart from ``predictions`` in the finest head."""
    height, width = input_shape
    heads = []
    for stride in _STRIDES:
        head = np.zeros((1, _CHANNEL_COUNT, height // stride, width // stride), np.float32)
        head[:, _SCORE_CHANNELS] = _BACKGROUND_LOGIT
        heads.append(head)
    finest_head_view = heads[0].reshape(_CHANNEL_COUNT, -1)  # one column for each anchor
    for anchor_index, prediction in predictions.items():
        finest_head_view[:, anchor_index] = prediction.to_channels()
    return heads


def _decode_case(name: str, rule: str, heads: list[Array], input_shape: Shape) -> Case:
    """Return a case that expects one row for each anchor, with boxes divided by the input size."""
    height, width = input_shape

    def compute_expected() -> NamedArrays:
        rows = reference.decode(reference.flatten(heads), input_shape)
        rows[:, _BOX_CHANNELS] /= (width, height, width, height)
        return {"decoded": rows[np.newaxis]}

    return make_case(
        stage="decode",
        name=name,
        rule=rule,
        inputs={**name_outputs(heads), "input_shape": input_shape},
        compute_expected=compute_expected,
        settings={"layout": layout_settings(LAYOUTS["heads"])},
    )


def _cases_in_both_layouts(
    name: str,
    rule: str,
    heads: list[Array],
    input_shape: Shape,
    preset_name: str = "megvii",
    image_shape: Shape | None = None,
) -> Iterator[Case]:
    """Yield two ``postprocess`` cases: one with raw heads, and one with a row for each anchor."""
    yield _postprocess_case(name, rule, heads, input_shape, preset_name, "heads", image_shape)
    yield _postprocess_case(
        f"{name}-flat", rule, heads, input_shape, preset_name, "megvii", image_shape
    )


def _postprocess_case(
    name: str,
    rule: str,
    heads: list[Array],
    input_shape: Shape,
    preset_name: str = "megvii",
    layout_name: str = "megvii",
    image_shape: Shape | None = None,
) -> Case:
    """Return a ``postprocess`` case.

    Args:
        layout_name: The form in which the port receives ``heads``. "heads" leaves them as they
            are, "megvii" flattens them to one row for each anchor and applies the sigmoid, and
            "decoded" also decodes the boxes.
        image_shape: The shape of the photo. The default is the shape of the model's input.
    """
    photo_shape = image_shape or input_shape
    preset = PRESETS.resolve(preset_name)
    recipe = RECIPES["megvii"]
    flat_rows = reference.flatten(heads)
    if layout_name == "heads":
        outputs = heads
    elif layout_name == "megvii":
        outputs = [flat_rows[np.newaxis]]
    else:
        outputs = [reference.decode(flat_rows, input_shape)[np.newaxis]]

    def compute_expected() -> NamedArrays:
        letterbox = reference.fit(photo_shape, input_shape, recipe)
        decoded_rows = reference.decode(flat_rows, input_shape)
        return {"detections": reference.postprocess(decoded_rows, letterbox, preset)}

    return make_case(
        stage="postprocess",
        name=name,
        rule=rule,
        inputs={**name_outputs(outputs), "input_shape": input_shape, "image_shape": photo_shape},
        compute_expected=compute_expected,
        settings={
            "layout": layout_settings(LAYOUTS[layout_name]),
            "preset": asdict(preset),
            "recipe": asdict(recipe),
        },
    )
