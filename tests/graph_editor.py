"""A small editor for ONNX graphs. tests/exports.py uses it to derive test models from a real one.

As in ONNX itself, a tensor is referred to by its name, which is a string.
"""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# The file format version of every model that the tests write. It is fixed because the onnx
# package's default version can be newer than onnxruntime supports.
IR_VERSION = 7


class GraphEditor:
    """Loads a model with one image input, adds nodes to it, and saves it with new outputs."""

    def __init__(self, path):
        self.model = onnx.load(path)
        self.graph = self.model.graph
        self.extra_inputs = []  # graph inputs other than the image
        self._tensor_numbers = itertools.count()

    def new_tensor_name(self):
        return f"t{next(self._tensor_numbers)}"

    def op(self, op_type, *inputs, **attributes):
        """Append a node, and return the name of its output.

        An input that is a string names a tensor. Any other input (a number, a list or an array) is
        added to the graph as a constant.
        """
        input_names = [
            value if isinstance(value, str) else self.add_constant(value) for value in inputs
        ]
        output_name = self.new_tensor_name()
        self.graph.node.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def add_constant(self, value):
        """Add a constant tensor, and return its name. Floats are stored as float32."""
        array = np.asarray(value)
        if np.issubdtype(array.dtype, np.floating):
            array = array.astype(np.float32)
        name = self.new_tensor_name()
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def read_constant(self, name):
        """Return the values of a constant tensor, such as a layer's weights, as an array."""
        (tensor,) = [tensor for tensor in self.graph.initializer if tensor.name == name]
        return numpy_helper.to_array(tensor)

    def slice(self, tensor, start, stop, axis):
        """Append a node that takes ``start:stop`` along one axis, and return its output."""
        return self.op("Slice", tensor, [start], [stop], [axis])

    def find_producer(self, tensor):
        """Return the node that writes a tensor, or None for a graph input or a constant."""
        return next((node for node in self.graph.node if tensor in node.output), None)

    def replace_image_input(self, add_conversion, shape, element_type=TensorProto.FLOAT):
        """Give the graph a new image input of this shape and type.

        The function ``add_conversion`` takes the new input's name, and appends nodes that convert
        that input to what the network expects. The network then reads the last new node's output.
        """
        old_input_name = self.graph.input[0].name
        new_input_name = self.new_tensor_name()
        old_node_count = len(self.graph.node)
        add_conversion(new_input_name)
        # The last new node takes over the old input's name, which the network's nodes still read.
        self.graph.node[-1].output[0] = old_input_name

        # ONNX lists nodes in the order in which they run, so the new nodes move to the front.
        nodes = [*self.graph.node[old_node_count:], *self.graph.node[:old_node_count]]
        self.graph.ClearField("node")
        self.graph.node.extend(nodes)
        self.graph.input[0].CopyFrom(
            helper.make_tensor_value_info(new_input_name, element_type, shape)
        )

    def save(self, path, outputs, **options):
        """Write a model that computes the tensors named in ``outputs``, and return ``path``.

        The model has no metadata, and its nodes and tensors get meaningless names such as ``n0``
        and ``x0``, so that npyolox cannot recognise the kind of export by a name. The renaming is
        done in place, so the editor cannot be used afterwards. ``options`` are passed to
        `onnx.save`.
        """
        nodes, used_tensors = self._find_nodes_that_compute(outputs)
        weights = [tensor for tensor in self.graph.initializer if tensor.name in used_tensors]
        image_input = self.graph.input[0]

        new_names = {name: f"x{number}" for number, name in enumerate(sorted(used_tensors))}
        new_names[""] = ""  # in ONNX, the empty name marks an optional input that is left out
        for extra_input in self.extra_inputs:
            new_names[extra_input.name] = extra_input.name
        for number, node in enumerate(reversed(nodes)):
            node.name = f"n{number}"
            node.input[:] = [new_names[name] for name in node.input]
            node.output[:] = [new_names[name] for name in node.output]
        for tensor in [*weights, image_input]:
            tensor.name = new_names[tensor.name]

        graph_inputs = [*self.extra_inputs, image_input]
        graph_outputs = [onnx.ValueInfoProto(name=new_names[name]) for name in outputs]
        graph = helper.make_graph(nodes, "export", graph_inputs, graph_outputs, weights)
        model = helper.make_model(
            graph, ir_version=IR_VERSION, opset_imports=self.model.opset_import
        )
        onnx.save(model, path, **options)
        return path

    def _find_nodes_that_compute(self, outputs):
        """Return the nodes that the outputs depend on, in order, and the tensors that they use."""
        used_tensors = set(outputs)
        nodes = []
        for node in reversed(self.graph.node):
            if used_tensors.intersection(node.output):
                used_tensors.update(node.input)
                nodes.append(node)
        nodes.reverse()
        return nodes, used_tensors
