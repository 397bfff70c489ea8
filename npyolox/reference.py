"""The rules of YOLOX as plain code, to read and to port from top to bottom.

    tensor, letterbox = preprocess(rgb, input_shape, recipe)
    rows = flatten(network(tensor))  # Megvii's exports return these rows themselves
    found = postprocess(decode(rows, input_shape), letterbox, preset)

Shapes are (height, width), boxes are x1, y1, x2, y2, tensors are float32, and / never truncates.
`npyolox.conventions` lists the values of a recipe's and a preset's fields.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npyolox.conventions.presets import Preset
from npyolox.conventions.recipes import NORMALIZATIONS, Recipe

Array = np.ndarray[Any, Any]
Shape = tuple[int, int]


class Letterbox(NamedTuple):
    image_shape: Shape
    resized_shape: Shape
    scale: tuple[float, float]  # x, y: input pixels per photo pixel
    offset: tuple[int, int]  # x, y: where the photo starts in the input


def linear_taps(d: int, source: int, target: int, horizontal: bool) -> tuple[int, int, int, int]:
    """Return the two source pixels behind output pixel `d`, and their weights in 2048ths."""
    position = np.float32((d + 0.5) * (1 / (target / source)) - 0.5)  # float64 until this cast
    first = int(np.floor(position))
    fraction = position - np.float32(first)
    if horizontal and not 0 <= first < source - 1:
        fraction = np.float32(0)
    weights = np.rint(np.array([np.float32(1) - fraction, fraction]) * 2048)  # halves go to even
    i, j = np.clip([first, first + 1], 0, source - 1)
    return i, j, int(weights[0]), int(weights[1])


def resize_linear(image: Array, shape: Shape) -> Array:
    """Resize uint8 [H, W, 3] as OpenCV's INTER_LINEAR does, to the bit."""
    pixels = image.astype(np.int32)
    across = np.empty((image.shape[0], shape[1], 3), np.int32)
    for x in range(shape[1]):
        left, right, a, b = linear_taps(x, image.shape[1], shape[1], horizontal=True)
        across[:, x] = (pixels[:, left] * a + pixels[:, right] * b) >> 4
    resized = np.empty((*shape, 3), np.uint8)
    for y in range(shape[0]):
        top, bottom, a, b = linear_taps(y, image.shape[0], shape[0], horizontal=False)
        resized[y] = (((across[top] * a) >> 16) + ((across[bottom] * b) >> 16) + 2) >> 2
    return resized


def fit(image_shape: Shape, input_shape: Shape, recipe: Recipe) -> Letterbox:
    """Place a photo in the input. This is float64: a long side can come out one pixel short."""
    (h, w), (height, width) = image_shape, input_shape
    if recipe.placement == "stretch":
        return Letterbox(image_shape, input_shape, (width / w, height / h), (0, 0))
    scale = min(width / w, height / h)
    whole = np.floor if recipe.rounding == "down" else np.rint
    h, w = max(int(whole(h * scale)), 1), max(int(whole(w * scale)), 1)
    offset = ((width - w) // 2, (height - h) // 2) if recipe.placement == "center" else (0, 0)
    return Letterbox(image_shape, (h, w), (scale, scale), offset)


def preprocess(
    rgb: Array, input_shape: Shape, recipe: Recipe, resize: Callable[..., Array] = resize_linear
) -> tuple[Array, Letterbox]:
    """Turn uint8 [H, W, 3] into [1, 3, height, width]. Another filter is passed as `resize`."""
    if recipe.resize != "opencv-linear" and resize is resize_linear:
        raise ValueError(f"pass resize=, a function (image, shape) that does {recipe.resize}")
    letterbox = fit((rgb.shape[0], rgb.shape[1]), input_shape, recipe)
    (h, w), (left, top) = letterbox.resized_shape, letterbox.offset
    canvas = np.full((*input_shape, 3), recipe.pad_value, np.float32)
    canvas[top : top + h, left : left + w] = resize(rgb, (h, w))
    mean, deviation = np.array(NORMALIZATIONS[recipe.normalization], np.float32)  # on 0..255
    planes = ((canvas - mean) / deviation).transpose(2, 0, 1)
    return np.array([planes if recipe.channels == "rgb" else planes[::-1]]), letterbox


def sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):  # exp may reach infinity, which rightly gives 0
        return np.asarray(1 / (1 + np.exp(-x)))


def flatten(heads: Sequence[Array]) -> Array:
    """Join raw maps [1, 5+C, h, w], finest first, into rows [A, 5+C]; a map's is y * w + x."""
    rows = np.concatenate([head[0].reshape(head.shape[1], -1).T for head in heads])
    logits = rows[:, 4:]  # after tx, ty, tw, th come objectness and the classes
    rows[:, 4:] = np.where(logits == np.inf, np.nan, sigmoid(logits))  # +infinity is broken
    return rows


