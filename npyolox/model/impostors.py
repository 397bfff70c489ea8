"""Outputs that have YOLOX's shape, and would give wrong boxes. Each check takes a blank image's."""

from __future__ import annotations

import numpy as np

from npyolox._base.arrays import Array
from npyolox.conventions.layouts import LAYOUTS
from npyolox.errors import ModelError
from npyolox.model.probe import probabilities
from npyolox.stages.heads import Heads, first_image_rows, format_shapes

_COARSEST_STEP = 0.2  # between two values of an output that holds probabilities
_OVERSHOOT = 1.01  # of an approximate or quantised sigmoid
_JOINED = 0.02  # a class probability is far above this where nothing is; a score is far below


def refuse_impostor(heads: Heads, blank: list[Array]) -> None:
    """Raise for what is wrong however the outputs' channels are ordered."""
    if not any(np.isfinite(output).any() for output in blank):
        raise ModelError("it returns only NaN; its weights are damaged, so export it again")
    rows = first_image_rows(heads)
    rows = rows[:: len(rows) // 1000 + 1]
    values = np.unique(rows[np.isfinite(rows)])
    in_pixels = len(values) > 16 and values[-1] > 32  # logits could afford a coarse step
    if in_pixels and (step := np.diff(values).min()) > _COARSEST_STEP:
        raise ModelError(
            f"its scores are lost: they were quantised with its boxes, in steps of {step:.2g}. "
            "Quantise an export that does not decode, or use `npyolox prepare --int8` on the "
            "float model"
        )
    bounded = ((rows >= 0) & (rows <= _OVERSHOOT)).all(0)
    quiet, free = bounded & (np.median(rows, 0) < 0.05), int((~bounded).sum())
    if quiet.any() and free > 4 and not has_three_anchors(heads):
        raise ModelError(
            f"it has a keypoint or rotated-box head: in its outputs of shape "
            f"{format_shapes(own.shape for own in blank)}, {free} values of each anchor are "
            "coordinates, not a box's 4. npyolox reads boxes only; run it with its own tools"
        )


def refuse_wrong_layout(heads: Heads) -> None:
    """Raise if a layout that the user gave makes nonsense of a blank image."""
    objectness, classes = probabilities(heads)
    scores = objectness * classes.max(1)
    if (top := max(objectness.max(), classes.max())) > _OVERSHOOT:
        fault = f"gives a score of {top:.3g}"
    elif (firing := (scores > 0.1).mean()) > 0.5:
        fault = f"makes {firing:.0%} of the anchors fire"
    elif (least := min(objectness.min(), classes.min())) < 1 - _OVERSHOOT:
        fault = f"gives a score of {least:.3g}"
    else:
        return
    raise ModelError(
        f"the layout {LAYOUTS.to_text(heads.layout)} {fault} on a blank image, so it is not this "
        "model's; `npyolox inspect` without it tells what the model is"
    )


def has_three_anchors(heads: Heads) -> bool:
    """YOLOv5's raw maps pass for YOLOX with 3C + 10 classes, but hold two more boxes."""
    box, _, classes = (part[0] for part in heads.views[0])
    width, remainder = divmod(classes.shape[1] + 5, 3)
    if remainder or width < 6 or heads.layout.boxes != "offsets":
        return False
    typical = np.median(classes[:: len(box) // 256 + 1], axis=0)
    others = typical[width - 5 :].reshape(2, width)
    if heads.layout.activated:
        return bool((others[:, :2] > 0.25).all() and (others[:, 4] < 0.1).all())
    return bool((abs(others[:, :2]) < 1).all() and (others[:, 4] < -2).all())


def may_lack_objectness(heads: Heads) -> bool:
    """Whether rows may be a box and whole scores, so that the first score passes for objectness."""
    if heads.layout.arrangement != "flat" or not heads.layout.activated:
        return False
    return bool(np.median(probabilities(heads)[1].max(1)) < _JOINED)
