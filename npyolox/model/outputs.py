"""Work out how a model's outputs are read: as they are, or from the heads inside its graph."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from npyolox._base.arrays import Shape
from npyolox.conventions.layouts import LAYOUTS, Layout
from npyolox.conventions.presets import NO_SECOND_NMS, PRESETS, Preset
from npyolox.errors import InputError, ModelError
from npyolox.model import impostors
from npyolox.model.probe import Probe
from npyolox.model.session import Model
from npyolox.stages.heads import arrange_heads, format_shapes, view_as_heads
from npyolox.stages.layout_inference import best_layout_candidate, matching_structures, other_family

if TYPE_CHECKING:
    from npyolox.model.inside import Inside, Tail


class Reader(NamedTuple):
    """How to get detections out of a model.

    Attributes:
        model: The one to run, which may be the given one cut back to its heads.
        anchors: A probe that shows every anchor, with its layout; unless an NMS hides them.
    """

    model: Model
    layout: Layout
    evidence: str
    anchors: tuple[Probe, Layout] | None
    preset: Preset = PRESETS["default"]
    max_per_class: int | None = None


def read_outputs(model: Model, shape: Shape, layout: Layout | None) -> Reader:
    """Find a model's layout, or check the one that is given."""
    if layout.columns if layout else b"NonMaxSuppression" in model.file.data:
        return _with_own_nms(model, shape, layout)
    probe = Probe(model, shape)
    blank = probe.blocks()
    if layout:
        heads = arrange_heads(blank, shape, layout)
        impostors.refuse_impostor(heads, blank)
        impostors.refuse_wrong_layout(heads)
        if impostors.may_lack_objectness(heads):
            inside = _look_inside(model, shape)
            if _lacks_objectness(model, inside, heads.num_classes):
                raise ModelError(
                    "its rows hold no objectness, which every layout has; give no layout"
                )
        return Reader(model, layout, "given as an option", (probe, layout))

    shapes = tuple(output.shape for output in blank)
    try:
        plan = matching_structures(shapes, shape)[0]
        if plan.layout.columns:
            kind = other_family(shapes, shape) or "a detector without anchors or NMS, not YOLOX"
            raise ModelError(f"outputs of shape {format_shapes(shapes)} seem to be those of {kind}")
    except InputError:
        if inside := _look_inside(model, shape):
            return cut_back(model, shape, inside, "its outputs match no layout")
        raise
    impostors.refuse_impostor(view_as_heads(plan, blank), blank)
    reading = best_layout_candidate(blank, shape)
    layout = reading.heads.layout
    if impostors.has_three_anchors(reading.heads):
        raise ModelError(
            "it seems to be YOLOv5 or a relative (three anchors a cell), not YOLOX; run it with "
            "its own tools"
        )
    if not reading.plausible:
        raise ModelError(
            f"its outputs have YOLOX's shape, {format_shapes(shapes)}, but no order of their "
            "channels gives low objectness and sane boxes on a blank image. It may be untrained, "
            "another YOLO, or apply a sigmoid twice; check how it was exported"
        )
    if impostors.may_lack_objectness(reading.heads):
        inside = _look_inside(model, shape)
        if _lacks_objectness(model, inside, reading.heads.num_classes):
            if inside:
                return cut_back(model, shape, inside, "its rows hold no objectness")
            raise ModelError(
                f"its outputs of shape {format_shapes(shapes)} seem to be boxes and class scores "
                "with no objectness, and no YOLOX heads are in its graph; run it with its own tools"
            )
    scores = "scores stay within 0..1, so the sigmoid is applied"
    boxes = f"box centres follow the grid, so they are decoded ({layout.boxes})"
    sentence = (
        f"on a blank image, the order {layout.order} gives a median objectness logit of "
        f"{reading.objectness:.1f}; {scores if layout.activated else 'scores are logits'}; "
        f"{'boxes are raw offsets' if layout.boxes == 'offsets' else boxes}"
    )
    if layout.arrangement == "scrambled":
        sentence = (
            "the export is scrambled: each [5+C, h, w] map was reshaped to [h*w, 5+C] with no "
            f"transpose, and is put back here. Read so, {sentence}"
        )
    return Reader(model, layout, sentence, (probe, layout))


def cut_back(
    model: Model, shape: Shape, inside: Inside, why: str, tail: Tail | None = None
) -> Reader:
    """Read a model from its heads, by the rules of whatever followed them."""
    from npyolox.model.inside import read_tail

    tail = tail or read_tail(model, inside, shape)
    probe, layout = _probe_heads(model, shape, inside), Layout(root=tail.root)
    preset = PRESETS["default"]
    if tail.preset:
        preset = replace(tail.preset, conf=max(tail.preset.conf, preset.conf))
    evidence = f"{why}, so it is read from the raw heads inside its graph"
    return Reader(probe.model, layout, evidence, (probe, layout), preset, tail.max_per_class)


def _probe_heads(model: Model, shape: Shape, inside: Inside) -> Probe:
    return Probe(model.edited(inside.cut().SerializeToString()), shape, inside.blank)


def _with_own_nms(model: Model, shape: Shape, layout: Layout | None) -> Reader:
    if (inside := _look_inside(model, shape)) is None:
        advice = (
            "it may be a keypoint model or another detector; run it with its own tools"
            if model.file.is_onnx
            else "use the .onnx file that it was made from"
        )
        return _by_shapes(
            model, shape, layout, f"no YOLOX heads can be found before that: {advice}"
        )
    from npyolox.model.inside import read_tail

    try:
        tail = read_tail(model, inside, shape)
    except ModelError as error:  # a quantiser or a high threshold can hide the planted anchor
        anchors = _probe_heads(model, shape, inside), Layout()
        return _by_shapes(model, shape, layout, str(error))._replace(anchors=anchors)
    if layout and tail.final and layout != tail.final:
        raise ModelError(f"its layout is {LAYOUTS.to_text(tail.final)}; give that one, or none")
    inner = cut_back(model, shape, inside, "the table after its NMS cannot be read", tail)
    if not (layout := layout or tail.final):
        return inner
    evidence = "an anchor planted in its raw heads comes out in these columns"
    if own := tail.preset:
        cap = f", keeps {tail.max_per_class} a class" if tail.max_per_class else ""
        evidence += f"; its own NMS is at IoU {own.iou:g}{cap} and drops scores below {own.conf:g}"
    return Reader(model, layout, evidence, inner.anchors, NO_SECOND_NMS)


def _by_shapes(model: Model, shape: Shape, layout: Layout | None, why_not: str) -> Reader:
    """Take a given layout, or mmdeploy's: only its shapes leave no doubt about the columns."""
    blank = Probe(model, shape).blocks()
    try:
        arrange_heads(blank, shape, layout := layout or LAYOUTS["mmdeploy"])
    except InputError as error:
        shapes = format_shapes(own.shape for own in blank)
        raise ModelError(
            f"it has its own NMS, with outputs of shape {shapes}, and {why_not}"
        ) from error
    return Reader(model, layout, "its outputs are a table of detections", None, NO_SECOND_NMS)


def _lacks_objectness(model: Model, inside: Inside | None, classes_if_not: int | None) -> bool:
    """Whether the graph has no layer for objectness, or one more class than its rows show."""
    if not model.file.is_onnx:
        return False
    return inside is None or inside.num_classes - 1 == classes_if_not


def _look_inside(model: Model, shape: Shape) -> Inside | None:
    if not model.file.is_onnx:
        return None
    from npyolox.model.inside import find_heads  # onnx is slow to import

    return next(find_heads(model, shape), None)
