"""The two dense functions of the tutorial code for bubbliiiing's YOLOX, in its own units."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npyolox._base.arrays import Array, ShapeLike, as_floats, as_fraction, as_shape
from npyolox.conventions.layouts import LAYOUTS
from npyolox.conventions.presets import get_preset
from npyolox.errors import InputError
from npyolox.ops.activation import sigmoid
from npyolox.ops.decode import decode_boxes
from npyolox.stages.heads import NO_GRID, Heads, Outputs, arrange_heads, as_arrays, find_channels
from npyolox.stages.postprocess import select_candidates, suppress


def decode_outputs(outputs: Outputs, input_shape: ShapeLike) -> Array:
    """Decode every anchor. To detect, `postprocess` is much faster: it filters first.

    Args:
        outputs: Raw logit maps ``[B, 5+C, h, w]``. A level's stride is ``height / h``.
        input_shape: The input tensor's (height, width).

    Returns:
        ``[B, A, 5+C]``: cx, cy, w, h divided by the input's width and height, then objectness
        and class probabilities. The finest level comes first. In memory the anchors are the
        last axis; ``np.ascontiguousarray`` gives rows.
    """
    shape = as_shape("input_shape", input_shape)
    maps = [as_floats("outputs", output) for output in as_arrays(outputs)]
    heads = arrange_heads(maps, shape, LAYOUTS["heads"])
    planes = np.empty((len(maps[0]), maps[0].shape[1], heads.grid.shape[1]), maps[0].dtype)
    decoded, start = planes.swapaxes(1, 2), 0
    size = np.array(shape[::-1] * 2, planes.dtype)
    for box, objectness, classes in heads.views:
        level = slice(start, start := start + box.shape[1])
        for item, rows in enumerate(decoded[:, level]):
            rows[:, :4] = decode_boxes(box[item], heads.grid[:, level]) / size
            sigmoid(objectness[item], out=rows[:, 4])
            sigmoid(classes[item], out=rows[:, 5:])
    return decoded


def non_max_suppression(
    prediction: ArrayLike, conf_thres: float = 0.5, nms_thres: float = 0.4
) -> list[Array]:
    """Filter on objectness, then run per-class weighted NMS: the ``classic`` preset.

    Args:
        prediction: ``[B, A, 5+C]`` from `decode_outputs`.
        conf_thres: The least objectness to keep.
        nms_thres: The IoU above which boxes merge.

    Returns:
        For each image, ``[n, 7]``, best first: x1, y1, x2, y2 in the prediction's unit,
        objectness, class probability and class.
    """
    rows = as_floats("prediction", prediction)
    if rows.ndim != 3 or rows.shape[2] < 6:
        raise InputError(f"prediction must have shape [B, A, 5+C], got {list(rows.shape)}")
    thresholds = as_fraction("conf_thres", conf_thres), as_fraction("nms_thres", nms_thres)
    rules = get_preset("classic", *thresholds)
    layout = LAYOUTS["decoded"]
    heads = Heads([[rows]], find_channels(layout.order, rows.shape[2]), layout, (1, 1), (), NO_GRID)
    results = []
    for item, found in enumerate(suppress(select_candidates(heads, rules), len(rows), rules)):
        class_conf = rows[item, found.anchor_index, 5 + found.class_id]
        columns = found.xyxy, found.objectness, class_conf, found.class_id.astype(rows.dtype)
        results.append(np.column_stack(columns))
    return results
