"""Check the shapes of a model's outputs against a layout, and work out what each output holds.

A *layout* (see `npyolox.conventions.layouts`) describes how an exported model arranges its
predictions. A *level* is the set of anchors that have the same stride, and the finest level has the
smallest stride. `match_structure` combines a layout with the actual shapes to find the strides, the
outputs that belong to each level, and the positions of box, objectness and classes among the
channels. `match_structure` depends only on shapes, not on values, so its result can be cached.
`npyolox.stages.heads` then uses the result to read the values.

A layout's ``arrangement`` names one of three forms of output:

- ``nchw`` or ``nhwc``: 4-D *maps*. Each level has one map or, if the layout is ``split``, separate
  maps for the box, the objectness and the classes.
- ``flat`` or ``scrambled``: one ``[B, A, 5+C]`` array for all levels. These two arrangements differ
  only in the order of the values within the array.
- ``final``: tables of detections, from a model with built-in NMS.

In array shapes, ``B`` is the batch size, ``A`` the number of anchors and ``C`` the number of
classes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from npyolox._base.arrays import Shape
from npyolox.conventions.layouts import LAYOUTS, Layout
from npyolox.errors import InputError
from npyolox.ops.grid import infer_strides_from_anchor_count, infer_strides_from_maps
from npyolox.stages.final_tables import shapes_match_columns

# The shapes of all the outputs of a model, in the model's order.
OutputShapes = tuple[tuple[int, ...], ...]

# An anchor has 5 + C channels: 4 for the box, 1 for the objectness, and 1 for each class.
_BOX_CHANNELS = 4
_OBJECTNESS_CHANNELS = 1
NON_CLASS_CHANNELS = _BOX_CHANNELS + _OBJECTNESS_CHANNELS
MIN_CHANNELS = NON_CLASS_CHANNELS + 1  # A model has at least one class.


class Channels(NamedTuple):
    """The positions of the box, the objectness and the classes among an anchor's 5 + C channels."""

    box: slice
    objectness: int
    classes: slice


class OutputStructure(NamedTuple):
    """What each output of a model holds, as deduced from a layout and the outputs' shapes.

    Attributes:
        layout: The layout that the shapes were matched with.
        input_shape: The (height, width) of the input tensor.
        strides: The stride of each level in pixels, finest level first. The tuple is empty for a
            model with built-in NMS.
        outputs_per_level: For each level, finest first, the indices of the outputs that hold the
            level's maps. The list is empty if the outputs are not maps.
        channels: The positions of the box, the objectness and the classes.
    """

    layout: Layout
    input_shape: Shape
    strides: tuple[int, ...]
    outputs_per_level: list[list[int]]
    channels: Channels


@functools.lru_cache(maxsize=256)
def match_structure(shapes: OutputShapes, input_shape: Shape, layout: Layout) -> OutputStructure:
    """Return the structure that outputs of these shapes have in this layout.

    Raises:
        InputError: If the shapes are impossible in this layout or at this input size.
    """
    if layout.arrangement == "final":
        return _match_final_tables(shapes, input_shape, layout)
    if layout.arrangement in ("flat", "scrambled"):
        return _match_rows(shapes, input_shape, layout)
    return _match_maps(shapes, input_shape, layout)


@functools.lru_cache(maxsize=64)
def find_channels(order: str, num_channels: int) -> Channels:
    """Return the channel positions for a `Layout.order`, such as ``box-objectness-class``."""
    channel_counts = {
        "box": _BOX_CHANNELS,
        "objectness": _OBJECTNESS_CHANNELS,
        "class": num_channels - NON_CLASS_CHANNELS,
    }
    slices = {}
    start = 0
    for name in order.split("-"):
        stop = start + channel_counts[name]
        slices[name] = slice(start, stop)
        start = stop
    return Channels(slices["box"], slices["objectness"].start, slices["class"])


def format_shapes(shapes: Iterable[Sequence[object]]) -> str:
    """Format shapes for a message, for example as ``[1, 100, 5], [1, 100]``."""
    return ", ".join(str(list(shape)) for shape in shapes)


