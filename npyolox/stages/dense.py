"""Drop-in versions of `decode_outputs` and `non_max_suppression` from a popular YOLOX tutorial.

The tutorial is ``bubbliiiing/yolox-pytorch`` on GitHub. Like its functions of the same names,
these two give boxes as fractions of the input's width and height. This module is called "dense"
because it decodes every anchor, whereas `npyolox.postprocess` decodes only the anchors that pass
the confidence threshold.

The two functions share their code with `npyolox.postprocess`. That code takes a *layout*, which
describes the form of a model's outputs, and a *preset*, which is a set of post-processing rules.
`Heads` holds the outputs as a box, an objectness and class values for each anchor. A *level* is the
set of anchors that have the same stride.

In array shapes, ``B`` is the batch size, ``A`` the number of anchors and ``C`` the number of
classes.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npyolox._base.arrays import Array, ShapeLike, as_floats, as_fraction, as_shape
from npyolox.conventions.layouts import LAYOUTS
from npyolox.conventions.presets import get_preset
from npyolox.errors import InputError
from npyolox.ops.activation import sigmoid
from npyolox.ops.decode import decode_boxes
from npyolox.stages.candidates import select_candidates
from npyolox.stages.heads import EMPTY_GRID, Heads, Outputs, arrange_heads, as_arrays
from npyolox.stages.output_structure import MIN_CHANNELS, find_channels
from npyolox.stages.postprocess import suppress_and_map_to_photos


def decode_outputs(outputs: Outputs, input_shape: ShapeLike) -> Array:
    """Decode the box and the probabilities of every anchor.

    If you only need the detections, `postprocess` is much faster, because it applies the
    confidence threshold before it decodes.

    Args:
        outputs: One map of raw logits for each stride, ``[B, 5+C, h, w]``. The stride of a map is
            the input's height divided by ``h``.
        input_shape: The (height, width) of the input tensor.

    Returns:
        ``[B, A, 5+C]``, one row for each anchor, starting with the smallest stride. A row holds cx,
        cy, w and h as fractions of the input's width and height, then the objectness, then the
        class probabilities. The array is a transposed view of ``[B, 5+C, A]``; call
        ``np.ascontiguousarray`` if each row must be contiguous in memory.
    """
    height, width = as_shape("input_shape", input_shape)
    maps = [as_floats("outputs", output) for output in as_arrays(outputs)]
    logit_maps_layout = LAYOUTS["heads"]
    heads = arrange_heads(maps, (height, width), logit_maps_layout)
    batch_size, num_channels = maps[0].shape[:2]
    num_anchors = heads.grid.shape[1]
    dtype = maps[0].dtype
    channels = heads.channels

    # `decoded` is indexed as [B, A, 5+C], but stored as [B, 5+C, A]. The maps are stored channel by
    # channel too, so filling `decoded` needs no transposition in memory.
    decoded = np.empty((batch_size, num_channels, num_anchors), dtype).swapaxes(1, 2)
    box_scale = np.array([width, height, width, height], dtype)
    level_start = 0
    for level in heads.views:
        level_stop = level_start + level.box.shape[1]
        level_grid = heads.grid[:, level_start:level_stop]
        for batch_index in range(batch_size):
            rows = decoded[batch_index, level_start:level_stop]
            rows[:, channels.box] = decode_boxes(level.box[batch_index], level_grid) / box_scale
            sigmoid(level.objectness[batch_index], out=rows[:, channels.objectness])
            sigmoid(level.classes[batch_index], out=rows[:, channels.classes])
        level_start = level_stop
    return decoded


def non_max_suppression(
    prediction: ArrayLike, conf_thres: float = 0.5, nms_thres: float = 0.4
) -> list[Array]:
    """Filter the anchors by objectness, then run weighted NMS for each class.

    Weighted NMS averages each kept box with the boxes that it suppresses. `postprocess` applies the
    same rules when it is called with ``preset="classic"``.

    Args:
        prediction: The ``[B, A, 5+C]`` array that `decode_outputs` returned.
        conf_thres: The minimum objectness of an anchor that is kept.
        nms_thres: Boxes of the same class are merged if their IoU is above this threshold.

    Returns:
        One ``[n, 7]`` array for each image, sorted by falling score. The columns are x1, y1, x2, y2
        (in the same unit as ``prediction``), objectness, class probability and class id.
    """
    rows = as_floats("prediction", prediction)
    if rows.ndim != 3 or rows.shape[2] < MIN_CHANNELS:
        raise InputError(f"prediction must have shape [B, A, 5+C], got {list(rows.shape)}")
    batch_size, _, num_channels = rows.shape
    preset = get_preset(
        "classic",
        conf=as_fraction("conf_thres", conf_thres),
        iou=as_fraction("nms_thres", nms_thres),
    )

    # `select_candidates` needs the input shape, the strides and the grid only to decode boxes.
    # These boxes are already decoded, so those three arguments of `Heads` are placeholders.
    layout = LAYOUTS["decoded"]
    channels = find_channels(layout.order, num_channels)
    blocks = [[rows]]  # All the anchors form one block, which is stored in one array.
    heads = Heads(blocks, channels, layout, input_shape=(1, 1), strides=(), grid=EMPTY_GRID)
    candidates = select_candidates(heads, preset)
    # No letterboxes are passed, so this call only runs NMS and does not map the boxes to photos.
    batch_detections = suppress_and_map_to_photos(candidates, batch_size, preset)

    tables = []
    for batch_index, detections in enumerate(batch_detections):
        class_channels = channels.classes.start + detections.class_id
        class_probability = rows[batch_index, detections.anchor_index, class_channels]
        class_id = detections.class_id.astype(rows.dtype)
        tables.append(
            np.column_stack([detections.xyxy, detections.objectness, class_probability, class_id])
        )
    return tables
