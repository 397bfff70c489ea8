"""Build the ONNX nodes that run a class branch on patches of a feature map.

The class branch is the part of YOLOX's head that only the class scores need. To save time, the
`sparse` module runs it only for the K *passing* cells, whose objectness passes a threshold. The
class scores of a cell depend only on a small patch of features around it. In YOLOX the class branch
has two 3x3 convolutions, so the patch is 5x5 cells. The added nodes do three things:

1. They gather the patches of the K cells side by side, into a strip that is one patch high and K
   patches wide. In the shapes below, ``side`` is the number of cells along a patch's edge.
2. They run the branch on the strip without padding. Before each convolution, a mask zeroes the
   cells that lie outside the feature map, which has the effect of the original zero padding. The
   last 3x3 convolution has a stride of one patch, so it outputs only the K centres.
3. They scatter the K results into a class map of the full size.

Throughout this module, a string such as ``rows`` or ``features`` is the name of a tensor in the
graph. The shapes in comments are those that the tensors have during an inference.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx

from npyolox.deploy.prepare.subgraph import SubgraphBuilder
from npyolox.model.graph import node_attributes

# Every class gets this logit in a cell that was skipped. Its sigmoid is practically zero.
_SKIPPED_CLASS_LOGIT = -100.0

# These are the positions of the two spatial axes in a [B, C, h, w] tensor.
_ROW_AXIS = 2
_COLUMN_AXIS = 3
# Reshaping to this turns [B, C, h, w] into [B, C, h*w]. In ONNX, 0 keeps the length of an axis.
_FLATTEN_SPATIAL_AXES = [0, 0, -1]


class _SelectedCells(NamedTuple):
    """The K cells whose class scores are computed, and the size of the map that they are in."""

    rows: str  # [K]
    columns: str  # [K]
    map_shape: str  # [4]: the numbers B, 1, h and w
    map_height: str
    map_width: str


class _Strip(NamedTuple):
    """Where each cell of the strip lies in the feature map. Both tensors are [side, K * side].

    Attributes:
        map_indices: The cell's index in the flattened map, or 0 if it lies outside the map.
        mask: 1.0 if the cell lies inside the map, and 0.0 otherwise.
    """

    map_indices: str
    mask: str


def convolution_radius(node: onnx.NodeProto) -> int:
    """Return how many cells a convolution reads on each side of a cell, such as 1 for 3x3.

    The convolutions of a class branch keep the map's size, so the radius equals the padding. The
    radius of any other type of node is 0.
    """
    if node.op_type != "Conv":
        return 0
    pads: Any = node_attributes(node).get("pads", [0])
    return int(pads[0])


def run_branch_on_patches(
    subgraph: SubgraphBuilder, branch: list[onnx.NodeProto], objectness: str, passing_cells: str
) -> str:
    """Add the nodes to the subgraph, and return the name of the ``[B, C, h, w]`` class logits.

    Args:
        branch: The nodes of the class branch in the main graph, in topological order.
        objectness: The ``[B, 1, h, w]`` objectness map. Only its size is used.
        passing_cells: ``[4, K]``: the batch index, channel, row and column of each cell to compute.
            The batch index is ignored, so each cell is computed for every image of the batch.
    """
    patch_radius = sum(convolution_radius(node) for node in branch)
    cells = _locate_cells(subgraph, objectness, passing_cells)
    strip = _lay_out_strip(subgraph, cells, patch_radius)
    centre_logits = _run_branch_on_strip(subgraph, branch, strip, patch_radius)
    return _scatter_into_class_map(subgraph, centre_logits, cells)


def _locate_cells(subgraph: SubgraphBuilder, objectness: str, passing_cells: str) -> _SelectedCells:
    """Add the nodes that read the rows and columns of the passing cells, and the map's size."""
    # The top left cell is always added, so that the strip is not empty when no cell passes.
    top_left_cell = np.zeros((4, 1), np.int64)
    coordinates = subgraph.add("Concat", passing_cells, top_left_cell, axis=1)
    map_shape = subgraph.add("Shape", objectness)
    map_height = subgraph.add("Gather", map_shape, _ROW_AXIS)
    map_width = subgraph.add("Gather", map_shape, _COLUMN_AXIS)
    # `coordinates` holds four lists: the cells' batch indices, channels, rows and columns.
    rows = subgraph.add("Gather", coordinates, _ROW_AXIS)
    columns = subgraph.add("Gather", coordinates, _COLUMN_AXIS)
    return _SelectedCells(rows, columns, map_shape, map_height, map_width)


def _lay_out_strip(subgraph: SubgraphBuilder, cells: _SelectedCells, patch_radius: int) -> _Strip:
    """Add the nodes that work out which cell of the feature map each cell of the strip shows."""
    # The positions are computed as [side, K, side], where the axes are the row within a patch, the
    # patch, and the column within a patch. Merging the last two axes then gives the strip.
    patch_side = 2 * patch_radius + 1
    strip_shape = [patch_side, -1]
    offsets = np.arange(-patch_radius, patch_radius + 1)
    centre_rows = subgraph.add("Reshape", cells.rows, [1, -1, 1])
    rows = subgraph.add("Add", centre_rows, offsets[:, None, None])  # [side, K, 1]
    centre_columns = subgraph.add("Reshape", cells.columns, [1, -1, 1])
    columns = subgraph.add("Add", centre_columns, offsets)  # [1, K, side]

    row_is_inside = _add_range_check(subgraph, rows, cells.map_height)
    column_is_inside = _add_range_check(subgraph, columns, cells.map_width)
    is_inside = subgraph.add("And", row_is_inside, column_is_inside)
    is_inside = subgraph.add("Reshape", is_inside, strip_shape)

    map_indices = _add_flat_indices(subgraph, rows, columns, cells.map_width)
    map_indices = subgraph.add("Reshape", map_indices, strip_shape)
    # An index outside the map would be an error, so it becomes 0. The mask later zeroes the value
    # that is read there.
    integer_mask = subgraph.add("Cast", is_inside, to=onnx.TensorProto.INT64)
    map_indices = subgraph.add("Mul", map_indices, integer_mask)
    float_mask = subgraph.add("Cast", is_inside, to=onnx.TensorProto.FLOAT)
    return _Strip(map_indices, float_mask)


