"""Find out what the post-processing inside an exported graph does.

Some exporters append decoding and NMS to the network, each in a different way. Instead of looking
for known patterns of nodes, this module tests what the nodes do. It replaces the raw heads (the
outputs of the last convolutions) with constants that contain one known box, runs the rest of the
graph, and looks for that box's numbers in the outputs. Which numbers appear, and where, shows the
order of the columns, the formula of the score, and the rules of the NMS.

Two neighbouring anchors predict the same test box, and all other anchors are background. Together
they have three scores. From the highest to the lowest, these are:

1. The main anchor's score for the last class. Every NMS keeps this one.
2. The main anchor's score for the first class. If this reaches the outputs too, the NMS considers
   every class of an anchor, and not only its best class.
3. The duplicate anchor's score for the first class. If neither anchor's score for the first class
   reaches the outputs, the NMS is class-agnostic: the box of the last class has suppressed the
   boxes of the first class.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox.conventions.layouts import Layout, final_layout
from npyolox.conventions.presets import PRESET_WITHOUT_NMS, Preset
from npyolox.errors import ModelError
from npyolox.model.graph import Graph
from npyolox.model.raw_heads import RawHeads
from npyolox.model.session import Model
from npyolox.ops.boxes import cxcywh_to_xyxy
from npyolox.ops.decode import decode_boxes
from npyolox.stages.final_tables import FINAL_COLUMNS

# The values of the test box are arbitrary. They only have to differ from each other, and the scores
# have to pass any usual threshold. The main anchor is in this cell of the finest feature map.
_TEST_ROW = 3
_TEST_COLUMN = 5
_TEST_OFFSETS = (0.3, 0.6, 0.9, 1.4)  # These are the undecoded x, y, width and height.
_TEST_OBJECTNESS = 0.98
_MAIN_LAST_CLASS_PROBABILITY = 0.96
_MAIN_FIRST_CLASS_PROBABILITY = 0.93
_DUPLICATE_FIRST_CLASS_PROBABILITY = 0.9
_BACKGROUND_LOGIT = -20

# Numbers are compared with these tolerances, which allow for a graph that computes in float16.
_RELATIVE_TOLERANCE = 3e-3
_ABSOLUTE_TOLERANCE = 1e-4


class ExportedPostprocess(NamedTuple):
    """What a graph does after its raw heads.

    Attributes:
        score_is_square_root: Whether a score is the square root of objectness x class probability.
        table_layout: The meaning of each output column, if the outputs are a table of detections.
        nms_preset: The rules of the graph's NMS, if it has one. A `Preset` is a set of thresholds
            and NMS rules. Its ``conf`` is the score threshold of the NMS node.
        max_per_class: The most boxes per class that the NMS keeps, if it has such a limit.
    """

    score_is_square_root: bool
    table_layout: Layout | None = None
    nms_preset: Preset | None = None
    max_per_class: int | None = None


class _NmsSettings(NamedTuple):
    """The optional inputs of ONNX's NonMaxSuppression node, in their order.

    The defaults are the values that apply if the node omits an input.
    """

    max_per_class: int = 0
    iou: float = 0
    conf: float = 0


def analyse_postprocess(model: Model, heads: RawHeads, input_shape: Shape) -> ExportedPostprocess:
    """Feed the test box to the nodes that follow the raw heads, and describe what they did.

    Raises:
        ModelError: If the outputs do not contain the box and its score in any known form.
    """
    outputs, nms_settings = _run_on_test_box(model, heads, input_shape)

    best_product = _TEST_OBJECTNESS * _MAIN_LAST_CLASS_PROBABILITY
    score_is_square_root = _contains(outputs, best_product**0.5)
    has_score = (
        score_is_square_root
        or _contains(outputs, best_product)
        or _contains(outputs, _MAIN_LAST_CLASS_PROBABILITY)
    )
    cxcywh = _decode_test_box(heads)
    xyxy = _corners_rounded_like_outputs(outputs, cxcywh)
    if not has_score or not _contains_box_in_any_form(outputs, xyxy, cxcywh, input_shape):
        raise ModelError(
            "the last layers have YOLOX's shapes, but the graph does not decode them as YOLOX "
            "does; if it outputs a table of boxes, name that layout with layout= (--layout)"
        )
    if not model.file.mentions_operator("NonMaxSuppression"):
        return ExportedPostprocess(score_is_square_root)

    score_exponent = 0.5 if score_is_square_root else 1
    preset = _infer_nms_preset(outputs, nms_settings, score_exponent, heads.num_classes)
    expected_row = (*xyxy, best_product**score_exponent, heads.num_classes - 1)
    expected_values = dict(zip(FINAL_COLUMNS, expected_row, strict=True))
    return ExportedPostprocess(
        score_is_square_root,
        table_layout=_find_table_layout(outputs, expected_values, model.input.batch_size or 1),
        nms_preset=preset,
        max_per_class=_effective_max_per_class(nms_settings, preset, heads),
    )


def _run_on_test_box(
    model: Model, heads: RawHeads, input_shape: Shape
) -> tuple[list[Array], _NmsSettings]:
    """Return the graph's outputs for the test box, and the settings of its NMS node."""
    batch_size = model.input.batch_size or 1
    graph = Graph(heads.proto)
    for level, head_map in zip(heads.levels, _make_test_maps(heads, batch_size), strict=True):
        first_channel = 0
        for layer in level:
            values = head_map[:, first_channel : first_channel + layer.num_channels]
            graph.replace_with_constant(
                layer.output_name, values.astype(layer.output_for_zero_input.dtype)
            )
            first_channel += layer.num_channels

    # The graph may compute the NMS settings, so they are read by making them outputs too.
    output_names = graph.output_names
    tensor_by_setting = _add_nms_setting_tensors(graph)
    graph.set_outputs([*output_names, *tensor_by_setting.values()])
    test_model = model.load_variant(graph.to_model().SerializeToString())
    results = test_model.run(np.zeros((batch_size, 3, *input_shape), np.float32))
    outputs, setting_arrays = results[: len(output_names)], results[len(output_names) :]
    value_by_setting = {
        setting: array.item(0)
        for setting, array in zip(tensor_by_setting, setting_arrays, strict=True)
    }
    return outputs, _NmsSettings(**value_by_setting)


