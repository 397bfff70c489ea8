"""Filter first, inside the network: run the class branch only at cells whose objectness passes.

A cell's classes depend on the patch around it, 5x5 in YOLOX. The patches of the cells that pass are
laid side by side, the branch runs on that strip without padding, and what lies beyond the map is
zeroed before each convolution, as its padding was. Where many cells pass, the branch runs whole.

The threshold is the constant `OBJECTNESS_FLOOR_INPUT`, minus infinity, so other programs get every
value.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from npyolox.deploy.prepare.rewrites import ModelVariant
from npyolox.model.file import OBJECTNESS_FLOOR_INPUT
from npyolox.model.graph import Graph, node_attributes
from npyolox.model.info import ModelInfo
from npyolox.model.session import Model

_NO_CLASS = -100.0  # the class logit of a cell that was passed over
_CELLS_PER_PATCH = 14  # one patch takes as long as this many cells of the whole map; measured on S
_LEAST_OPSET = 11


def make_class_branch_sparse(
    draft: ModelVariant, info: ModelInfo, source: Model
) -> Iterator[ModelVariant]:
    """Put each level's class branch into an ``If`` that chooses between patches and the whole."""
    graph = Graph(draft.model)
    if not draft.layout.is_raw_heads or graph.constant_value(OBJECTNESS_FLOOR_INPUT) is not None:
        return
    heads = [graph.producers[port.name] for port in graph.proto.output]
    halves = any(own.data_type == onnx.TensorProto.FLOAT16 for own in graph.proto.initializer)
    if halves or graph.opset < _LEAST_OPSET:
        return
    if any(head.op_type != "Concat" or len(head.input) != 3 for head in heads):
        return
    floor = graph.add_constant(OBJECTNESS_FLOOR_INPUT, np.array([-np.inf], np.float32))
    shared = {id(node) for node in graph.upstream(name for h in heads for name in h.input[:2])}
    for level, head in enumerate(heads):
        _, objectness, classes = head.input
        branch = [node for node in graph.upstream([classes]) if id(node) not in shared]
        branch = [node for node in branch if node.op_type != "Constant"]
        if not (radii := _radii(branch)):
            return
        # In a quantised model, a convolution runs on integers only beside what dequantises for it.
        feeder = graph.producers[branch[min(radii)].input[0]]
        dense = (
            [feeder, *branch]
            if feeder.op_type == "DequantizeLinear" and feeder not in branch
            else branch
        )

        below = graph.add_node("Less", [objectness, floor], "below")
        cells = graph.add_node(
            "NonZero", [graph.add_node("Not", [below], "passing")], "cells"
        )  # [4, K]
        per_patch = graph.add_constant("per_patch", np.array(_CELLS_PER_PATCH))
        cost = graph.add_node("Mul", [graph.add_node("Size", [cells], "size"), per_patch], "cost")
        four = graph.add_constant("four", np.array(4))
        budget = graph.add_node(
            "Mul", [graph.add_node("Size", [objectness], "size"), four], "budget"
        )
        patches = _Branch(graph, f"patches{level}")
        whole = _Branch(graph, f"whole{level}")
        head.input[2] = graph.add_node(
            "If",
            [graph.add_node("Less", [cost, budget], "few")],
            "classes",
            then_branch=patches.finish(_on_patches(patches, branch, objectness, cells)),
            else_branch=whole.finish([whole.copy(node) for node in dense][-1]),
        )
    yield draft._replace(model=graph.to_model())


