"""Build the "then" or "else" subgraph of an ONNX ``If`` node."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from npyolox.model.graph import Graph, node_attributes


class SubgraphBuilder:
    """Collects the nodes of a subgraph, which may read any tensor of the main graph by name.

    Constants are copied into the subgraph, because onnxruntime does not optimise a node whose
    weights are in the main graph.

    Attributes:
        main_graph: The graph that will contain the ``If`` node.
    """

    def __init__(self, main_graph: Graph, name: str) -> None:
        self.main_graph = main_graph
        self._name = name
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        # For each copied node, this maps the name of its output to the name of the copy's output.
        self._copied_names: dict[str, str] = {}

    def add(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node with one output, and return the name of that output.

        Each input is the name of a tensor, or a number, list or array, which becomes a constant.
        """
        input_names = [
            value if isinstance(value, str) else self._add_constant(value) for value in inputs
        ]
        output_name = f"{self._name}_{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def copy_node(
        self, node: onnx.NodeProto, first_input: str | None = None, **changed_attributes: Any
    ) -> str:
        """Copy a node of the main graph, and return the name of the copy's output.

        If an input of the node comes from a node that was copied earlier, the copy reads from that
        earlier copy. ``first_input``, if given, replaces the node's first input.
        """
        inputs: list[Any] = []
        for name in node.input:
            constant = self.main_graph.constant_value(name)
            inputs.append(self.local_name(name) if constant is None else constant)
        if first_input is not None:
            inputs[0] = first_input
        attributes = {**node_attributes(node), **changed_attributes}
        output_name = self.add(node.op_type, *inputs, domain=node.domain, **attributes)
        self._copied_names[node.output[0]] = output_name
        return output_name

    def local_name(self, name: str) -> str:
        """Return the name of a tensor's latest copy in the subgraph, or ``name`` if it has none."""
        return self._copied_names.get(name, name)

    def build(self, output_name: str) -> onnx.GraphProto:
        """Return a subgraph that outputs this float tensor, without unused nodes and constants."""
        needed_names = {output_name}
        needed_nodes = []
        for node in reversed(self._nodes):
            if node.output[0] in needed_names:
                needed_names.update(node.input)
                needed_nodes.append(node)
        needed_nodes.reverse()
        constants = [tensor for tensor in self._constants if tensor.name in needed_names]
        output = onnx.helper.make_tensor_value_info(output_name, onnx.TensorProto.FLOAT, None)
        return onnx.helper.make_graph(
            needed_nodes, self._name, inputs=[], outputs=[output], initializer=constants
        )

    def _add_constant(self, value: Any) -> str:
        name = f"{self._name}_constant{len(self._constants)}"
        self._constants.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name
