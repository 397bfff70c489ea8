"""The raw heads inside a graph, and what the rest of the graph makes of them.

Every YOLOX ends in the same convolutions, whatever an exporter has put after them. That tail is
read by planting a known anchor in the heads and seeing where its numbers come out.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx

from npyolox._base.arrays import Array, Shape
from npyolox.conventions.layouts import Layout, final_layout
from npyolox.conventions.presets import NO_SECOND_NMS, Preset
from npyolox.errors import InputError, ModelError
from npyolox.model.graph import Graph
from npyolox.model.session import Model
from npyolox.ops.boxes import cxcywh_to_xyxy
from npyolox.ops.decode import decode_boxes
from npyolox.ops.grid import strides_of_maps
from npyolox.stages.heads import FINAL_COLUMNS

_CONVOLUTIONS = ("Conv", "ConvInteger", "QLinearConv")
_CASTS = ("QuantizeLinear", "DequantizeLinear", "Cast")

# The planted anchor: its cell in the finest level, its raw box, and its probabilities.
_ROW, _COLUMN, _BOX = 3, 5, (0.3, 0.6, 0.9, 1.4)
_OBJECTNESS, _LAST_CLASS, _FIRST_CLASS = 0.98, 0.96, 0.93
_RIVAL = 0.9  # the first class of the next cell, which predicts the same box


class Layer(NamedTuple):
    """One of the last convolutions."""

    name: str  # of its output
    reads: str
    blank: Array  # [1, channels, h, w], for a blank image


class Tail(NamedTuple):
    """What a graph does after its heads.

    Attributes:
        final: How its outputs are read, if they are a table of detections.
        root: Whether its score is the square root of objectness x class.
        preset: Its NMS as rules, if it has one; ``conf`` is the threshold in that node.
        max_per_class: The cap of that NMS.
    """

    final: Layout | None
    root: bool
    preset: Preset | None
    max_per_class: int | None


class Inside(NamedTuple):
    """A graph's heads.

    Attributes:
        levels: Finest first, each with its layers in the order box, objectness, class.
    """

    proto: onnx.ModelProto
    levels: list[list[Layer]]
    strides: tuple[int, ...]

    @property
    def blank(self) -> list[Array]:
        """The ``[1, 5+C, h, w]`` heads for a blank image."""
        return [np.concatenate([layer.blank for layer in level], 1) for level in self.levels]

    @property
    def num_classes(self) -> int:
        return sum(int(layer.blank.shape[1]) for layer in self.levels[0]) - 5

    def cut(self) -> onnx.ModelProto:
        """Return the model with those heads as its outputs."""
        graph = Graph(self.proto)
        graph.set_outputs(
            graph.add("Concat", [layer.name for layer in level], f"head{stride}", axis=1)
            for level, stride in zip(self.levels, self.strides, strict=True)
        )
        return graph.finish()


def make_tensor_runner(
    source: Model, proto: onnx.ModelProto, names: list[str]
) -> Callable[[Array], list[Array]]:
    """Return a function from an input to those tensors of ``proto``, run as ``source`` is."""
    graph = Graph(proto)
    graph.set_outputs(names)
    return source.edited(graph.finish().SerializeToString()).run


def find_heads(
    model: Model, shape: Shape, proto: onnx.ModelProto | None = None
) -> Iterator[Inside]:
    """Yield the ways to take the last convolutions as YOLOX's heads, the likeliest first."""
    proto = proto or onnx.load_from_string(model.file.data)
    layers = _last_layers(Graph(proto))
    if not layers:
        return
    try:
        blanks = make_tensor_runner(model, proto, list(layers))(
            np.zeros((1, 3, *shape), np.float32)
        )
        if any(blank.ndim != 4 or blank.dtype.kind != "f" for blank in blanks):
            return
        sizes = sorted({(own.shape[2], own.shape[3]) for own in blanks}, reverse=True)
        strides = strides_of_maps(shape, sizes)
    except InputError:
        return
    found = [Layer(*names, blank) for names, blank in zip(layers.items(), blanks, strict=True)]
    levels = [[layer for layer in found if layer.blank.shape[2:] == size] for size in sizes]
    if len({len(level) for level in levels}) > 1 or len(levels[0]) > 3:
        return
    readings = []
    for roles in itertools.permutations(range(len(levels[0]))):
        ordered = [[level[role] for role in roles] for level in levels]
        widths = {tuple(layer.blank.shape[1] for layer in level) for level in ordered}
        # PaddleDetection predicts box and objectness in one layer.
        if len(widths) == 1 and widths.pop()[:-1] in ((4, 1), (5,)):
            readings.append(Inside(proto, ordered, strides))
    # With 1 or 4 classes, widths leave a choice. But box and objectness share their features.
    yield from sorted(readings, key=lambda own: own.levels[0][0].reads != own.levels[0][1].reads)


