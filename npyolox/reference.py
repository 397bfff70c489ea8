"""YOLOX pre- and post-processing as plain code, to read and to reimplement step by step.

    tensor, letterbox = preprocess(rgb, input_shape, recipe)
    rows = flatten(network(tensor))  # A model exported by Megvii's code returns the rows directly.
    detections = postprocess(decode(rows, input_shape), letterbox, preset)

A recipe holds the pre-processing settings, and a preset holds the post-processing settings.
`npyolox.conventions` describes their fields. An anchor is one cell of an output map. It predicts
one box, in units of cells: tx, ty is the offset from the cell's top-left corner to the box's
centre, and tw, th is the logarithm of the box's size. Shapes are (height, width), boxes are x1, y1,
x2, y2, tensors are float32, and / is always floating-point division. The rest of npyolox is faster,
and is tested against this file.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npyolox.conventions.presets import Preset
from npyolox.conventions.recipes import NORMALIZATIONS, Recipe

Array = np.ndarray[Any, Any]
Shape = tuple[int, int]

MAX_LOG_SIZE = 30  # Capping tw and th at this value keeps every box area finite in float32.
MAX_FLOAT32_COORDINATE = 1e18  # Beyond this value, a box area could overflow float32.


class Letterbox(NamedTuple):
    """The position and scale of a photo within the network's input."""

    image_shape: Shape
    resized_shape: Shape
    scale: tuple[float, float]  # Input pixels per photo pixel, as (x, y).
    offset: tuple[int, int]  # The photo's top-left corner in the input, as (x, y).


def linear_taps(d: int, source: int, target: int, horizontal: bool) -> tuple[int, int, int, int]:
    """Return the indices and weights of the two source pixels (taps) that make one output pixel.

    `d` is the output pixel's index on one axis. `source` and `target` are the lengths of that axis
    before and after resizing. A weight of 2048 stands for 1.0.
    """
    # To match OpenCV, evaluate the whole expression in float64 and only then round it to float32.
    position = np.float32((d + 0.5) * (1 / (target / source)) - 0.5)
    index = int(np.floor(position))
    fraction = position - np.float32(index)
    if horizontal and (index < 0 or index >= source - 1):
        fraction = np.float32(0)  # OpenCV has no such rule at the top and bottom edges.
    first_index, second_index = np.clip([index, index + 1], 0, source - 1)
    first_weight = int(np.rint((np.float32(1) - fraction) * 2048))  # rint rounds halves to even.
    second_weight = int(np.rint(fraction * 2048))
    return first_index, second_index, first_weight, second_weight


def resize_linear(image: Array, shape: Shape) -> Array:
    """Resize a uint8 [H, W, 3] image with exactly the arithmetic of OpenCV's INTER_LINEAR."""
    image_height, image_width = image.shape[:2]
    height, width = shape
    # Each of the two passes multiplies by 2048 = 2**11. The shifts by 4, 16 and 2 bits undo that.
    pixels = image.astype(np.int32)
    x_pass = np.empty((image_height, width, 3), np.int32)
    for x in range(width):
        left, right, left_weight, right_weight = linear_taps(x, image_width, width, horizontal=True)
        x_pass[:, x] = (pixels[:, left] * left_weight + pixels[:, right] * right_weight) >> 4
    resized = np.empty((height, width, 3), np.uint8)
    for y in range(height):
        top, bottom, top_weight, bottom_weight = linear_taps(
            y, image_height, height, horizontal=False
        )
        total = ((x_pass[top] * top_weight) >> 16) + ((x_pass[bottom] * bottom_weight) >> 16)
        resized[y] = (total + 2) >> 2  # Adding 2 makes the shift round to the nearest value.
    return resized


