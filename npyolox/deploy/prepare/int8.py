"""Quantise a model to 8 bits, and keep it only if it is both faithful and faster."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from npyolox._base.arrays import Array
from npyolox.detections import Detections
from npyolox.errors import InputError, ModelError
from npyolox.io.sampling import sample_evenly
from npyolox.model.graph import Graph, make_tensor_runner
from npyolox.model.pipeline import Pipeline
from npyolox.photos.images import ImageLike, load_image
from npyolox.stages.agreement import agreement, agreement_sums

DEFAULT_MIN_AGREEMENT = 0.9  # about one point of AP; docs/deploying.md has the measurements
LEAST_PHOTOS = 8
_CALIBRATED, _GATED, _TIMED = 16, 64, 6  # photos, at most
_LEAST_BOXES = 10
_LEAST_SPEED_UP = 1.1
_SHARES_IN_FLOAT = (0, 0.06, 0.15, 0.3)  # of the layers, the most sensitive first: one try each
_OPSET = 13  # the first with a scale for each channel
_SILU_FLOOR = -6.0  # below this SiLU is nought, so the steps are better spent above

ProgressCallback = Callable[[str], object]


@dataclass(frozen=True)
class Attempt:
    """A quantised model, and how it compares with the float one on photos that it has not seen."""

    model: onnx.ModelProto
    in_float: int
    agreement: float
    speed_up: float
    photos: int

    def __str__(self) -> str:
        return (
            f"agreement {self.agreement:.3f} on {self.photos} other photos, "
            f"{self.speed_up:.2f} times as fast, with {self.in_float} more layers in float"
        )


def quantize(
    exact: Pipeline,
    model: onnx.ModelProto,
    finish: Callable[[onnx.ModelProto], onnx.ModelProto],
    photos: Sequence[ImageLike],
    min_agreement: float,
    tell: ProgressCallback,
) -> Attempt:
    """Return the first attempt that passes the gate, or raise.

    Args:
        exact: The float model at its fastest, to hold attempts against.
        model: That model with raw heads and no branches.
        finish: Gives a quantised model the steps that come after.
    """
    if len(photos) < LEAST_PHOTOS:
        raise InputError(f"int8 needs {LEAST_PHOTOS} photos or more, best 80; got {len(photos)}")
    sample = sample_evenly(photos, _CALIBRATED + _GATED)
    calibrated = sample_evenly(range(len(sample)), min(_CALIBRATED, len(sample) // 3))
    tell(f"reading {len(sample)} photos, and detecting in float")
    tensors = [exact.preprocess(load_image(sample[index]))[0] for index in calibrated]
    others = [own for index, own in enumerate(sample) if index not in calibrated]
    gated = [exact.preprocess(load_image(own)) for own in others]

    def detect(pipeline: Pipeline) -> Iterator[Detections]:
        for tensor, letterbox in gated:
            outputs = pipeline.infer(tensor, conf=pipeline.preset.conf)
            yield pipeline.postprocess(outputs, letterbox.input_shape, [letterbox])[0]

    expected = list(detect(exact))
    if (boxes := sum(map(len, expected))) < _LEAST_BOXES:
        raise InputError(f"it finds only {boxes} objects in these photos, too few to check int8 on")
    model = _for_quantizer(model)
    ranges, ranked, attempts = _ranges(exact, model, tensors), list[str](), list[Attempt]()
    for share in _SHARES_IN_FLOAT:
        in_float = ranked[: math.ceil(share * len(ranked))]
        tell(f"quantising, with {len(in_float)} more layers in float")
        quantized = _quantized(model, tensors[:1], ranges, in_float)
        finished = finish(quantized)
        pipeline = replace(exact, model=exact.model.load_variant(finished.SerializeToString()))
        sums = np.sum(list(map(agreement_sums, expected, detect(pipeline))), axis=0)
        speed_up = _speed_up(exact, pipeline, [tensor for tensor, _ in gated[:_TIMED]])
        attempts.append(
            attempt := Attempt(finished, len(in_float), agreement(sums), speed_up, len(gated))
        )
        tell(str(attempt))
        if speed_up < _LEAST_SPEED_UP:
            break
        if attempt.agreement >= min_agreement:
            return attempt
        ranked = ranked or _by_sensitivity(exact, model, quantized, tensors[:2])
    best = max(attempts, key=lambda own: (own.speed_up >= _LEAST_SPEED_UP, own.agreement))
    if best.speed_up < _LEAST_SPEED_UP:
        raise ModelError(f"in int8 it is no faster on this machine: {best}. Nothing was written")
    raise ModelError(
        f"in int8 it cannot be both faithful (agreement {min_agreement:g}) and faster on this "
        f"machine; the best try had {best}. Nothing was written"
    )


def _for_quantizer(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy at an opset that will do, in which each node has a name of its own."""
    graph = Graph(model)
    if any(
        node.op_type in ("If", "QuantizeLinear", "DynamicQuantizeLinear") for node in graph.nodes
    ):
        raise ModelError("it is prepared or quantised already; start from the original export")
    for node in graph.nodes:
        node.name = node.output[0]
    named = graph.to_model()
    for port in named.graph.output:
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    if graph.opset < _OPSET:
        named = onnx.version_converter.convert_version(named, _OPSET)
    named.ir_version = max(named.ir_version, 7)
    # It is in the form that the quantiser asks for, through the host's root logger.
    onnx.helper.set_model_props(named, {"onnx.quant.pre_process": "onnxruntime.quant"})
    return named


