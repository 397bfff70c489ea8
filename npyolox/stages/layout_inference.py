"""Tell a layout from the outputs themselves.

Shapes narrow the choice. Values settle it, by two things true of any trained YOLOX: most cells
hold no object, so their objectness is very low, and their boxes still lie around the cell.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import NamedTuple, get_args

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox.conventions.layouts import LAYOUTS, BoxCoding, Layout, Order, final_layout
from npyolox.errors import InputError, ModelError
from npyolox.ops.grid import InputSizeError, anchors_per_level
from npyolox.stages.heads import (
    Heads,
    OutputStructure,
    Shapes,
    format_shapes,
    match_structure,
    view_as_heads,
)

_QUIET = -2.0  # the median objectness logit of a real head is far below this...
_OFFSETS = (-4.0, 6.0)  # ...and its median tx, ty, tw and th lie well within these
_CLEAR_LEAD = 1.0  # in logits: how much better one reading must be than the next
_OVERSHOOT = 0.01  # an approximate or quantised sigmoid can step just outside 0..1
_SAMPLES = 256  # cells

_USUAL = LAYOUTS["heads"], LAYOUTS["megvii"]
_ARRANGED = [
    *_USUAL,
    LAYOUTS["scrambled"],
    *(layout for layout in LAYOUTS.values() if layout.arrangement == "final"),
    final_layout("class/x1:y1:x2:y2:score"),
    LAYOUTS["mmyolo"],
    LAYOUTS["vitis"],
    replace(LAYOUTS["mmyolo"], arrangement="nhwc"),
    *(Layout(axes, order, split=True) for axes in ("nchw", "nhwc") for order in get_args(Order)),
]


class LayoutCandidate(NamedTuple):
    """What the outputs look like when taken as one layout."""

    heads: Heads
    objectness: float  # the median logit
    offsets: list[float]  # the median tx, ty, tw, th; zeros if the boxes are decoded

    @property
    def plausible(self) -> bool:
        low, high = _OFFSETS
        around_cell = all(low < value < high for value in self.offsets)
        return around_cell and self.objectness < _QUIET and self.contrast > -_QUIET

    @property
    def contrast(self) -> float:
        return min(self.offsets) - self.objectness


def infer_layout(arrays: list[Array], input_shape: Shape) -> Heads:
    """View outputs in the layout that they show.

    Values that look like no trained head, as made-up ones may, are taken in the usual order.
    """
    heads = view_as_heads(
        matching_structures(tuple([array.shape for array in arrays]), input_shape)[0], arrays
    )
    if heads.layout.arrangement == "final" or not heads.batch_size or _is_plainly_usual(heads):
        return heads
    return best_layout_candidate(arrays, input_shape).heads


def best_layout_candidate(arrays: list[Array], input_shape: Shape) -> LayoutCandidate:
    """Return the one plausible reading, or the first if none is. Refuse a close call."""
    plans = matching_structures(tuple(array.shape for array in arrays), input_shape)
    readings = [_read(view_as_heads(plan, arrays)) for plan in plans]
    if readings[0].heads.layout.arrangement == "flat" and readings[0].heads.layout.activated:
        return readings[0]  # scrambled rows would have box values among their scores
    plausible = [reading for reading in readings if reading.plausible]
    best = max((reading.contrast for reading in plausible), default=0)
    ranked = [reading for reading in plausible if best - reading.contrast < _CLEAR_LEAD]
    if len(ranked) > 1 and ranked[0].heads.layout != LAYOUTS["heads"]:
        one, other = (LAYOUTS.to_text(reading.heads.layout) for reading in ranked[:2])
        raise ModelError(
            f"the outputs fit two layouts; choose {one!r} or {other!r} with layout= (--layout)"
        )
    return (ranked or readings)[0]


@functools.lru_cache(maxsize=64)
def matching_structures(shapes: Shapes, input_shape: Shape) -> list[OutputStructure]:
    """Return the arrangements and orders that these shapes allow, the commonest first."""
    plans, about_size = [], []
    for layout in _ARRANGED:
        try:
            plans.append(match_structure(shapes, input_shape, layout))
        except InputSizeError as error:
            about_size.append(error)
        except InputError:
            continue
    if anchored := [plan for plan in plans if not plan.layout.columns]:
        return anchored
    # Anchors without their batch axis, or of another input size, can pass for final detections.
    if plans and not (len(shapes) == 1 and _are_anchors(shapes[0])):
        return plans
    listed = format_shapes(shapes)
    if stranger := other_family(shapes, input_shape):
        raise ModelError(f"outputs of shape {listed} seem to be those of {stranger}")
    if about_size and (len(shapes) > 1 or len(shapes[0]) == 3):
        raise about_size[0]
    raise ModelError(
        f"outputs of shape {listed} match no YOLOX layout; expected maps [B, 5+C, h, w] or rows "
        "[B, A, 5+C]. Export the model without its own post-processing"
    )


def _are_anchors(shape: tuple[int, ...]) -> bool:
    """Three levels have 21 anchors for each coarse cell, and NMS leaves fewer rows than 15 such."""
    return shape[-2] > 300 and shape[-2] % 21 == 0


def other_family(shapes: Shapes, input_shape: Shape) -> str | None:
    """Name the kind of model that has outputs of these shapes, if it is a known one."""
    anchors = sum(anchors_per_level(input_shape, (8, 16, 32)))
    first = shapes[0]
    if len(first) == 2 and first[0] == anchors:
        return "YOLOX without the batch axis; pass the whole output, [B, A, 5+C]"
    if (
        len(shapes) == 1
        and len(first) > 1
        and first[0] == 1 < first[1]
        and math.prod(first[2:]) == 1
    ):
        return "an image classifier, which finds no boxes; use a YOLOX detector"
    if len(first) == 5 or (len(first) == 3 and first[1] == 3 * anchors):
        return "YOLOv5 or YOLOv7 (three anchors a cell), not YOLOX; run it with its own tools"
    if len(first) == 3 and first[2] == anchors:
        return "YOLOv8 or later (anchors last, no objectness), not YOLOX; run it with ultralytics"
    return None


def _is_plainly_usual(heads: Heads) -> bool:
    """Settle the two commonest layouts in microseconds, from two corners of the finest level."""
    if heads.layout not in _USUAL:
        return False
    (height, width), stride = heads.input_shape, heads.strides[0]
    for cell in (0, height * width // stride**2 - 1):
        values = heads.blocks[0][0][0, cell]
        (tx, ty, tw, th, own), last = values[:5].tolist(), values.item(-1)
        if heads.layout.activated:
            # Normalised boxes would put the last cell's centre near (1, 1) and be small.
            quiet = 0 <= own < 0.1 and 0 <= last <= 1 and not (cell and min(tx, ty) > 0.7 > tw)
        else:
            quiet = own < min(_QUIET, last)
        if not (quiet and -3 < tx < 4 and -3 < ty < 4 and -1 < tw < 5 and -1 < th < 5):
            return False
    return True


def _read(heads: Heads) -> LayoutCandidate:
    """Measure the finest level of the first image, and fill in what the values show."""
    count = anchors_per_level(heads.input_shape, heads.strides[:1])[0]
    cells = np.linspace(0, count - 1, min(count, _SAMPLES)).astype(np.intp)
    box, objectness, classes = (part[0, cells].astype(np.float32) for part in heads.views[0])
    scores = [classes, *(view.objectness for view in heads.views)]
    activated = not any(
        ((abs(part - 0.5) > 0.5 + _OVERSHOOT) & (part < np.inf)).any() for part in scores
    )
    coding = _box_coding(box, heads.grid[:, cells], heads.input_shape)

    typical = float(_median(objectness))
    if activated:
        typical = math.log(max(typical, 1e-9) / max(1 - typical, 1e-9))
    offsets = _median(box).tolist() if coding == "offsets" else [0.0] * 4
    layout = replace(heads.layout, activated=activated, boxes=coding)
    return LayoutCandidate(replace(heads, layout=layout), typical, offsets)


def _box_coding(box: Array, grid: Array, input_shape: Shape) -> BoxCoding:
    """Decoded centres follow the grid across the picture; offsets do not."""
    size = np.array(input_shape[::-1])
    centres = (grid[:2].T + 0.5) * grid[2, :, None] / size

    def follows(points: Array) -> bool:
        return bool((_median(abs(points - centres)) < 0.125).all())

    if (
        follows((box[:, :2] + box[:, 2:]) / 2 / size)
        and (_median(box[:, 2:] - box[:, :2]) > 0).all()
    ):
        return "xyxy"
    if follows(box[:, :2] / size):
        return "cxcywh"
    return "normalized" if follows(box[:, :2]) and (box[:, 2:] >= 0).all() else "offsets"


def _median(values: Array) -> Array:
    """Unlike ``np.median``, this outlives a few NaNs, which sort last."""
    middle: Array = np.sort(values, axis=0)[len(values) // 2]
    return middle
