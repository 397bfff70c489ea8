"""Rank a model's convolutions by how much error their quantisation adds.

When a fully quantised model is not accurate enough, the `int8` module leaves the worst convolutions
(also called layers here) unquantised. To rank them, the float model and the quantised model run on
the same photos. The *error* of a tensor is the difference between its values in the two models, and
it is measured at the input and at the output of every convolution.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx

from npyolox._base.arrays import Array
from npyolox.deploy.prepare.quantization import is_convolution, nodes_feeding
from npyolox.model.graph import Graph, make_tensor_runner
from npyolox.model.session import Model

# This prevents a division by zero for a channel that is constant and has no error.
_EPSILON = 1e-12


def rank_layers_by_sensitivity(
    float_proto: onnx.ModelProto,
    quantized_proto: onnx.ModelProto,
    loaded_model: Model,
    input_tensors: list[Array],
) -> list[str]:
    """Return the names of the convolutions, starting with the one that adds the most error.

    Args:
        float_proto, quantized_proto: The two models. A convolution has the same name in both.
        loaded_model: A model whose onnxruntime settings (threads and providers) are used to run
            the two models. Its own graph is not used.
        input_tensors: The ``[1, 3, H, W]`` inputs to compare the models on.
    """
    graph = Graph(float_proto)
    layers = [node for node in graph.nodes if is_convolution(node)]
    layer_names = [layer.name for layer in layers]
    run_float = _make_layer_runner(float_proto, loaded_model, layer_names)
    run_quantized = _make_layer_runner(quantized_proto, loaded_model, layer_names)

    input_errors = np.zeros(len(layers))
    output_errors = np.zeros(len(layers))
    for tensor in input_tensors:
        float_inputs, float_outputs = run_float(tensor)
        quantized_inputs, quantized_outputs = run_quantized(tensor)
        for index in range(len(layers)):
            input_errors[index] += _relative_error(float_inputs[index], quantized_inputs[index])
            output_errors[index] += _relative_error(float_outputs[index], quantized_outputs[index])

    # `output_errors` is measured before a layer's output is rounded to 8 bits, so the error from
    # that rounding appears only at the inputs of the following layers. The error that a layer adds
    # is therefore the largest increase from its own input to either its output or the input of a
    # convolution that directly follows it.
    added_errors = output_errors - input_errors
    for next_index, next_layer in enumerate(layers):
        for node in nodes_feeding(graph, next_layer):
            if is_convolution(node):
                index = layer_names.index(node.name)
                increase = input_errors[next_index] - input_errors[index]
                added_errors[index] = max(added_errors[index], increase)
    return [layer_names[index] for index in np.argsort(-added_errors)]


def _make_layer_runner(
    proto: onnx.ModelProto, loaded_model: Model, layer_names: list[str]
) -> Callable[[Array], tuple[list[Array], list[Array]]]:
    """Return a function that runs ``proto`` and returns the named layers' inputs and outputs."""
    nodes_by_name = {node.name: node for node in proto.graph.node}
    input_names = [nodes_by_name[name].input[0] for name in layer_names]
    output_names = [nodes_by_name[name].output[0] for name in layer_names]
    # Several layers may read the same tensor, but a graph can list each output only once.
    unique_names = list(dict.fromkeys(input_names + output_names))
    compute_tensors = make_tensor_runner(loaded_model, proto, unique_names)

    def run_layers(input_tensor: Array) -> tuple[list[Array], list[Array]]:
        values = dict(zip(unique_names, compute_tensors(input_tensor), strict=True))
        return [values[name] for name in input_names], [values[name] for name in output_names]

    return run_layers


def _relative_error(float_values: Array, quantized_values: Array) -> float:
    """Return the difference between two ``[B, channels, h, w]`` tensors, on a scale from 0 to 1.

    Each channel's squared error is compared with the variance of that channel. Otherwise one
    channel with very large values would hide the loss of precision in all the others.
    """
    all_axes_but_channels = (0, 2, 3)
    squared_errors = np.mean((float_values - quantized_values) ** 2, axis=all_axes_but_channels)
    variances = np.var(float_values, axis=all_axes_but_channels)
    return float(np.mean(squared_errors / (variances + squared_errors + _EPSILON)))