def fit(image_shape: Shape, input_shape: Shape, recipe: Recipe) -> Letterbox:
    """Compute, in float64, the size and position of a photo within the input."""
    image_height, image_width = image_shape
    input_height, input_width = input_shape
    scale_x, scale_y = input_width / image_width, input_height / image_height
    if recipe.placement == "stretch":
        return Letterbox(image_shape, input_shape, (scale_x, scale_y), offset=(0, 0))
    scale = min(scale_x, scale_y)
    # Rounding down can leave the photo one pixel short of filling the input, as in Megvii's code.
    round_to_pixel = np.floor if recipe.rounding == "down" else np.rint
    height = max(int(round_to_pixel(image_height * scale)), 1)
    width = max(int(round_to_pixel(image_width * scale)), 1)
    offset = (0, 0)
    if recipe.placement == "center":
        offset = ((input_width - width) // 2, (input_height - height) // 2)
    return Letterbox(image_shape, (height, width), (scale, scale), offset)


def preprocess(
    rgb: Array, input_shape: Shape, recipe: Recipe, resize: Callable[..., Array] = resize_linear
) -> tuple[Array, Letterbox]:
    """Turn a uint8 [H, W, 3] photo into the [1, 3, height, width] input tensor.

    If `recipe.resize` is not opencv-linear, pass a function that implements it as `resize`.
    """
    if recipe.resize != "opencv-linear" and resize is resize_linear:
        raise ValueError(
            f"the reference has no {recipe.resize} filter; pass a function(image, shape) as resize="
        )
    letterbox = fit((rgb.shape[0], rgb.shape[1]), input_shape, recipe)
    height, width = letterbox.resized_shape
    left, top = letterbox.offset
    canvas = np.full((*input_shape, 3), recipe.pad_value, np.float32)
    canvas[top : top + height, left : left + width] = resize(rgb, (height, width))
    mean, std = np.array(NORMALIZATIONS[recipe.normalization], np.float32)  # For pixels in 0..255.
    planes = ((canvas - mean) / std).transpose(2, 0, 1)
    if recipe.channels == "bgr":
        planes = planes[::-1]
    return np.array([planes]), letterbox


def sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):  # If exp overflows to infinity, the result is the correct 0.
        return np.asarray(1 / (1 + np.exp(-x)))


def flatten(heads: Sequence[Array]) -> Array:
    """Join the raw [1, 5 + classes, h, w] maps, smallest stride first, into one row per anchor.

    A row holds tx, ty, tw, th, the objectness and the class probabilities. Within each map, cell
    (x, y) becomes row y * w + x.
    """
    rows = np.concatenate([head[0].reshape(head.shape[1], -1).T for head in heads])
    logits = rows[:, 4:]
    # A logit of +infinity is invalid. Mark it as NaN, or the sigmoid would turn it into 1.
    rows[:, 4:] = np.where(logits == np.inf, np.nan, sigmoid(logits))
    return rows


def decode(rows: Array, input_shape: Shape, strides: Sequence[int] = (8, 16, 32)) -> Array:
    """Replace tx, ty, tw, th in each row by centre x, centre y, width and height in input pixels.

    Skip this step for a model that already decodes its boxes.
    """
    height, width = input_shape
    levels = []
    for stride in strides:  # A partial cell at the right or bottom edge counts as a cell.
        x, y = np.meshgrid(np.arange(np.ceil(width / stride)), np.arange(np.ceil(height / stride)))
        levels.append(np.column_stack([x.ravel(), y.ravel(), np.full(x.size, stride)]))
    grid = np.concatenate(levels).astype(np.float32)
    if len(grid) != len(rows):
        raise ValueError(f"{len(rows)} anchors do not fit an input of {input_shape}")
    cell_positions, cell_strides = grid[:, :2], grid[:, 2:]
    offsets, log_sizes, probabilities = rows[:, :2], rows[:, 2:4], rows[:, 4:]
    centres = (offsets + cell_positions) * cell_strides  # YOLOX uses no sigmoid and no +0.5.
    sizes = np.exp(np.minimum(log_sizes, MAX_LOG_SIZE)) * cell_strides
    sizes[~np.isfinite(log_sizes)] = np.nan  # An infinite tw or th must not become a valid size.
    return np.hstack([centres, sizes, probabilities])


def select(decoded: Array, preset: Preset) -> Array:
    """Return the NMS candidates in anchor order. A row is the box, score, class and objectness."""
    conf = np.float32(preset.conf)
    candidates = []
    non_finite_count = 0
    for row in decoded:
        centre, size, objectness, class_probabilities = row[:2], row[2:4], row[4], row[5:]
        # A score is objectness * class probability, so a low objectness means only low scores.
        if objectness < conf:  # This is false for NaN, which the next check counts.
            continue
        if not np.isfinite(row).all():
            non_finite_count += 1
            continue
        best_class_id = class_probabilities.argmax()  # In a tie, this is the lowest class id.
        class_ids = [best_class_id] if preset.labels == "best" else range(len(class_probabilities))
        for class_id in class_ids:
            score = objectness * class_probabilities[class_id]
            compared_value = score if preset.filter == "score" else objectness
            if compared_value > conf or (compared_value == conf and not preset.strict):
                box = [*(centre - size / 2), *(centre + size / 2)]
                candidates.append([*box, score, class_id, objectness])
    if non_finite_count == len(decoded):
        raise ValueError("every anchor holds NaN or infinity")
    return np.array(candidates, np.float32).reshape(-1, 7)


