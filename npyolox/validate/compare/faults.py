"""The mistakes that no recipe or preset can express, as edits to a stage's result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from npyolox._base.arrays import Array
from npyolox.conventions.class_names import COCO_IDS
from npyolox.conventions.recipes import NORMALIZATIONS
from npyolox.detections import Detections
from npyolox.ops.activation import sigmoid
from npyolox.ops.filters import resize_filtered
from npyolox.ops.grid import make_grid
from npyolox.ops.letterbox import Letterbox
from npyolox.ops.nms.functions import argsort_by_score
from npyolox.stages.candidates import Candidates
from npyolox.stages.heads import Heads, arrange_heads
from npyolox.stages.preprocess import normalize
from npyolox.validate.compare.setups import Edit, Seen

Scores = Callable[[Array, Array], tuple[Array, Array]]


def interleaved(tensor: Array, seen: Seen) -> Array:
    """HWC bytes in a CHW buffer."""
    return tensor.transpose(0, 2, 3, 1).reshape(tensor.shape)


def swapped_before_imagenet(tensor: Array, seen: Seen) -> Array:
    """BGR pixels normalised with the mean and deviation of RGB, from a normalised RGB tensor."""
    mean, deviation = np.array(NORMALIZATIONS["imagenet"], np.float32)[..., None, None]
    swapped: Array = ((tensor * deviation + mean)[:, ::-1] - mean) / deviation
    return swapped


def padding_only(channel: int) -> Edit:
    """Pad one channel of the tensor, and leave the others black."""

    def edit(tensor: Array, seen: Seen) -> Array:
        recipe, letterbox = seen["recipe"], seen["letterbox"]
        black = np.zeros((3, 1, 1), np.float32)
        normalize(black if recipe.channels == "rgb" else black[::-1], recipe)
        padded = np.broadcast_to(black, tensor.shape).copy()
        padded[0, channel] = tensor[0, channel]
        (height, width), (left, top) = letterbox.resized_shape, letterbox.offset
        inside = ..., slice(top, top + height), slice(left, left + width)
        padded[inside] = tensor[inside]
        return padded

    return edit


def scaled_exactly(canvas: bool) -> Edit:
    """Scale by just the letterbox's factor, to a fractional size, with a linear filter.

    Chromium's canvas has weights in sixteenths, and rounds its pixels down.
    """

    def edit(tensor: Array, seen: Seen) -> Array:
        recipe, letterbox, pixels = seen["recipe"], seen["letterbox"], seen["image"]
        (left, top), scale = letterbox.offset, letterbox.scale[0]

        def taps(source: int, target: int) -> tuple[Array, Array]:
            position = (np.arange(target) + 0.5) / scale - 0.5
            position = np.floor(position * 16) / 16 if canvas else position
            indices = np.floor(position) + np.arange(2)[:, None]
            return indices, 1 - abs(indices - position)

        height, width = (max(round(side * scale), 1) for side in pixels.shape[:2])
        drawn = tensor.copy()
        rgb = drawn[0] if recipe.channels == "rgb" else drawn[0, ::-1]
        inside = rgb[:, top : top + height, left : left + width]
        resize_filtered(pixels, inside, taps, np.floor if canvas else np.rint)
        normalize(inside, recipe)
        return drawn

    return edit


def each_output(change: Callable[[Array, int], Array]) -> Edit:
    """Change each of a model's outputs, given with its index."""
    return lambda outputs, seen: [change(own, index) for index, own in enumerate(outputs)]


def extra_sigmoid(outputs: list[Array], seen: Seen) -> list[Array]:
    """Some converters add a sigmoid to the model itself."""
    return _with_scores(outputs, seen, sigmoid)


def sigmoid_cut_off(outputs: list[Array], seen: Seen) -> list[Array]:
    def logit(probability: Array) -> Array:
        held = probability.astype(np.float64).clip(1e-30, 1 - 1e-9)
        return np.asarray(np.log(held / (1 - held)))

    return _with_scores(outputs, seen, logit)


def _with_scores(outputs: list[Array], seen: Seen, change: Callable[[Array], Array]) -> list[Array]:
    copies = [output.copy() for output in outputs]
    for _, own, classes in arrange_heads(
        copies, seen["letterbox"].input_shape, seen["layout"]
    ).views:
        own[:], classes[:] = change(own), change(classes)
    return copies


def rescored(scores: Scores, activated: bool = True) -> Edit:
    """Replace each block's ``[B, n]`` objectness and ``[B, n, C]`` classes."""

    def edit(heads: Heads, seen: Seen) -> Heads:
        views = ((box, *scores(objectness, classes)) for box, objectness, classes in heads.views)
        return heads.with_views(views, activated)

    return edit


def product_of_all(objectness: Array, classes: Array) -> tuple[Array, Array]:
    """Multiply raw logits. Two negatives make a positive, which no objectness filter may drop."""
    return np.ones_like(objectness), classes * objectness[..., None]


def product_of_best(objectness: Array, classes: Array) -> tuple[Array, Array]:
    ones, products = product_of_all(objectness, classes)
    return ones, np.where(classes == classes.max(2, keepdims=True), products, -1)


def certain_objects(heads: Heads, seen: Seen) -> Heads:
    certain = 1 if heads.layout.activated else 100
    edit = rescored(
        lambda own, classes: (np.full_like(own, certain), classes), heads.layout.activated
    )
    edited: Heads = edit(heads, seen)
    return edited


