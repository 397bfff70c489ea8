"""From a model's outputs to detections: filter, decode, suppress, map back.

This is `npyolox.reference` with the work in another order: it filters first, and decodes only the
anchors that pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npyolox._base.arrays import Array, ShapeLike, as_count, as_floats, as_shape
from npyolox.conventions.class_names import (
    Classes,
    Conf,
    default_threshold,
    get_class_ids,
    get_names,
    per_class_thresholds,
)
from npyolox.conventions.layouts import LAYOUTS, Layout
from npyolox.conventions.presets import NO_SECOND_NMS, PRESETS, Preset, clip_inset, get_preset
from npyolox.detections import Detections
from npyolox.errors import InputError, ModelError
from npyolox.ops.activation import logit_floor, sigmoid
from npyolox.ops.boxes import clip_boxes, cxcywh_to_xyxy
from npyolox.ops.decode import decode_boxes
from npyolox.ops.gather import (
    concatenate_if_several,
    images_per_chunk,
    indices_not_below,
    split_by_image,
    surely_finite,
    take_rows,
)
from npyolox.ops.letterbox import Letterbox, unletterbox_batch
from npyolox.ops.nms.functions import argsort_by_score, warn_non_finite
from npyolox.ops.nms.greedy import find_leaders, merge_groups
from npyolox.stages.heads import Heads, Outputs, arrange_heads, as_arrays
from npyolox.stages.layout_inference import infer_layout
from npyolox.stages.taps import Tap, identity_tap


class Candidates(NamedTuple):
    """The boxes that reach NMS: item by item, and best first. Most fields are `Detections`'."""

    xyxy: Array
    confidence: Array
    class_id: Array
    objectness: Array
    anchor_index: Array
    item: Array  # in the batch


def postprocess(
    outputs: Outputs,
    input_shape: ShapeLike,
    *,
    preset: str | Preset | None = None,
    conf: Conf | None = None,
    iou: float | None = None,
    letterboxes: Letterbox | Sequence[Letterbox] | None = None,
    classes: Classes | None = None,
    max_det: int | None = None,
    agnostic: bool | None = None,
    names: Sequence[str] | None = None,
    layout: str | Layout = "auto",
    tap: Tap = identity_tap,
) -> list[Detections]:
    """Turn a model's outputs into one `Detections` for each batch item.

    Args:
        outputs: The list that ``InferenceSession.run`` returned. It is never written to.
        input_shape: The input tensor's (height, width).
        preset: The rules; ``conf``, ``iou`` and ``agnostic`` override parts of it. Without
            one, ``default``; but detections that have been through NMS get no second one.
        conf: One threshold, or a dict of them by class name or id, with ``"*"`` for the rest.
        letterboxes: From `preprocess`, one for each batch item. With them, boxes are in the
            photo's pixels and clipped as the preset says; without, in input pixels, unclipped.
        classes: Keep only these classes, by id or name. Applied before NMS.
        max_det: Keep at most this many detections, the best.
        names: One name for each class. By default COCO's, if there are 80 classes.
        layout: How the outputs are arranged. ``auto`` reads it from their shapes and values.
        tap: Sees ``heads``, then ``candidates``, ``nms-boxes``, ``leaders`` and ``detections``
            for each batch item. Without one, many items are done at once.
    """
    shape, arrays = as_shape("input_shape", input_shape), as_arrays(outputs)
    if layout == "auto":
        heads = infer_layout(arrays, shape)
    else:
        heads = arrange_heads(arrays, shape, LAYOUTS.resolve(layout))
    default = NO_SECOND_NMS if heads.layout.arrangement == "final" else PRESETS["default"]
    rules = get_preset(preset, default_threshold(conf), iou, agnostic, default)
    heads = tap("heads", heads)
    labels = get_names(names, heads.num_classes)
    wanted = None if classes is None else get_class_ids(classes, labels, heads.num_classes)
    by_class = None if conf is None else per_class_thresholds(conf, labels, heads.num_classes)
    limit = None if max_det is None else as_count("max_det", max_det, minimum=0)

    boxes = _one_per_item(letterboxes, heads)
    at_once = images_per_chunk(rules.conf) if tap is identity_tap else 1  # a tap sees single images
    if heads.batch_size <= at_once:
        parts = [(heads, boxes)]
    else:
        runs = [slice(start, start + at_once) for start in range(0, heads.batch_size, at_once)]
        parts = [(heads.items(run), boxes and boxes[run]) for run in runs]

    results = []
    for part, own in parts:
        candidates = tap("candidates", select_candidates(part, rules, wanted, by_class))
        for found in suppress(candidates, part.batch_size, rules, own, limit, tap):
            found.names = labels
            results.append(tap("detections", found))
    return results


def select_candidates(
    heads: Heads,
    rules: Preset,
    wanted: list[int] | None = None,
    class_conf: dict[int, float] | None = None,
) -> Candidates:
    """Filter a batch's anchors, and decode the few that pass into input pixels."""
    least = min(rules.conf, *class_conf.values()) if class_conf else rules.conf
    # A class probability is at most 1, so no score can reach conf unless its objectness does.
    root, least = heads.layout.root, heads.layout.product(least)
    floor = least if heads.layout.activated else logit_floor(least)
    item, anchor, rows = _gather(heads, floor)
    probability = rows if heads.layout.activated else sigmoid(rows)
    objectness = probability[:, heads.channels.objectness].copy()
    classes = probability[:, heads.channels.classes]

    confs = None
    if class_conf:
        confs = np.array(
            [class_conf.get(i, rules.conf) for i in range(classes.shape[1])], rows.dtype
        )

    if rules.labels == "best":
        class_id = classes.argmax(1)  # of equal probabilities, the lowest class
        row = np.arange(len(rows))
    else:
        each = np.broadcast_to(objectness[:, None], classes.shape)
        row, class_id = _passes(rules, _score(classes, each, root), each, confs).nonzero()
        objectness = objectness[row]
    score = _score(classes[row, class_id], objectness, root)

    chosen = _passes(
        rules, score, objectness, None if confs is None else confs[class_id]
    ).nonzero()[0]
    if wanted is not None:
        chosen = chosen[np.isin(class_id[chosen], wanted)]
    chosen = chosen[argsort_by_score(score[chosen])]
    if heads.batch_size > 1:
        chosen = chosen[item[row[chosen]].argsort(kind="stable")]
    row = row[chosen]
    anchor = anchor[row]
    xyxy = _corners(heads, rows[:, heads.channels.box].take(row, 0), anchor)
    return Candidates(xyxy, score[chosen], class_id[chosen], objectness[chosen], anchor, item[row])