def decode(rows: Array, input_shape: Shape, strides: Sequence[int] = (8, 16, 32)) -> Array:
    """Turn tx, ty, tw, th into cx, cy, w, h in input pixels. Some exports have done so."""
    height, width = input_shape
    cells = []
    for stride in strides:
        x, y = np.meshgrid(np.arange(width / stride), np.arange(height / stride))  # rounded up
        cells.append(np.column_stack([x.ravel(), y.ravel(), np.full(x.size, stride)]))  # by rows
    grid = np.concatenate(cells).astype(np.float32)
    if len(grid) != len(rows):
        raise ValueError(f"{len(rows)} anchors do not fit an input of {input_shape}")
    centre = (rows[:, :2] + grid[:, :2]) * grid[:, 2:]  # no sigmoid, no +0.5
    size = np.exp(np.minimum(rows[:, 2:4], 30)) * grid[:, 2:]  # 30 keeps every area finite
    size[~np.isfinite(rows[:, 2:4])] = np.nan  # what was broken stays so
    return np.hstack([centre, size, rows[:, 4:]])


def select(decoded: Array, preset: Preset) -> Array:
    """Return the candidates, in anchor order, as rows [N, 7]: box, score, class, objectness."""
    candidates, broken, conf = [], 0, np.float32(preset.conf)
    for row in decoded:
        centre, size, objectness, classes = row[:2], row[2:4], row[4], row[5:]
        if objectness < conf:  # then no score can reach it; NaN goes on, and is counted
            continue
        if not np.isfinite(row).all():
            broken += 1
            continue
        best = classes.argmax()  # the first of equals
        for label in [best] if preset.labels == "best" else range(len(classes)):
            score = objectness * classes[label]
            value = score if preset.filter == "score" else objectness
            if value > conf or (value == conf and not preset.strict):
                box = [*(centre - size / 2), *(centre + size / 2)]
                candidates.append([*box, score, label, objectness])
    if broken == len(decoded):
        raise ValueError("every anchor holds NaN or infinity")
    return np.array(candidates, np.float32).reshape(-1, 7)


def iou(a: Array, b: Array) -> Any:
    """Return the intersection over union of two boxes, in their own precision."""
    width = min(a[2], b[2]) - max(a[0], b[0])
    height = min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:  # apart, or one is empty or inverted
        return 0.0
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return width * height / (areas - width * height)


def nms(
    boxes: Array, scores: Array, classes: Array, threshold: float, weights: Array | None = None
) -> list[list[int]]:
    """Group [N, 4] boxes, best group first. Hard NMS keeps the first of each: its leader."""
    if not 0 <= threshold <= 1:
        raise ValueError(f"the IoU threshold must be from 0 to 1, got {threshold}")
    finite = np.isfinite(boxes).all(axis=1) & np.isfinite(scores)  # the rest are left out
    finite &= weights is None or np.isfinite(weights)  # weighted NMS has them
    if (np.abs(boxes[finite]) > 1e18).any():  # such areas would overflow float32
        boxes = boxes.astype(np.float64)
    limit = boxes.dtype.type(threshold)  # rounded as an IoU is, so that 30/100 is not above 0.3
    free = sorted(np.flatnonzero(finite).tolist(), key=lambda i: (-scores[i], i))
    groups = []
    while free:
        leader, others = free[0], free[1:]
        group, free = [leader], []
        for other in others:
            if classes[other] == classes[leader] and iou(boxes[leader], boxes[other]) > limit:
                group.append(other)
            else:
                free.append(other)
        groups.append(group)
    return groups


def merge(boxes: Array, weights: Array) -> Array:
    """Return weighted NMS's box for one group: the mean of its [n, 4] boxes, the leader first."""
    total = weights.sum(dtype=np.float64)
    return np.asarray(weights.astype(np.float64) @ boxes / total if total > 0 else boxes[0])


def to_photo(boxes: Array, letterbox: Letterbox) -> Array:
    """Map [N, 4] boxes from the input's pixels to the photo's."""
    (left, top), (sx, sy) = letterbox.offset, letterbox.scale
    offset, scale = np.array([[left, top, left, top], [sx, sy, sx, sy]], np.float32)
    return np.asarray((boxes - offset) / scale)


def postprocess(decoded: Array, letterbox: Letterbox, preset: Preset) -> Array:
    """Return detections [K, 6], best first: a box in the photo's pixels, score and class."""
    candidates = select(decoded, preset)
    boxes, (scores, labels, objectness) = candidates[:, :4], candidates[:, 4:].T
    if preset.nms_space == "photo":
        boxes = to_photo(boxes, letterbox)
    measured = boxes + np.array([0, 0, 1, 1], np.float32) if preset.plus_one else boxes
    rows = []
    for group in nms(measured, scores, labels * 0 if preset.agnostic else labels, preset.iou):
        members = group if preset.merge == "weighted" else group[:1]
        box = merge(boxes[members], objectness[members])
        rows.append([*box, scores[group[0]], labels[group[0]]])
    found = np.array(rows, np.float32).reshape(-1, 6)
    if preset.nms_space == "input":
        found[:, :4] = to_photo(found[:, :4], letterbox)
    if preset.clip != "none":
        h, w = np.array(letterbox.image_shape) - (1 if preset.clip == "last-pixel" else 0)
        found[:, :4] = np.clip(found[:, :4], 0, [w, h, w, h])
    return found