class _Branch:
    """One side of an ``If``. It holds its own weights, or onnxruntime would not optimise them."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self._name = graph, name
        self.names: dict[str, str] = {}  # of the tensors that were copied
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []

    def add(self, op: str, *inputs: Any, **settings: Any) -> str:
        """Add a node. An input that is not a name becomes a constant."""
        names = [own if isinstance(own, str) else self._constant(own) for own in inputs]
        output = f"{self._name}_{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(op, names, [output], **settings))
        return output

    def copy(self, node: onnx.NodeProto, first: str | None = None, **changes: Any) -> str:
        """Copy a node of the main graph, perhaps with another first input or other attributes."""
        inputs = [
            self.names.get(name, name)
            if (value := self.graph.constant_value(name)) is None
            else value
            for name in node.input
        ]
        settings = {**node_attributes(node), **changes, "domain": node.domain}
        self.names[node.output[0]] = self.add(
            node.op_type, first or inputs[0], *inputs[1:], **settings
        )
        return self.names[node.output[0]]

    def finish(self, output: str) -> onnx.GraphProto:
        result = onnx.helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)
        needed, nodes = {output}, []
        for node in reversed(self._nodes):
            if node.output[0] in needed:
                needed |= set(node.input)
                nodes.append(node)
        weights = [own for own in self._weights if own.name in needed]
        return onnx.helper.make_graph(nodes[::-1], self._name, [], [result], weights)

    def _constant(self, value: Any) -> str:
        name = f"{self._name}_constant{len(self._weights)}"
        self._weights.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name


def _radii(branch: list[onnx.NodeProto]) -> dict[int, int]:
    """Return how far each of the branch's convolutions looks, by its place, if it does."""
    convolutions = (
        (i, node_attributes(node)) for i, node in enumerate(branch) if node.op_type == "Conv"
    )
    pads: dict[int, Any] = {index: own.get("pads", [0]) for index, own in convolutions}
    return {index: own[0] for index, own in pads.items() if own[0]}


def _on_patches(out: _Branch, branch: list[onnx.NodeProto], objectness: str, cells: str) -> str:
    """Run the branch on the ``[4, K]`` cells' patches, and return ``[B, C, h, w]`` classes."""
    radii = _radii(branch)
    radius = sum(radii.values())
    side, steps = 2 * radius + 1, np.arange(-radius, radius + 1)

    # One more cell, so that the strip is never empty.
    cells = out.add("Concat", cells, np.zeros((4, 1), np.int64), axis=1)
    shape = out.add("Shape", objectness)
    height, width = (out.add("Gather", shape, axis) for axis in (2, 3))
    row, column = (out.add("Gather", cells, axis) for axis in (2, 3))
    # Both broadcast to [side, K, side]: the strip's rows, its patches, and their columns.
    rows = out.add("Add", out.add("Reshape", row, [1, -1, 1]), steps[:, None, None])
    columns = out.add("Add", out.add("Reshape", column, [1, -1, 1]), steps)

    def within(indices: str, size: str) -> str:
        return out.add("And", out.add("Greater", indices, -1), out.add("Less", indices, size))

    inside = out.add(
        "Reshape", out.add("And", within(rows, height), within(columns, width)), [side, -1]
    )
    flat = out.add("Reshape", out.add("Add", out.add("Mul", rows, width), columns), [side, -1])
    flat = out.add("Mul", flat, out.add("Cast", inside, to=onnx.TensorProto.INT64))
    mask = out.add("Cast", inside, to=onnx.TensorProto.FLOAT)

    def strip(features: str) -> str:
        return out.add("Gather", out.add("Reshape", features, [0, 0, -1]), flat, axis=2)

    trimmed = 0
    for index, node in enumerate(branch):
        if index not in radii:
            result = out.copy(node)
            continue
        features = out.names.get(node.input[0], node.input[0])
        maker = out.graph.producers[node.input[0]]
        quantized = maker.op_type == "DequantizeLinear"
        if not trimmed and quantized:  # gathered first, so that only the strip is dequantised
            features = out.copy(maker, strip(maker.input[0]))
        elif not trimmed:
            features = strip(features)
        own = out.add("Slice", mask, [trimmed] * 2, [-trimmed] * 2) if trimmed else mask
        features = out.add("Mul", features, own)
        if quantized:  # which changes no value, and lets the convolution run on integers
            steps_of = [out.graph.constant_value(name) for name in maker.input[1:]]
            features = out.copy(maker, out.add("QuantizeLinear", features, *steps_of))
        trimmed += radii[index]
        strides = [1, side if trimmed == radius else 1]
        result = out.copy(node, features, pads=[0] * 4, strides=strides)

    values = out.add("Reshape", result, [0, 0, -1])  # [B, C, K]
    places = out.add(
        "Expand", out.add("Add", out.add("Mul", row, width), column), out.add("Shape", values)
    )
    leading = out.add("Slice", out.add("Shape", values), [0], [2])
    whole = out.add("Concat", leading, out.add("Slice", shape, [2], [4]), axis=0)
    fill = onnx.numpy_helper.from_array(np.array([_NO_CLASS], np.float32))
    blank = out.add("Reshape", out.add("ConstantOfShape", whole, value=fill), [0, 0, -1])
    return out.add("Reshape", out.add("ScatterElements", blank, places, values, axis=2), whole)
