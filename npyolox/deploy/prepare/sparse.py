"""Rewrite a model's graph to compute class scores only for cells with a high enough objectness.

YOLOX predicts on several feature maps, called levels. Each level has a class branch: a few
convolutions that only the class scores depend on. Most cells of a level have such a low objectness
that no class score could make them a detection, so their class scores are wasted work.

The rewrite puts each class branch into an ``If`` node. If few cells pass the objectness threshold,
the node runs the branch only on small patches around them, as the `patches` module describes.
Otherwise it runs the branch on the full feature map.

The threshold is a constant in the graph, and `OBJECTNESS_FLOOR_INPUT` is its name. Its stored value
is minus infinity, so programs other than npyolox get every class score. When npyolox loads the
model, it turns the constant into an input, and passes the real threshold with each inference.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx

from npyolox.deploy.prepare.patches import convolution_radius, run_branch_on_patches
from npyolox.deploy.prepare.rewrites import ModelVariant
from npyolox.deploy.prepare.subgraph import SubgraphBuilder
from npyolox.model.file import OBJECTNESS_FLOOR_INPUT
from npyolox.model.graph import Graph
from npyolox.model.pipeline import Pipeline

# Running the class branch on one patch takes as long as running it on this many cells of the full
# feature map. This was measured on a model of the size of YOLOX-S.
_PATCH_COST_IN_CELLS = 14
# This is the first ONNX operator set that has ScatterElements.
_MIN_OPSET = 11

# A level's head is the Concat node that makes its output. These are the indices of its inputs.
_BOX, _OBJECTNESS, _CLASSES = range(3)


def make_class_branch_sparse(variant: ModelVariant, original: Pipeline) -> Iterator[ModelVariant]:
    """Yield a copy of the model in which each level's class branch is inside an ``If`` node.

    Nothing is yielded if the graph is unsuitable. The graph must end at its raw heads: for each
    level, the concatenated and undecoded outputs of the last convolutions.

    Args:
        variant: The model to edit.
        original: Unused. All of `prepare`'s rewrites take the same arguments.
    """
    graph = Graph(variant.proto)
    if not variant.layout.is_raw_heads or not _can_be_made_sparse(graph):
        return
    heads = [graph.producers[name] for name in graph.output_names]
    if not all(head.op_type == "Concat" and len(head.input) == 3 for head in heads):
        return
    class_branches = _find_class_branches(graph, heads)
    for branch in class_branches:
        if not any(convolution_radius(node) for node in branch):
            return  # A branch with only 1x1 convolutions has no patches to cut out.

    threshold = graph.add_constant(OBJECTNESS_FLOOR_INPUT, np.array([-np.inf], np.float32))
    for level, (head, branch) in enumerate(zip(heads, class_branches, strict=True)):
        objectness = head.input[_OBJECTNESS]
        head.input[_CLASSES] = _add_if_node(graph, level, branch, objectness, threshold)
    yield variant._replace(proto=graph.to_model())


def _can_be_made_sparse(graph: Graph) -> bool:
    is_sparse_already = graph.constant_value(OBJECTNESS_FLOOR_INPUT) is not None
    # The added nodes compute in float32, so they cannot be joined to a float16 graph.
    has_float16_weights = any(
        tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.proto.initializer
    )
    return not is_sparse_already and not has_float16_weights and graph.opset >= _MIN_OPSET


def _find_class_branches(graph: Graph, heads: list[onnx.NodeProto]) -> list[list[onnx.NodeProto]]:
    """Return, for each level, the nodes that only its class scores need, in topological order."""
    box_and_objectness = [head.input[index] for head in heads for index in (_BOX, _OBJECTNESS)]
    # Nodes cannot be hashed, so the set holds their ids.
    always_needed_ids = {id(node) for node in graph.upstream(box_and_objectness)}
    branches = []
    for head in heads:
        branch = [
            node
            for node in graph.upstream([head.input[_CLASSES]])
            if id(node) not in always_needed_ids and node.op_type != "Constant"
        ]
        branches.append(branch)
    return branches


def _add_if_node(
    graph: Graph, level: int, branch: list[onnx.NodeProto], objectness: str, threshold: str
) -> str:
    """Add the ``If`` node of one level, and return the name of its ``[B, C, h, w]`` class logits.

    Args:
        branch: The nodes of the level's class branch.
        objectness: The name of the level's ``[B, 1, h, w]`` objectness logits.
        threshold: The name of the constant that an objectness logit must reach.
    """
    # The last positional argument of `add_node` is only used to name the node's output.
    is_below_threshold = graph.add_node("Less", [objectness, threshold], "below")
    is_passing = graph.add_node("Not", [is_below_threshold], "passing")
    # NonZero returns [4, K]: the batch index, channel, row and column of the K passing cells.
    passing_cells = graph.add_node("NonZero", [is_passing], "cells")
    patches_are_faster = _add_cost_comparison(graph, passing_cells, objectness)

    patches_subgraph = SubgraphBuilder(graph, f"patches{level}")
    classes_from_patches = run_branch_on_patches(
        patches_subgraph, branch, objectness, passing_cells
    )
    full_map_subgraph = SubgraphBuilder(graph, f"whole{level}")
    classes_from_full_map = _run_branch_on_full_map(full_map_subgraph, branch)
    return graph.add_node(
        "If",
        [patches_are_faster],
        "classes",
        then_branch=patches_subgraph.build(classes_from_patches),
        else_branch=full_map_subgraph.build(classes_from_full_map),
    )


def _add_cost_comparison(graph: Graph, passing_cells: str, objectness: str) -> str:
    """Add nodes that test whether K patches cost less than the full map. Return the result's name.

    The test is ``K * _PATCH_COST_IN_CELLS < number of cells``. The Size node of the ``[4, K]``
    tensor ``passing_cells`` gives 4 * K instead of K, so the right side is multiplied by 4 too.
    """
    cost_per_patch = graph.add_constant("per_patch", np.array(_PATCH_COST_IN_CELLS))
    num_coordinates = graph.add_node("Size", [passing_cells], "size")
    cost_of_patches = graph.add_node("Mul", [num_coordinates, cost_per_patch], "cost")

    coordinates_per_cell = graph.add_constant("four", np.array(4))
    num_cells = graph.add_node("Size", [objectness], "size")
    cost_of_full_map = graph.add_node("Mul", [num_cells, coordinates_per_cell], "budget")
    return graph.add_node("Less", [cost_of_patches, cost_of_full_map], "few")


def _run_branch_on_full_map(subgraph: SubgraphBuilder, branch: list[onnx.NodeProto]) -> str:
    """Copy the unchanged class branch into the subgraph, and return the name of its output."""
    # In a quantised model, onnxruntime runs a convolution on integers only if the DequantizeLinear
    # node that feeds it is in the same subgraph, so that node is copied too.
    first_spatial_conv = next(node for node in branch if convolution_radius(node))
    producer = subgraph.main_graph.producers[first_spatial_conv.input[0]]
    if producer.op_type == "DequantizeLinear" and producer not in branch:
        subgraph.copy_node(producer)

    for node in branch:
        output_name = subgraph.copy_node(node)
    return output_name