def _is_layer(node: onnx.NodeProto) -> bool:
    return bool(node.op_type == "Conv")


def _layers(graph: Graph) -> list[onnx.NodeProto]:
    return list(filter(_is_layer, graph.nodes))


def _ranges(exact: Pipeline, model: onnx.ModelProto, tensors: list[Array]) -> dict[str, Any]:
    """Return the range of each tensor over the photos, as the quantiser's overrides."""
    graph = Graph(model)
    kinds = ("Conv", "Sigmoid", "Mul", "Add", "Concat", "Relu", "LeakyRelu", "HardSigmoid", "Clip")
    names = [node.output[0] for node in graph.nodes if node.op_type in kinds]
    run = make_tensor_runner(exact.model, model, names)
    extremes = np.array([[(own.min(), own.max()) for own in run(tensor)] for tensor in tensors])
    # The mean over photos: one photo's outlier would cost every other its precision.
    ranges = dict(zip(names, extremes.mean(0).tolist(), strict=True))
    ranges[graph.image_input.name] = [min(map(np.min, tensors)), max(map(np.max, tensors))]
    for node in graph.nodes:
        if node.op_type == "Sigmoid" and node.input[0] in ranges:
            ranges[node.input[0]][0] = max(ranges[node.input[0]][0], _SILU_FLOOR)
    return {
        name: [{"rmin": np.float32(min(low, 0)), "rmax": np.float32(max(high, 0))}]
        for name, (low, high) in ranges.items()
    }


def _quantized(
    model: onnx.ModelProto, tensors: list[Array], ranges: dict[str, Any], in_float: list[str]
) -> onnx.ModelProto:
    from onnxruntime import quantization

    graph = Graph(model)
    heads = [graph.producers[port.name] for port in graph.proto.output]
    # The predictions stay in float: they set each box to a pixel, and cost little.
    excluded = {*in_float, *(name for head in heads for name in (head.name, *head.input))}
    # A quantised reader would round a sensitive layer's output all the same, so it goes with it.
    for reader in _layers(graph):
        between = graph.upstream(reader.input[:1], _is_layer)
        if any(node.name in in_float for node in between):
            excluded |= {reader.name, *(node.name for node in between if not _is_layer(node))}
    feeds = iter([{graph.image_input.name: tensor} for tensor in tensors])

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Array] | None:
            return next(feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, source := Path(folder, "float.onnx"))
        quantization.quantize_static(
            source,
            target := Path(folder, "int8.onnx"),
            Reader(),
            per_channel=True,
            # Without VNNI, x86 adds two products of uint8 and int8 in 16 bits, which can saturate.
            # Weights of 7 bits cannot, so every CPU gives what the gate saw.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            nodes_to_exclude=sorted(excluded),
            extra_options={"TensorQuantOverrides": ranges},
        )
        return onnx.load(target)


def _by_sensitivity(
    exact: Pipeline, model: onnx.ModelProto, quantized: onnx.ModelProto, tensors: list[Array]
) -> list[str]:
    """Return the convolutions, first those that add most to the error that comes into them."""
    graph, rounded = Graph(model), Graph(quantized)
    layers = _layers(graph)
    twins = {node.name: node for node in rounded.nodes}
    names = [
        [node.input[0] for node in nodes] + [node.output[0] for node in nodes]
        for nodes in (layers, [twins[layer.name] for layer in layers])
    ]
    runs = [
        make_tensor_runner(exact.model, own, list(dict.fromkeys(listed)))
        for own, listed in zip((model, quantized), names, strict=True)
    ]
    errors = np.zeros(2 * len(layers))
    for tensor in tensors:
        true, noisy = (
            dict(zip(dict.fromkeys(listed), run(tensor), strict=True))
            for run, listed in zip(runs, names, strict=True)
        )
        for index, (one, other) in enumerate(zip(*names, strict=True)):
            # Channel by channel, or one with vast values would hide the loss of all the others.
            error = np.mean((true[one] - noisy[other]) ** 2, axis=(0, 2, 3))
            errors[index] += np.mean(error / (np.var(true[one], axis=(0, 2, 3)) + error + 1e-12))
    before, after = errors.reshape(2, -1)
    # The error that a layer hands on shows at the input of those that read it.
    added = after - before
    for index, layer in enumerate(layers):
        for source in graph.upstream(layer.input[:1], _is_layer):
            if _is_layer(source):
                origin = layers.index(source)
                added[origin] = max(added[origin], before[index] - before[origin])
    return [layers[index].name for index in np.argsort(-added)]


def _speed_up(exact: Pipeline, quantized: Pipeline, tensors: list[Array]) -> float:
    """Time both in turns on one CPU, which is how a stream runs them."""

    def seconds(pipeline: Pipeline, tensor: Array) -> float:
        start = time.perf_counter()
        pipeline.infer(tensor, threads=1, conf=pipeline.preset.conf)
        return time.perf_counter() - start

    times = np.array(
        [[seconds(own, tensor) for own in (exact, quantized)] for tensor in 2 * tensors]
    )
    return float(np.median(times[1:, 0] / times[1:, 1]))