def _make_test_maps(heads: RawHeads, batch_size: int) -> list[Array]:
    """Return a ``[B, 5+C, h, w]`` map for each level, with only the two test anchors set."""
    maps = [np.zeros((batch_size, *output.shape[1:])) for output in heads.outputs_for_zero_input]
    for head_map in maps:
        head_map[:, 4:] = _BACKGROUND_LOGIT

    finest_map = maps[0]
    num_rows, num_columns = finest_map.shape[2:]
    duplicate_column = _TEST_COLUMN + 1
    if num_rows <= _TEST_ROW or num_columns <= duplicate_column:
        raise ModelError("the input is too small to test the post-processing after the raw heads")

    tx, ty, tw, th = _TEST_OFFSETS
    objectness = _logit(_TEST_OBJECTNESS)
    main_anchor = finest_map[:, :, _TEST_ROW, _TEST_COLUMN]
    main_anchor[:, :6] = (tx, ty, tw, th, objectness, _logit(_MAIN_FIRST_CLASS_PROBABILITY))
    main_anchor[:, -1] = _logit(_MAIN_LAST_CLASS_PROBABILITY)
    # The duplicate anchor is one cell to the right, so its x offset is 1 less for the same box.
    duplicate_anchor = finest_map[:, :, _TEST_ROW, duplicate_column]
    first_class = _logit(_DUPLICATE_FIRST_CLASS_PROBABILITY)
    duplicate_anchor[:, :6] = (tx - 1, ty, tw, th, objectness, first_class)
    return maps


def _add_nms_setting_tensors(graph: Graph) -> dict[str, str]:
    """Add a one-dimensional copy of each setting that the first NMS node has.

    Returns:
        The name of each new tensor, by the name of its field in `_NmsSettings`.
    """
    nms_nodes = [node for node in graph.nodes if node.op_type == "NonMaxSuppression"]
    if not nms_nodes:
        return {}
    flat_shape = graph.add_constant("flat", np.array([-1]))
    input_names = nms_nodes[0].input[2:]  # The first two inputs are the boxes and the scores.
    # An omitted input has an empty name, or is missing from the end of the list.
    return {
        setting: graph.add_node("Reshape", [input_name, flat_shape], name_hint=f"nms_{setting}")
        for setting, input_name in zip(_NmsSettings._fields, input_names, strict=False)
        if input_name
    }


def _decode_test_box(heads: RawHeads) -> Array:
    """Return the test box as ``[4]`` cx, cy, w, h in input pixels."""
    grid = np.array([[_TEST_COLUMN], [_TEST_ROW], [heads.strides[0]]])
    cxcywh: Array = decode_boxes(np.array([_TEST_OFFSETS]), grid)[0]
    return cxcywh


def _corners_rounded_like_outputs(outputs: list[Array], cxcywh: Array) -> Array:
    """Return the box's ``[4]`` corners, in whole pixels if the outputs have them that way."""
    exact: Array = cxcywh_to_xyxy(cxcywh[None])[0]
    for corners in (exact, np.floor(exact), exact.round()):
        if _contains_all(outputs, corners):
            return corners
    return exact