def _run_branch_on_strip(
    subgraph: SubgraphBuilder, branch: list[onnx.NodeProto], strip: _Strip, patch_radius: int
) -> str:
    """Copy the branch so that it runs on the strip, and return its ``[B, C, 1, K]`` output."""
    patch_side = 2 * patch_radius + 1
    # Without padding, each convolution removes a border as wide as its radius from the strip.
    removed_border = 0
    for node in branch:
        radius = convolution_radius(node)
        if radius == 0:
            output = subgraph.copy_node(node)
            continue
        features = _add_convolution_input(subgraph, node, strip, removed_border)
        removed_border += radius
        # The last convolution that is larger than 1x1 steps from one patch's centre to the next.
        is_last_large_convolution = removed_border == patch_radius
        column_stride = patch_side if is_last_large_convolution else 1
        output = subgraph.copy_node(node, features, pads=[0, 0, 0, 0], strides=[1, column_stride])
    return output


def _add_convolution_input(
    subgraph: SubgraphBuilder, convolution: onnx.NodeProto, strip: _Strip, removed_border: int
) -> str:
    """Return the strip of features for a convolution to read, with zeros outside the feature map.

    Args:
        removed_border: How many cells the earlier convolutions have removed from each edge of the
            strip. It is 0 for the first convolution, whose input is still the full feature map.
    """
    # `producer` is the node that computes the convolution's input in the main graph.
    producer = subgraph.main_graph.producers[convolution.input[0]]
    is_quantized = producer.op_type == "DequantizeLinear"

    features = subgraph.local_name(convolution.input[0])
    mask = strip.mask
    if removed_border > 0:
        # The features are already a strip, so only the mask must be cropped to match.
        starts = [removed_border, removed_border]
        ends = [-removed_border, -removed_border]
        mask = subgraph.add("Slice", mask, starts, ends)
    elif is_quantized:
        # Gathering the integers first means that only the strip is dequantised, not the full map.
        integer_features = _gather_strip(subgraph, producer.input[0], strip)
        features = subgraph.copy_node(producer, integer_features)
    else:
        features = _gather_strip(subgraph, features, strip)
    features = subgraph.add("Mul", features, mask)

    if is_quantized:
        # onnxruntime runs a convolution on integers only if it directly follows DequantizeLinear,
        # but the mask's Mul now lies between them. The masked features are therefore quantised and
        # dequantised once more. With the same scale and zero point, that changes no value.
        scale_and_zero_point = [
            subgraph.main_graph.constant_value(name) for name in producer.input[1:]
        ]
        integer_features = subgraph.add("QuantizeLinear", features, *scale_and_zero_point)
        features = subgraph.copy_node(producer, integer_features)
    return features


def _gather_strip(subgraph: SubgraphBuilder, feature_map: str, strip: _Strip) -> str:
    """Return the ``[B, channels, side, K * side]`` strip of a ``[B, channels, h, w]`` map."""
    flat_map = subgraph.add("Reshape", feature_map, _FLATTEN_SPATIAL_AXES)
    return subgraph.add("Gather", flat_map, strip.map_indices, axis=2)


def _scatter_into_class_map(
    subgraph: SubgraphBuilder, centre_logits: str, cells: _SelectedCells
) -> str:
    """Return a ``[B, C, h, w]`` map with the ``[B, C, 1, K]`` logits at the selected cells."""
    logits = subgraph.add("Reshape", centre_logits, _FLATTEN_SPATIAL_AXES)  # [B, C, K]
    cell_indices = _add_flat_indices(subgraph, cells.rows, cells.columns, cells.map_width)  # [K]
    logit_indices = subgraph.add("Expand", cell_indices, subgraph.add("Shape", logits))  # [B, C, K]

    # The inputs of Slice are the tensor, the start and the end.
    batch_and_classes = subgraph.add("Slice", subgraph.add("Shape", logits), [0], [2])
    height_and_width = subgraph.add("Slice", cells.map_shape, [2], [4])
    class_map_shape = subgraph.add("Concat", batch_and_classes, height_and_width, axis=0)
    fill_value = onnx.numpy_helper.from_array(np.array([_SKIPPED_CLASS_LOGIT], np.float32))
    blank_map = subgraph.add("ConstantOfShape", class_map_shape, value=fill_value)

    flat_blank_map = subgraph.add("Reshape", blank_map, _FLATTEN_SPATIAL_AXES)
    flat_class_map = subgraph.add("ScatterElements", flat_blank_map, logit_indices, logits, axis=2)
    return subgraph.add("Reshape", flat_class_map, class_map_shape)


def _add_range_check(subgraph: SubgraphBuilder, indices: str, length: str) -> str:
    """Add the nodes for ``0 <= indices < length``."""
    is_not_negative = subgraph.add("Greater", indices, -1)
    is_below_length = subgraph.add("Less", indices, length)
    return subgraph.add("And", is_not_negative, is_below_length)


def _add_flat_indices(subgraph: SubgraphBuilder, rows: str, columns: str, width: str) -> str:
    """Add the nodes for ``rows * width + columns``."""
    row_starts = subgraph.add("Mul", rows, width)
    return subgraph.add("Add", row_starts, columns)