def _match_final_tables(
    shapes: OutputShapes, input_shape: Shape, layout: Layout
) -> OutputStructure:
    """Match the tables of detections that a model with built-in NMS returns."""
    if not shapes_match_columns(shapes, layout.columns):
        raise _layout_mismatch_error(shapes, layout)
    # The shapes do not reveal the number of classes, so these channels are only a placeholder.
    channels = find_channels(layout.order, MIN_CHANNELS)
    return OutputStructure(layout, input_shape, strides=(), outputs_per_level=[], channels=channels)


def _match_rows(shapes: OutputShapes, input_shape: Shape, layout: Layout) -> OutputStructure:
    """Match a single ``[B, A, 5+C]`` output that holds the anchors of all levels."""
    if layout.split or len(shapes) != 1 or len(shapes[0]) != 3:
        raise _layout_mismatch_error(shapes, layout)
    _, num_anchors, num_channels = shapes[0]
    if num_channels < MIN_CHANNELS:
        raise _layout_mismatch_error(shapes, layout)
    strides = infer_strides_from_anchor_count(input_shape, num_anchors, layout.finest_stride)
    channels = find_channels(layout.order, num_channels)
    return OutputStructure(layout, input_shape, strides, outputs_per_level=[], channels=channels)


def _match_maps(shapes: OutputShapes, input_shape: Shape, layout: Layout) -> OutputStructure:
    """Match 4-D maps: one per level, or separate box, objectness and class maps per level."""
    if any(len(shape) != 4 for shape in shapes):
        raise _layout_mismatch_error(shapes, layout)
    batch_sizes = {shape[0] for shape in shapes}
    if len(batch_sizes) != 1:
        raise _layout_mismatch_error(shapes, layout)

    # Maps with the same (height, width) belong to the same level.
    output_indices_by_map_shape: dict[Shape, list[int]] = {}
    output_channel_counts = []
    for output_index, shape in enumerate(shapes):
        if layout.arrangement == "nchw":
            _, num_channels, height, width = shape
        else:
            _, height, width, num_channels = shape
        output_indices_by_map_shape.setdefault((height, width), []).append(output_index)
        output_channel_counts.append(num_channels)
    # The finest level has the largest map, so it is sorted first.
    map_shapes = sorted(output_indices_by_map_shape, reverse=True)
    outputs_per_level = [output_indices_by_map_shape[map_shape] for map_shape in map_shapes]

    channel_counts_per_level = [
        [output_channel_counts[output_index] for output_index in output_indices]
        for output_indices in outputs_per_level
    ]
    finest_level_counts = channel_counts_per_level[0]
    all_levels_alike = all(counts == finest_level_counts for counts in channel_counts_per_level)
    if not all_levels_alike or not _channel_counts_fit_layout(finest_level_counts, layout):
        raise _layout_mismatch_error(shapes, layout)

    strides = infer_strides_from_maps(input_shape, map_shapes)
    channels = find_channels(layout.order, sum(finest_level_counts))
    return OutputStructure(layout, input_shape, strides, outputs_per_level, channels)


def _channel_counts_fit_layout(channel_counts: list[int], layout: Layout) -> bool:
    """Return whether one level can consist of maps with these numbers of channels."""
    if sum(channel_counts) < MIN_CHANNELS:
        return False
    if not layout.split:
        return len(channel_counts) == 1
    map_names = layout.order.split("-")
    if len(channel_counts) != len(map_names):
        return False
    counts = dict(zip(map_names, channel_counts, strict=True))
    return counts["box"] == _BOX_CHANNELS and counts["objectness"] == _OBJECTNESS_CHANNELS


def _layout_mismatch_error(shapes: OutputShapes, layout: Layout) -> InputError:
    return InputError(
        f"outputs of shape {format_shapes(shapes)} do not fit the layout {LAYOUTS.to_text(layout)}"
    )