def _contains_box_in_any_form(
    outputs: list[Array], xyxy: Array, cxcywh: Array, input_shape: Shape
) -> bool:
    """Return whether the box appears in pixels, in fractions of the input, or still undecoded."""
    height, width = input_shape
    input_size = np.array([width, height, width, height])
    forms = (xyxy, xyxy / input_size, cxcywh, cxcywh / input_size, np.array(_TEST_OFFSETS))
    return any(_contains_all(outputs, box) for box in forms)


def _infer_nms_preset(
    outputs: list[Array], settings: _NmsSettings, score_exponent: float, num_classes: int
) -> Preset:
    """Return the rules of the NMS, from its settings and from which scores it let through."""

    def score_survived(class_probability: float) -> bool:
        return _contains(outputs, (_TEST_OBJECTNESS * class_probability) ** score_exponent)

    keeps_all_classes_of_an_anchor = score_survived(_MAIN_FIRST_CLASS_PROBABILITY)
    keeps_overlapping_classes = keeps_all_classes_of_an_anchor or score_survived(
        _DUPLICATE_FIRST_CLASS_PROBABILITY
    )
    # The test shows four of the preset's rules. The others, such as clipping, are taken from the
    # preset that npyolox uses when it runs this model. Rounding turns a float32 such as 0.44999999
    # back into the number that the exporter was given.
    return replace(
        PRESET_WITHOUT_NMS,
        conf=round(max(settings.conf, 0), 6),
        iou=round(settings.iou, 6),
        labels="all" if keeps_all_classes_of_an_anchor else "best",
        agnostic=num_classes > 1 and not keeps_overlapping_classes,
    )


def _effective_max_per_class(settings: _NmsSettings, preset: Preset, heads: RawHeads) -> int | None:
    """Return the NMS node's box limit, or ``None`` if it has no effect or is not per class."""
    # Exporters switch the limit off with a huge value, such as the number of anchors.
    num_finest_cells = heads.outputs_for_zero_input[0][0, 0].size
    if preset.agnostic or not 0 < settings.max_per_class < num_finest_cells:
        return None
    return settings.max_per_class


def _find_table_layout(
    outputs: list[Array], expected_values: dict[str, float], batch_size: int
) -> Layout | None:
    """Return the meaning of the outputs' columns, or ``None`` if they are not a readable table.

    ``expected_values`` holds the test box's corners, score and class, by column name. Each column
    is identified by which of those values it contains.
    """
    outputs_with_x1 = [output for output in outputs if _contains([output], expected_values["x1"])]
    if not outputs_with_x1:
        return None
    box_output = outputs_with_x1[0]
    has_batch_axis = box_output.ndim == 3
    is_single_table = box_output.ndim == 2 and batch_size == 1
    if not has_batch_axis and not is_single_table:
        return None

    # Put all outputs that have one entry per detection side by side. Any other output, such as a
    # count of the detections, is not read, and is None in `tables`.
    rows_shape = box_output.shape[:-1]
    num_rows = int(np.prod(rows_shape))
    tables = [
        output.reshape(num_rows, -1) if rows_shape in (output.shape, output.shape[:-1]) else None
        for output in outputs
    ]
    joined_table = np.hstack([table for table in tables if table is not None])
    column_names = _name_columns(joined_table, expected_values)
    if column_names is None:
        return None

    # Build a description such as "x1:y1:x2:y2:score/class/-". A slash separates the outputs, a
    # colon separates the columns of one output, and a dash marks whatever is not read.
    output_texts = []
    for table in tables:
        if table is None:
            output_texts.append("-")
        else:
            num_columns = table.shape[1]
            output_texts.append(":".join(column_names[:num_columns]))
            column_names = column_names[num_columns:]
    return final_layout("/".join(output_texts))


def _name_columns(table: Array, expected_values: dict[str, float]) -> list[str] | None:
    """Name each column, with ``-`` for unused ones. Return ``None`` if a value is in no column."""
    rows_with_score = table[_is_close(table, expected_values["score"]).any(axis=1)]
    if len(rows_with_score) == 0:
        return None
    names = ["-"] * table.shape[1]
    for name, value in expected_values.items():
        matching_columns = np.flatnonzero(_is_close(rows_with_score[0], value))
        if len(matching_columns) == 0:
            return None
        # Some tables have a column for the image's index in the batch. In a model with one class,
        # that index and the class id are both 0. The index column usually comes before the class
        # column, so the last match is taken.
        names[matching_columns[-1]] = name
    return names


def _contains(outputs: list[Array], value: float) -> bool:
    return any(_is_close(output, value).any() for output in outputs)


def _contains_all(outputs: list[Array], values: Array) -> bool:
    return all(_contains(outputs, value) for value in values)


def _is_close(array: Array, value: float) -> Array:
    return np.isclose(array, value, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE)


def _logit(probability: float) -> float:
    return float(np.log(probability / (1 - probability)))