def square_roots(heads: Heads, seen: Seen) -> Heads:
    def root(values: Array) -> Array:
        return np.asarray(np.sqrt(values.clip(0) if heads.layout.activated else sigmoid(values)))

    edited: Heads = rescored(lambda own, classes: (root(own), root(classes)))(heads, seen)
    return edited


def true_weights(candidates: Candidates, seen: Seen) -> Candidates:
    """Bring back the objectness that an edit of the heads replaced, as merge weights."""
    heads = seen["plain heads"]
    raw = np.concatenate([view.objectness[0] for view in heads.views])[candidates.anchor_index]
    return candidates._replace(objectness=raw if heads.layout.activated else sigmoid(raw))


def regridded(change: Callable[[Array, Array], tuple[Array, Array]]) -> Edit:
    """Change the anchors' columns and rows."""
    return lambda heads, seen: replace(
        heads, grid=np.stack([*change(*heads.grid[:2]), heads.grid[2]])
    )


def column_major(heads: Heads, seen: Seen) -> Heads:
    columns, rows, strides = heads.grid
    height, width = (side // strides for side in heads.input_shape)
    return replace(heads, grid=np.stack([*np.divmod(rows * width + columns, height), strides]))


def grid_for(side: int) -> Edit:
    """Take each anchor's cell from the grid of another input size."""

    def edit(heads: Heads, seen: Seen) -> Heads:
        other = make_grid((side, side), heads.strides)
        return replace(heads, grid=other.take(np.arange(heads.grid.shape[1]), 1, mode="wrap"))

    return edit


def scale_for(side: int) -> Edit:
    def edit(letterbox: Letterbox | None, seen: Seen) -> Letterbox | None:
        if letterbox is None:
            return None
        factor = side / max(letterbox.input_shape)
        return replace(letterbox, scale=(letterbox.scale[0] * factor, letterbox.scale[1] * factor))

    return edit


def reranked(candidates: Candidates, confidence: Array) -> Candidates:
    """Return the candidates with other confidences, best first again."""
    order = argsort_by_score(confidence)
    return Candidates(*(field[order] for field in candidates._replace(confidence=confidence)))


def class_as_score(candidates: Candidates, seen: Seen) -> Candidates:
    return reranked(candidates, candidates.confidence / candidates.objectness)


def score_as_weight(candidates: Candidates, seen: Seen) -> Candidates:
    return candidates._replace(objectness=candidates.confidence)


def centre_as_corner(candidates: Candidates, seen: Seen) -> Candidates:
    half = (candidates.xyxy[:, 2:] - candidates.xyxy[:, :2]) / 2
    return candidates._replace(xyxy=candidates.xyxy + np.tile(half, 2))


def best_candidates(count: int) -> Edit:
    return lambda candidates, seen: Candidates(*(field[:count] for field in candidates))


def whole_rect(boxes: Array, seen: Seen) -> Array:
    """Truncate left, top, width and height, as the ints of a cv::Rect do."""
    return corners_as_sizes(whole_corners(sizes_as_corners(boxes, seen), seen), seen)


def whole_corners(boxes: Array, seen: Seen) -> Array:
    # A whole number that was scaled and scaled back must not lose one.
    return np.asarray(np.trunc(boxes + np.copysign(1e-4, boxes).astype(boxes.dtype)))


def in_photo(edit: Edit) -> Edit:
    """Make an edit of ``[N, 4]`` boxes in the photo's pixels, on boxes in the input's."""

    def moved(boxes: Array, seen: Seen) -> Array:
        letterbox = seen["plain letterbox"]
        return np.asarray(letterbox.to_input(edit(letterbox.to_image(boxes), seen)))

    return moved


def on_candidates(edit: Edit) -> Edit:
    """Apply an edit of ``[N, 4]`` boxes before NMS."""
    return lambda candidates, seen: candidates._replace(xyxy=edit(candidates.xyxy, seen))


def on_the_way_back(edit: Edit) -> Edit:
    """Apply an edit of ``[N, 4]`` boxes in the input's pixels, as they are mapped to the photo."""

    class Edited(Letterbox):
        def to_image(self, boxes: Any) -> Array:
            return super().to_image(edit(boxes, {}))

    return lambda letterbox, seen: letterbox and Edited(**vars(letterbox))


def corners_as_sizes(boxes: Array, seen: Seen) -> Array:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def sizes_as_corners(boxes: Array, seen: Seen) -> Array:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def on_boxes(edit: Edit) -> Edit:
    """Apply an edit of ``[N, 4]`` boxes to the final detections."""
    return lambda found, seen: replace(found, xyxy=edit(found.xyxy, seen))


def shifted_by_class(boxes: Array, seen: Seen) -> Array:
    shift: Array = seen["candidates"].class_id.astype(boxes.dtype) * (boxes.max(initial=0) + 1)
    shifted: Array = boxes + shift[:, None]
    return shifted


def renumbered(step: int) -> Edit:
    return lambda found, seen: replace(found, class_id=found.class_id + step)


def coco_numbered(found: Detections, seen: Seen) -> Detections:
    return replace(found, class_id=np.take(COCO_IDS, found.class_id, mode="clip"))


def y_first(boxes: Array, seen: Seen) -> Array:
    return boxes[:, [1, 0, 3, 2]]