def iou(a: Array, b: Array) -> Any:
    """Return the intersection over union of boxes `a` and `b`, in the boxes' float type."""
    a_x1, a_y1, a_x2, a_y2 = a[:4]
    b_x1, b_y1, b_x2, b_y2 = b[:4]
    overlap_width = min(a_x2, b_x2) - max(a_x1, b_x1)
    overlap_height = min(a_y2, b_y2) - max(a_y1, b_y1)
    if overlap_width <= 0 or overlap_height <= 0:  # This also covers empty and inverted boxes.
        return 0.0
    intersection = overlap_width * overlap_height
    area_sum = (a_x2 - a_x1) * (a_y2 - a_y1) + (b_x2 - b_x1) * (b_y2 - b_y1)
    return intersection / (area_sum - intersection)


def nms(
    boxes: Array, scores: Array, classes: Array, threshold: float, weights: Array | None = None
) -> list[list[int]]:
    """Run non-maximum suppression on [N, 4] boxes. Return groups of indices, highest score first.

    A group lists a kept box, called its leader, followed by the boxes that the leader suppresses.
    A box whose corners, score or weight are not finite is dropped. Weights have no other use here.
    """
    if not 0 <= threshold <= 1:
        raise ValueError(f"the IoU threshold must be from 0 to 1, got {threshold}")
    is_finite = np.isfinite(boxes).all(axis=1) & np.isfinite(scores)
    if weights is not None:
        is_finite &= np.isfinite(weights)
    if (np.abs(boxes[is_finite]) > MAX_FLOAT32_COORDINATE).any():
        boxes = boxes.astype(np.float64)
    # Round the threshold to the precision of the boxes, so that an IoU of 30/100 is not above 0.3.
    max_iou = boxes.dtype.type(threshold)
    remaining = sorted(np.flatnonzero(is_finite).tolist(), key=lambda i: (-scores[i], i))
    groups = []
    while remaining:
        leader = remaining.pop(0)
        suppressed = []
        unsuppressed = []
        for i in remaining:
            if classes[i] == classes[leader] and iou(boxes[leader], boxes[i]) > max_iou:
                suppressed.append(i)
            else:
                unsuppressed.append(i)
        groups.append([leader, *suppressed])
        remaining = unsuppressed
    return groups


def merge(boxes: Array, weights: Array) -> Array:
    """Return the weighted mean of a group's [N, 4] boxes, or the first box if all weights are 0."""
    total_weight = weights.sum(dtype=np.float64)
    if total_weight > 0:
        return np.asarray(weights.astype(np.float64) @ boxes / total_weight)
    return np.asarray(boxes[0])


def to_photo(boxes: Array, letterbox: Letterbox) -> Array:
    """Map [N, 4] boxes from input pixels to photo pixels."""
    left, top = letterbox.offset
    scale_x, scale_y = letterbox.scale
    offsets = np.array([left, top, left, top], np.float32)
    scales = np.array([scale_x, scale_y, scale_x, scale_y], np.float32)
    return np.asarray((boxes - offsets) / scales)


def postprocess(decoded: Array, letterbox: Letterbox, preset: Preset) -> Array:
    """Return the detections, highest score first, as [K, 6]: box in photo pixels, score, class."""
    candidates = select(decoded, preset)
    boxes = candidates[:, :4]
    scores, class_ids, objectness = candidates[:, 4:].T
    if preset.nms_space == "photo":
        boxes = to_photo(boxes, letterbox)
    # With plus_one, the IoU counts both end pixels, so a box from 0 to 10 is 11 pixels wide.
    nms_boxes = boxes + np.array([0, 0, 1, 1], np.float32) if preset.plus_one else boxes
    nms_classes = np.zeros_like(class_ids) if preset.agnostic else class_ids
    groups = nms(nms_boxes, scores, nms_classes, preset.iou)

    leaders = [group[0] for group in groups]
    kept_boxes = boxes[leaders]
    if preset.merge == "weighted":
        for i, group in enumerate(groups):
            kept_boxes[i] = merge(boxes[group], objectness[group])
    if preset.nms_space == "input":
        kept_boxes = to_photo(kept_boxes, letterbox)
    if preset.clip != "none":
        height, width = letterbox.image_shape
        max_x, max_y = (width - 1, height - 1) if preset.clip == "last-pixel" else (width, height)
        kept_boxes = np.clip(kept_boxes, 0, [max_x, max_y, max_x, max_y])
    return np.column_stack([kept_boxes, scores[leaders], class_ids[leaders]]).astype(np.float32)
