"""The written rules as scalar loops. It imports nothing from the package."""

import math


def sigmoid(x):
    return 1 / (1 + math.exp(-x)) if x > -700 else 0.0


def iou(a, b, plus=0):
    width = min(a[2], b[2]) - max(a[0], b[0]) + plus
    height = min(a[3], b[3]) - max(a[1], b[1]) + plus
    if width <= 0 or height <= 0:
        return 0.0
    areas = [(box[2] - box[0] + plus) * (box[3] - box[1] + plus) for box in (a, b)]
    return width * height / (sum(areas) - width * height)


def groups(boxes, scores, threshold, classes, plus=0):
    """Return each group as a list of indices with its leader first, the best group first."""
    free = sorted(range(len(boxes)), key=lambda index: (-scores[index], index))
    result = []
    while free:
        leader, rest, free = free[0], free[1:], []
        result.append([leader])
        for other in rest:
            rival = classes[other] == classes[leader]
            claimed = rival and iou(boxes[leader], boxes[other], plus) > threshold
            (result[-1] if claimed else free).append(other)
    return result


def merge(boxes, weights, group):
    total = sum(weights[index] for index in group)
    if total == 0:
        return list(boxes[group[0]])
    return [sum(boxes[i][corner] * weights[i] for i in group) / total for corner in range(4)]


def decode(maps, input_shape):
    """Yield (corners, objectness, class probabilities) for each anchor of one image."""
    for level in maps:
        stride = input_shape[0] / len(level[0])
        for row in range(len(level[0])):
            for column in range(len(level[0][0])):
                tx, ty, tw, th, *logits = (channel[row][column] for channel in level)
                x, y = (tx + column) * stride, (ty + row) * stride
                w, h = math.exp(tw) * stride, math.exp(th) * stride
                objectness, *classes = map(sigmoid, logits)
                yield [x - w / 2, y - h / 2, x + w / 2, y + h / 2], objectness, classes


def detect(maps, input_shape, preset, scale, photo_shape):
    """Return x1, y1, x2, y2, score, class, anchor for a photo that lay at the top left."""
    conf, threshold = {
        "classic": (0.5, 0.4),
        "megvii-onnx": (0.1, 0.45),
        "megvii-cpp": (0.3, 0.45),
    }.get(preset, (0.25, 0.45))
    demo = preset in ("megvii-onnx", "megvii-cpp")
    found = []
    for anchor, (box, objectness, classes) in enumerate(decode(maps, input_shape)):
        labels = range(len(classes)) if preset == "megvii-cpp" else [classes.index(max(classes))]
        for label in labels:
            score = objectness * classes[label]
            value = objectness if preset == "classic" else score
            if value > conf or (value == conf and not demo):
                found.append(([corner / scale for corner in box], score, label, objectness, anchor))
    if not found:
        return []
    boxes, scores, labels, weights, anchors = zip(*found, strict=True)
    rows = []
    rivals = [0] * len(found) if demo else labels
    for group in groups(boxes, scores, threshold, rivals, plus=preset == "megvii-onnx"):
        leader = group[0]
        box = merge(boxes, weights, group) if preset in ("default", "classic") else boxes[leader]
        if preset in ("default", "megvii-cpp"):
            limits = [side - (preset == "megvii-cpp") for side in photo_shape[::-1]] * 2
            box = [min(max(corner, 0), limit) for corner, limit in zip(box, limits, strict=True)]
        rows.append([*box, scores[leader], labels[leader], anchors[leader]])
    return rows