def suppress(
    candidates: Candidates,
    batch_size: int,
    rules: Preset,
    letterboxes: Sequence[Letterbox] | None = None,
    max_det: int | None = None,
    tap: Tap = identity_tap,
) -> list[Detections]:
    """Run NMS on a batch's candidates, and map what is left to each photo."""
    xyxy, confidence, class_id, objectness, anchor, item = candidates
    if letterboxes and rules.nms_space == "photo":
        xyxy = unletterbox_batch(xyxy, item, letterboxes)
    measured = xyxy + np.array([0, 0, 1, 1], xyxy.dtype) if rules.plus_one else xyxy
    rivals = None if rules.agnostic else class_id
    if batch_size > 1:  # two items are kept apart just as two classes are
        rivals = item if rivals is None else item * (int(rivals.max(initial=0)) + 1) + rivals
    leaders = tap("leaders", find_leaders(tap("nms-boxes", measured), rules.iou, rivals))
    kept = (leaders == np.arange(len(leaders))).nonzero()[0]
    weighted = rules.merge == "weighted"
    xyxy = merge_groups(xyxy, leaders, objectness, kept) if weighted else xyxy.take(kept, 0)

    item = item[kept]
    if letterboxes and rules.nms_space == "input":
        xyxy = unletterbox_batch(xyxy, item, letterboxes)
    if letterboxes and rules.clip != "none":
        sizes = np.array([own.image_shape for own in letterboxes]) - clip_inset(rules)
        xyxy = clip_boxes(xyxy, sizes.take(item, 0))
    columns = xyxy, confidence[kept], class_id[kept], objectness[kept], anchor[kept]
    results = [Detections(*own) for own in split_by_image(columns, item, batch_size, max_det)]
    for found, letterbox in zip(results, letterboxes or (), strict=False):
        found.image_shape = letterbox.image_shape
    return results


def _gather(heads: Heads, floor: float) -> tuple[Array, Array, Array]:
    """Copy out the anchors whose raw objectness reaches ``floor``, from where they lie.

    Returns:
        Their ``[N]`` batch items and anchor indices, and their raw ``[N, 5+C]`` values.
    """
    items, indices, pieces, anchors = [], [], [], 0
    for block in heads.blocks:
        objectness = heads.objectness(block)
        item, cell = indices_not_below(objectness, floor)
        items.append(item)
        indices.append(anchors + cell)
        pieces.append(
            concatenate_if_several([take_rows(part, item, cell) for part in block], axis=1)
        )
        anchors += objectness.shape[1]
    item, anchor, rows = (
        concatenate_if_several(items),
        concatenate_if_several(indices),
        as_floats("outputs", concatenate_if_several(pieces)),
    )
    if surely_finite(rows):
        return item, anchor, rows

    good = np.isfinite(rows).all(1)
    if not heads.layout.activated:  # a score logit of minus infinity is a probability of 0
        good = (rows < np.inf).all(1) & np.isfinite(rows[:, heads.channels.box]).all(1)
    if (np.bincount(item[~good]) == anchors).any():
        raise ModelError(
            "the model returned only NaN or infinite values; check its input and, if it runs "
            "in half precision, try float32"
        )
    if not good.all():
        warn_non_finite(int((~good).sum()))
    return item[good], anchor[good], rows[good]


def _score(classes: Array, objectness: Array, root: bool) -> Array:
    product: Array = classes * objectness
    return np.sqrt(product) if root else product


def _passes(rules: Preset, score: Array, objectness: Array, confs: Array | None) -> Array:
    conf = rules.conf if confs is None else confs
    value = score if rules.filter == "score" else objectness
    return value > conf if rules.strict else value >= conf


def _corners(heads: Heads, box: Array, anchor: Array) -> Array:
    """Turn ``[N, 4]`` boxes, coded as the layout says, into corners in input pixels."""
    coding = heads.layout.boxes
    if coding == "offsets":
        box = decode_boxes(box, heads.grid.take(anchor, 1))
    elif coding == "normalized":
        box = box * np.array(heads.input_shape[::-1] * 2, box.dtype)
    return box if coding == "xyxy" else cxcywh_to_xyxy(box)


def _one_per_item(
    letterboxes: Letterbox | Sequence[Letterbox] | None, heads: Heads
) -> Sequence[Letterbox] | None:
    if letterboxes is None:
        return None
    given = [letterboxes] if isinstance(letterboxes, Letterbox) else letterboxes
    if len(given) != heads.batch_size:
        raise InputError(f"got {len(given)} letterboxes for a batch of {heads.batch_size}")
    for letterbox in given:
        if not isinstance(letterbox, Letterbox) or letterbox.input_shape != heads.input_shape:
            raise InputError(
                f"letterboxes must come from preprocess at {heads.input_shape}, got {letterbox}"
            )
    return given
