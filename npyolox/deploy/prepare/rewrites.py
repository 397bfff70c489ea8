"""Exact rewrites of a YOLOX graph.

Each yields its proposals: none if the graph lacks the pattern, several if the graph alone cannot
decide. None is trusted. `prepare` keeps a proposal only if it gives the original's detections.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx

from npyolox._base.arrays import Array
from npyolox.conventions.layouts import Layout
from npyolox.model.graph import Graph, make_tensor_runner, node_attributes
from npyolox.model.info import ModelInfo
from npyolox.model.raw_heads import find_raw_heads
from npyolox.model.session import Model
from npyolox.ops.grid import round_up_to_stride


class ModelVariant(NamedTuple):
    """A model and the layout of its outputs."""

    model: onnx.ModelProto
    layout: Layout


def expose_heads(draft: ModelVariant, info: ModelInfo, source: Model) -> Iterator[ModelVariant]:
    """Cut the graph after its last convolutions, so that nothing is done to every anchor."""
    for inside in find_raw_heads(source, info.input_shape, draft.model):
        if inside.strides == info.strides:
            yield ModelVariant(inside.extract_model(), Layout(root=draft.layout.root))


def fold_focus(draft: ModelVariant, info: ModelInfo, source: Model) -> Iterator[ModelVariant]:
    """Replace Focus (each 2x2 pixels as 12 channels, then a k x k kernel) by one 2k x 2k kernel."""
    graph = Graph(draft.model)
    stem = next((node for node in graph.nodes if node.op_type == "Conv"), None)
    weights = graph.constant_value(stem.input[1]) if stem else None
    if stem is None or weights is None or weights.shape[1] != 12:
        return
    # Exporters slice in different orders, so see where each channel's first pixel came from.
    marked = _blank(info)
    marked[0, :, :2, :2] = np.arange(12).reshape(3, 2, 2)
    origins = make_tensor_runner(source, draft.model, [stem.input[0]])(marked)[0][0, :, 0, 0]
    outputs, _, height, width = weights.shape
    folded = weights[:, origins.argsort()].reshape(outputs, 3, 2, 2, height, width)
    folded = folded.transpose(0, 1, 4, 2, 5, 3).reshape(outputs, 3, 2 * height, 2 * width)
    old: dict[str, Any] = {"strides": [1, 1], "pads": [0] * 4, **node_attributes(stem)}
    stem.input[:2] = graph.image_input.name, graph.add_constant("folded_focus", folded)
    if source.input.has_external_focus:  # it now takes the photo itself
        sides = graph.image_input.type.tensor_type.shape.dim
        sides[1].dim_value, (sides[2].dim_value, sides[3].dim_value) = 3, info.input_shape
    del stem.attribute[:]
    for name in ("strides", "pads"):
        stem.attribute.append(onnx.helper.make_attribute(name, [2 * side for side in old[name]]))
    yield draft._replace(model=graph.to_model())


def chain_pools(draft: ModelVariant, info: ModelInfo, source: Model) -> Iterator[ModelVariant]:
    """Pool over 9 and 13 cells by pooling over 5 again and again, which gives the same maxima."""
    graph = Graph(draft.model)
    pools: dict[tuple[str, int], onnx.NodeProto] = {}
    for node in graph.nodes:
        if node.op_type == "MaxPool":
            sides: Any = node_attributes(node)["kernel_shape"]
            pools[node.input[0], sides[0]] = node
    chained = [key for key in pools if (key[0], key[1] - 4) in pools and (key[0], 5) in pools]
    for pooled, side in chained:
        node = pools[pooled, side]
        node.input[0] = pools[pooled, side - 4].output[0]
        del node.attribute[:]
        node.attribute.extend(pools[pooled, 5].attribute)
    if chained:
        yield draft._replace(model=graph.to_model())


def free_size(draft: ModelVariant, info: ModelInfo, source: Model) -> Iterator[ModelVariant]:
    """Make the input's height and width dynamic."""
    if round_up_to_stride(info.input_shape, max(info.strides, default=1)) != info.input_shape:
        return  # its levels are joined at sizes that fit this input alone
    graph = Graph(draft.model)
    sides = graph.image_input.type.tensor_type.shape.dim
    height, width = (
        sides[1:3] if sides[3].dim_value in (3, 12) and sides[1].dim_value != 3 else sides[2:]
    )
    height.dim_param, width.dim_param = "height", "width"
    for node in graph.nodes:  # simplifiers turn "twice as large" into a fixed size
        if node.op_type == "Resize" and len(node.input) == 4 and node.input[3]:
            node.input[2:] = [graph.add_constant("twice", np.array([1, 1, 2, 2], np.float32))]
    graph.set_outputs([port.name for port in graph.proto.output])
    yield draft._replace(model=graph.to_model())


def free_batch(draft: ModelVariant, info: ModelInfo, source: Model) -> Iterator[ModelVariant]:
    """Make the batch size dynamic."""
    graph = Graph(draft.model)
    graph.image_input.type.tensor_type.shape.dim[0].dim_param = "batch"
    graph.set_outputs([port.name for port in graph.proto.output])
    yield draft._replace(model=graph.to_model())


def _blank(info: ModelInfo) -> Array:
    return np.zeros((1, 3, *info.input_shape), np.float32)