def read_tail(model: Model, inside: Inside, shape: Shape) -> Tail:
    """Run what follows the heads on a planted anchor, and see what becomes of it."""
    graph = Graph(inside.proto)
    outputs = [port.name for port in graph.proto.output]
    nms = next((node for node in graph.nodes if node.op_type == "NonMaxSuppression"), None)
    flat = graph.add_constant("flat", np.array([-1]))
    limits = (
        [graph.add("Reshape", [own, flat], "limit") for own in nms.input[2:] if own] if nms else []
    )
    for level, head in zip(inside.levels, _planted(inside, model.batch or 1), strict=True):
        edges = np.cumsum([layer.blank.shape[1] for layer in level])[:-1]
        for layer, part in zip(level, np.split(head, edges, 1), strict=True):
            tensor = onnx.numpy_helper.from_array(part.astype(layer.blank.dtype))
            graph.makers[layer.name] = onnx.helper.make_node(
                "Constant", [], [layer.name], value=tensor
            )
    graph.set_outputs([*outputs, *limits])
    planted = model.edited(graph.finish().SerializeToString())
    results = planted.run(np.zeros((model.batch or 1, 3, *shape), np.float32))
    arrays, settings = results[: len(outputs)], [own.item(0) for own in results[len(outputs) :]]

    def shows(value: float) -> bool:
        return any(_near(array, value).any() for array in arrays)

    stride, best = inside.strides[0], _OBJECTNESS * _LAST_CLASS
    cxcywh = decode_boxes(np.array([_BOX]), np.array([[_COLUMN], [_ROW], [stride]]))
    xyxy, root = cxcywh_to_xyxy(cxcywh)[0], shows(best**0.5)
    # Some exporters give whole pixels.
    xyxy = next((own for own in (xyxy, np.floor(xyxy), xyxy.round()) if all(map(shows, own))), xyxy)
    codings = [box / unit for box in (xyxy, cxcywh[0]) for unit in (1, np.array(shape[::-1] * 2))]
    if not any(all(map(shows, box)) for box in (*codings, _BOX)) or not (
        root or shows(best) or shows(_LAST_CLASS)
    ):
        raise ModelError(
            "its last layers have YOLOX's shapes, but it does not decode them as YOLOX does; if "
            "it ends in a table of boxes, name that with layout= (--layout)"
        )
    if b"NonMaxSuppression" not in model.file.data:
        return Tail(None, root, None, None)

    power = 0.5 if root else 1
    every, rival = (shows((_OBJECTNESS * own) ** power) for own in (_FIRST_CLASS, _RIVAL))
    unset: list[float] = [0, Preset.iou, 0]
    cap, iou, conf = settings + unset[len(settings) :]
    preset = replace(
        NO_SECOND_NMS,
        conf=round(max(conf, 0), 6),
        iou=round(iou, 6),
        labels="all" if every else "best",
        agnostic=inside.num_classes > 1 and not (every or rival),
    )
    values = dict(zip(FINAL_COLUMNS, (*xyxy, best**power, inside.num_classes - 1), strict=True))
    capped = 0 < cap < inside.blank[0][0, 0].size and not preset.agnostic
    return Tail(_find_columns(arrays, values, model.batch), root, preset, cap if capped else None)


def _last_layers(graph: Graph) -> dict[str, str]:
    """Return the output of each last convolution, with the tensor that it reads."""

    def convolution(node: onnx.NodeProto | None) -> onnx.NodeProto | None:
        """Step back over what only scales or rounds a convolution, or adds its missing bias."""
        if node is None or node.op_type in _CONVOLUTIONS:
            return node
        if node.op_type not in (*_CASTS, "Add", "Mul"):
            return None
        own = convolution(graph.makers.get(node.input[0]))
        if own is None or node.op_type in _CASTS or own.op_type == "ConvInteger":
            return own
        return own if node.op_type == "Add" and len(own.input) == 2 else None

    outputs = [port.name for port in graph.proto.output]
    tail = graph.upstream(outputs, lambda node: node.op_type == "Shape" or bool(convolution(node)))
    return {node.output[0]: own.input[0] for node in tail if (own := convolution(node))}


def _planted(inside: Inside, batch: int) -> list[Array]:
    """Return heads that hold nothing but the planted anchor and its rival."""
    heads = [np.zeros((batch, *own.shape[1:])) for own in inside.blank]
    for head in heads:
        head[:, 4:] = -20

    def logit(probability: float) -> float:
        return float(np.log(probability / (1 - probability)))

    if np.less(heads[0].shape[2:], (_ROW + 1, _COLUMN + 2)).any():
        raise ModelError("its input is too small to read what follows its heads")
    anchor, rival = heads[0][:, :, _ROW, _COLUMN], heads[0][:, :, _ROW, _COLUMN + 1]
    anchor[:, :6] = (*_BOX, logit(_OBJECTNESS), logit(_FIRST_CLASS))
    anchor[:, -1] = logit(_LAST_CLASS)
    rival[:, :6] = (_BOX[0] - 1, *_BOX[1:], logit(_OBJECTNESS), logit(_RIVAL))
    return heads


def _find_columns(
    arrays: list[Array], values: dict[str, float], batch: int | None
) -> Layout | None:
    """Return the layout in which one row of the outputs holds all these values, if there is one."""
    boxes = next((own for own in arrays if _near(own, values["x1"]).any()), None)
    if boxes is None or boxes.ndim not in (2, 3) or (boxes.ndim == 2 and (batch or 1) > 1):
        return None
    rows = boxes.shape[:-1]
    tables = [
        own.reshape(int(np.prod(rows)), -1) if rows in (own.shape, own.shape[:-1]) else None
        for own in arrays
    ]
    whole = np.hstack([table for table in tables if table is not None])
    best = whole[_near(whole, values["score"]).any(1)]
    names = ["-"] * whole.shape[1]
    for name, value in values.items():
        if not len(best) or not len(places := _near(best[0], value).nonzero()[0]):
            return None
        names[places[-1]] = name
    queue = iter(names)
    spelled = (
        "-" if own is None else ":".join(itertools.islice(queue, own.shape[1])) for own in tables
    )
    return final_layout("/".join(spelled))


def _near(array: Array, value: float) -> Array:
    return np.isclose(array, value, rtol=3e-3, atol=1e-4)  # loose enough for float16
