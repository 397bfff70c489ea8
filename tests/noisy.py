"""Imitations of the numerical noise that other hardware and other JPEG decoders cause.

A correct port (another implementation of the steps around the network) rarely reproduces npyolox's
numbers exactly. The tests of ``npyolox compare`` add these kinds of noise to the port in
``opencv_port.py``, to check that noise is not reported as a fault and does not hide a fault.
This module does not import npyolox.
"""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
import onnx
from graph_editor import IR_VERSION
from onnx import helper, numpy_helper
from opencv_port import OpenCvPort

FLOAT32_MANTISSA_BITS = 23


def simulate_low_precision(path, bits, everywhere):
    """Return the bytes of a float32 model that imitates a lower precision by rounding.

    Args:
        path: The ONNX model to start from.
        bits: The number of mantissa bits to keep.
        everywhere: If false, only the input and the weights of each convolution are rounded, as
            with TF32. If true, the values between convolutions are also rounded, as with fp16
            and bf16.
    """
    model = onnx.load(path)
    graph = model.graph
    producer_types = {tensor: node.op_type for node in graph.node for tensor in node.output}
    split_factor = np.array(2 ** (FLOAT32_MANTISSA_BITS - bits) + 1, np.float32)
    nodes = []

    def add_rounding(tensor):
        """Append the nodes that round a tensor, and return the name of the rounded tensor.

        This is Veltkamp's splitting: with ``scaled = x * split_factor``, the float32 result of
        ``scaled - (scaled - x)`` is x without the low bits of its mantissa.
        """
        prefix = f"{tensor}/{len(nodes)}"
        scaled = f"{prefix}/scaled"
        difference = f"{prefix}/difference"
        rounded = f"{prefix}/rounded"
        nodes.append(helper.make_node("Mul", [tensor, "split_factor"], [scaled]))
        nodes.append(helper.make_node("Sub", [scaled, tensor], [difference]))
        nodes.append(helper.make_node("Sub", [scaled, difference], [rounded]))
        return rounded

    for node in graph.node:
        if node.op_type == "Conv":
            features, weights = node.input[:2]
            node.input[:2] = [add_rounding(features), add_rounding(weights)]
        elif everywhere and node.op_type in ("Sigmoid", "Mul", "Add", "Concat"):
            # Round only the results of convolutions and of SiLU, which is a Sigmoid and a Mul.
            first_input = node.input[0]
            if producer_types.get(first_input) in ("Conv", "Mul", "Sigmoid"):
                node.input[0] = add_rounding(first_input)
        nodes.append(node)

    constants = [*graph.initializer, numpy_helper.from_array(split_factor, "split_factor")]
    noisy_graph = helper.make_graph(nodes, "noisy", graph.input, graph.output, constants)
    noisy_model = helper.make_model(
        noisy_graph, ir_version=IR_VERSION, opset_imports=model.opset_import
    )
    return noisy_model.SerializeToString()


def read_with_decoder_noise(path, flags):
    """Read a photo like `cv2.imread`, and change a tenth of its values by one grey level."""
    pixels = cv2.imread(path, flags).astype(int)
    errors = np.random.default_rng(0).choice([-1, 0, 1], pixels.shape, p=[0.05, 0.9, 0.05])
    return (pixels + errors).clip(0, 255).astype(np.uint8)


class Noise(NamedTuple):
    """One kind of noise: the arguments for `simulate_low_precision`, and a photo reader."""

    mantissa_bits: int | None = None  # None leaves the model unchanged
    rounds_everywhere: bool = False
    decoder: Callable = cv2.imread


NOISES = {
    "none": Noise(),
    "tf32": Noise(mantissa_bits=10),
    "fp16": Noise(mantissa_bits=10, rounds_everywhere=True),
    "bf16": Noise(mantissa_bits=7, rounds_everywhere=True),
    "decoder": Noise(decoder=read_with_decoder_noise),
}


def noisy_port(path, noise, centered=False):
    """Return a port for the model at ``path``, with the noise ``NOISES[noise]`` added."""
    mantissa_bits, rounds_everywhere, decoder = NOISES[noise]
    if mantissa_bits is None:
        return OpenCvPort(path, centered, decoder)
    return OpenCvPort(
        simulate_low_precision(path, mantissa_bits, rounds_everywhere), centered, decoder
    )
