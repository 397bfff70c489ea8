"""An independent port of YOLOX's pre- and post-processing, in which faults can be planted.

A port is someone else's implementation of the steps around the network. The tests of
``npyolox compare`` plant a fault in this port, and check that the report names that fault.
``benchmarks/trial_ports`` does the same on many photos. The port is written with OpenCV and
imports nothing from npyolox, so that the two cannot share a bug.

Without faults, the port follows the `megvii` recipe (pre-processing rules) or, on request, the
`centered` recipe. Its post-processing follows the `megvii` preset.
"""

import csv
from typing import NamedTuple

import cv2
import numpy as np
import onnxruntime
from PIL import ExifTags, Image

# The faults that can be planted. Each name is the id of the cause that `compare` should report.
FAULTS = (
    # Faults in pre-processing:
    "channel-order",  # red and blue are swapped
    "normalization",  # the pixels are divided by 255, whatever the recipe says
    "pad-position",  # the photo is centred instead of placed at the top left, or the reverse
    "pad-value",  # the padding is black
    "stretch",  # the photo is stretched to fill the input, without padding
    "resize-filter",  # the photo is resized with one of WRONG_RESIZE_FILTERS
    "exif",  # the EXIF orientation is ignored
    "pad-per-channel",  # only the first channel is padded with grey
    # Faults after the network:
    "missing-sigmoid",  # logits are used as probabilities
    "double-sigmoid",  # the sigmoid is applied to probabilities
    "grid-swap",  # the x and y of each grid cell are swapped
    "half-cell-offset",  # 0.5 is added to each grid cell
    "objectness-threshold",  # the confidence threshold is applied to objectness, not to the score
    "score-without-objectness",  # the score is the class probability alone
    "multi-label",  # an anchor proposes every class that passes the threshold, not only its best
    "agnostic-nms",  # boxes of different classes suppress each other
    "plus-one-iou",  # IoU adds one pixel to every width and height
    "xyxy-as-ltwh",  # NMS is given corners where it expects left, top, width and height
    "merge-mode",  # each kept box is averaged with the boxes that it suppresses
    "no-unletterbox",  # the boxes stay in input pixels
    "conf-threshold",  # the confidence threshold is 0.4
    "iou-threshold",  # the IoU threshold is 0.6
    "class-offset",  # the class ids start at 1
    "rect-truncation",  # the boxes are truncated to integers before NMS
    "sqrt-score",  # the score is the square root of the correct score
    "wrong-input-size",  # the boxes are mapped back as if the input size were 320
    "wrong-classes",  # the class ids are shuffled
    "clip",  # the boxes are clipped to the photo
    "xy-swap",  # the boxes are written as y1, x1, y2, x2
    "max-detections",  # only the five best detections are kept
    "quantized-output",  # a flat output is stored in 8 bits that cover only the range 0..1
)
# More faults that can be planted. Attributes of `OpenCvPort` select among the variants of a fault.
MORE_FAULTS = (
    "limited-range",  # the photo's values are squeezed into 16..235, or expanded from that range
    "color-matrix",  # the photo is encoded as YUV with one standard and decoded with another
    "missing-level",  # the anchors of one stride are never decoded
    "stride-order",  # the grid is built for the strides 32, 16, 8
    "scale-side",  # the boxes are mapped back with the scale of the wrong side of the photo
)
WRONG_RESIZE_FILTERS = (cv2.INTER_NEAREST, cv2.INTER_AREA, cv2.INTER_CUBIC)
WRONG_RANGES = ("squeezed", "expanded")
WRONG_COLOUR_STANDARDS = (("bt601", "bt709"), ("bt709", "bt601"))  # for encoding, for decoding
WRONG_SCALES = ("max", "width", "height")  # the correct scale is the smaller of the two sides'

# Limited-range video stores black as 16 and white as 235.
LIMITED_BLACK = 16
LIMITED_WHITE = 235
# The weights of blue, green and red in the luma (Y) of each standard.
LUMA_WEIGHTS = {"bt601": (0.114, 0.587, 0.299), "bt709": (0.0722, 0.7152, 0.2126)}

STRIDES = (8, 16, 32)
IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]

# The columns of the network's prediction for one anchor.
CENTRE_OFFSET = slice(0, 2)
LOG_SIZE = slice(2, 4)
OBJECTNESS = 4
CLASS_PROBABILITIES = slice(5, None)
OBJECTNESS_AND_CLASSES = slice(4, None)

# The columns of a detection: x1, y1, x2, y2, score and class id.
BOX = slice(0, 4)
SCORE = 4
CLASS_ID = 5
ANCHOR = 6  # an extra column, which only `OpenCvPort.detect_with_anchors` and its helpers have


class Placement(NamedTuple):
    """Where the photo lies in the network's input. Each field is an array of x and y."""

    scale: np.ndarray  # input pixels per photo pixel
    offset: np.ndarray  # the padding on the left and at the top, in input pixels
    photo_size: np.ndarray  # in photo pixels


class Candidates(NamedTuple):
    """The N boxes that passed the confidence threshold, before NMS."""

    ltwh: np.ndarray  # [N, 4]: left, top, width and height, in input pixels
    scores: np.ndarray
    class_ids: np.ndarray
    objectness: np.ndarray
    anchors: np.ndarray  # the index of each box's row in the network's predictions


class OpenCvPort:
    """Detects objects in a photo, correctly or with planted faults.

    Args:
        model: The path or the bytes of an ONNX model with a square input. It has either one flat
            output of probabilities, or one raw head of logits for each stride.
        centered: Whether to follow the `centered` recipe instead of `megvii`.
        decoder: A function to call in place of `cv2.imread`.
    """

    def __init__(self, model, centered=False, decoder=None):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(model, options)
        self.input_size = self.session.get_inputs()[0].shape[2]
        self.has_raw_heads = len(self.session.get_outputs()) > 1
        self.uses_centered_recipe = centered
        self.decoder = decoder or cv2.imread
        self.wrong_resize_filter = WRONG_RESIZE_FILTERS[0]  # used by the fault "resize-filter"
        self.wrong_range = WRONG_RANGES[0]  # used by "limited-range"
        self.wrong_colour_standards = WRONG_COLOUR_STANDARDS[0]  # used by "color-matrix"
        self.missing_stride = STRIDES[-1]  # used by "missing-level"
        self.wrong_scale = WRONG_SCALES[0]  # used by "scale-side"

    def __call__(self, path, faults=(), conf=0.25, iou=0.45):
        """Return a dict of the ``input`` tensor, the network's ``outputs`` and the ``detections``.

        The detections are ``[N, 6]`` rows of x1, y1, x2, y2, score and class id, in photo pixels.
        """
        stages = self.detect_with_anchors(path, faults, conf, iou)
        stages["detections"] = stages["detections"][:, :ANCHOR].copy()
        return stages

    def detect_with_anchors(self, path, faults=(), conf=0.25, iou=0.45):
        """Return the same as a call, with each detection's anchor index as a seventh column."""
        if "conf-threshold" in faults:
            conf = 0.4
        if "iou-threshold" in faults:
            iou = 0.6
        tensor, placement = self._preprocess(path, faults)
        outputs = self._run_network(tensor, faults)
        predictions = self._to_probability_rows(outputs, faults)
        candidates = select_candidates(
            predictions, self._decode_boxes(predictions, faults), conf, faults
        )
        detections = run_nms_with_anchors(candidates, iou, faults)
        detections[:, BOX] = self._map_to_photo(detections[:, BOX], placement, faults)
        detections = plant_reporting_faults(detections, faults)
        return {"input": tensor, "outputs": outputs, "detections": detections}

    def _preprocess(self, path, faults):
        """Return the ``[1, 3, H, W]`` input tensor for a photo, and the photo's `Placement`."""
        photo = self._read_photo(path, faults)
        photo_height, photo_width = photo.shape[:2]
        photo_size = np.array([photo_width, photo_height])
        scale = self.input_size / photo_size
        if "stretch" in faults:
            width = height = self.input_size
        else:
            scale[:] = scale.min()
            width, height = (photo_size * scale).astype(int).tolist()
        padded, offset = self._pad(self._resize(photo, width, height, faults), faults)
        normalized = self._normalize(padded, faults)
        tensor = normalized.transpose(2, 0, 1)[None].astype(np.float32, order="C")
        return tensor, Placement(scale, offset, photo_size)

    def _read_photo(self, path, faults):
        flags = cv2.IMREAD_COLOR
        if "exif" in faults:
            flags |= cv2.IMREAD_IGNORE_ORIENTATION
        bgr = self.decoder(str(path), flags)
        if "color-matrix" in faults:
            bgr = convert_through_yuv(bgr, *self.wrong_colour_standards)
        if "limited-range" in faults:
            bgr = change_range(bgr, self.wrong_range)
        use_rgb = self.uses_centered_recipe
        if "channel-order" in faults:
            use_rgb = not use_rgb
        return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB) if use_rgb else bgr

    def _resize(self, photo, width, height, faults):
        if "resize-filter" in faults:
            return cv2.resize(photo, (width, height), interpolation=self.wrong_resize_filter)
        if self.uses_centered_recipe:
            return np.asarray(Image.fromarray(photo).resize((width, height), Image.BICUBIC))
        return cv2.resize(photo, (width, height))

    def _pad(self, resized, faults):
        """Return the image padded to the input size, and the padding on its left and top."""
        height, width = resized.shape[:2]
        should_centre = self.uses_centered_recipe
        if "pad-position" in faults:
            should_centre = not should_centre
        left = (self.input_size - width) // 2 if should_centre else 0
        top = (self.input_size - height) // 2 if should_centre else 0
        right = self.input_size - width - left
        bottom = self.input_size - height - top

        grey = 128 if self.uses_centered_recipe else 114
        if "pad-value" in faults:
            grey = 0
        # Given a single number, OpenCV fills the first channel with it and the others with 0.
        colour = grey if "pad-per-channel" in faults else [grey, grey, grey]
        padded = cv2.copyMakeBorder(
            resized, top, bottom, left, right, cv2.BORDER_CONSTANT, value=colour
        )
        return padded, np.array([left, top])

    def _normalize(self, pixels, faults):
        if "normalization" in faults:
            return pixels / 255
        if self.uses_centered_recipe:
            return (pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD
        return pixels

    def _run_network(self, tensor, faults):
        outputs = self.session.run(None, {self.session.get_inputs()[0].name: tensor})
        if "quantized-output" in faults and not self.has_raw_heads:
            return [np.rint(output * 256).clip(0, 255) / np.float32(256) for output in outputs]
        return outputs

    def _to_probability_rows(self, outputs, faults):
        """Return ``[anchors, 5 + classes]`` predictions, with the sigmoid applied to the scores."""
        if self.has_raw_heads:
            rows = np.concatenate([head[0].reshape(head.shape[1], -1).T for head in outputs])
        else:
            rows = outputs[0][0].copy()
        if self.has_raw_heads and "missing-sigmoid" not in faults:
            rows[:, OBJECTNESS_AND_CLASSES] = sigmoid(rows[:, OBJECTNESS_AND_CLASSES])
        if "double-sigmoid" in faults:
            rows[:, OBJECTNESS_AND_CLASSES] = sigmoid(rows[:, OBJECTNESS_AND_CLASSES])
        if "missing-level" in faults:
            is_missing = list_anchor_strides(self.input_size) == self.missing_stride
            rows[is_missing, OBJECTNESS_AND_CLASSES] = 0
        return rows

    def _decode_boxes(self, predictions, faults):
        """Return the left, top, width and height of every anchor's box, in input pixels."""
        cells = []
        strides = []
        level_strides = STRIDES[::-1] if "stride-order" in faults else STRIDES
        for stride in level_strides:
            for y in range(self.input_size // stride):
                for x in range(self.input_size // stride):
                    cells.append([y, x] if "grid-swap" in faults else [x, y])
                    strides.append([stride])

        centres_in_cells = predictions[:, CENTRE_OFFSET] + np.array(cells)
        if "half-cell-offset" in faults:
            centres_in_cells += 0.5
        centres = centres_in_cells * strides
        sizes = np.exp(predictions[:, LOG_SIZE]) * strides
        ltwh = np.hstack([centres - sizes / 2, sizes])
        return np.trunc(ltwh) if "rect-truncation" in faults else ltwh

    def _map_to_photo(self, boxes, placement, faults):
        """Convert ``[N, 4]`` corners from input pixels to photo pixels."""
        scale = placement.scale
        if "scale-side" in faults:
            width_scale, height_scale = self.input_size / placement.photo_size
            scales = {
                "max": max(width_scale, height_scale),
                "width": width_scale,
                "height": height_scale,
            }
            scale = np.full(2, scales[self.wrong_scale])
        if "no-unletterbox" not in faults:
            boxes = (boxes - np.tile(placement.offset, 2)) / np.tile(scale, 2)
        if "wrong-input-size" in faults:
            boxes = boxes * (self.input_size / 320)
        if "clip" in faults:
            boxes = boxes.clip(0, np.tile(placement.photo_size, 2))
        return boxes


def list_anchor_strides(input_size):
    """Return the stride of every anchor, in the order of the network's predictions."""
    anchor_counts = [(input_size // stride) ** 2 for stride in STRIDES]
    return np.repeat(STRIDES, anchor_counts)


def round_to_uint8(pixels):
    return np.rint(pixels).clip(0, 255).astype(np.uint8)


def change_range(pixels, wrong_range):
    """Squeeze 0..255 into 16..235, or expand 16..235 to 0..255. See `WRONG_RANGES`."""
    gain = (LIMITED_WHITE - LIMITED_BLACK) / 255
    if wrong_range == "squeezed":
        return round_to_uint8(pixels * gain + LIMITED_BLACK)
    return round_to_uint8((pixels.astype(float) - LIMITED_BLACK) / gain)


def make_yuv_matrix(standard):
    """Return the 3x3 matrix that converts BGR to YUV under a key of `LUMA_WEIGHTS`."""
    luma = np.array(LUMA_WEIGHTS[standard])
    blue_weight, _, red_weight = luma
    blue_difference = ([1, 0, 0] - luma) / (2 * (1 - blue_weight))
    red_difference = ([0, 0, 1] - luma) / (2 * (1 - red_weight))
    return np.array([luma, blue_difference, red_difference])


def convert_through_yuv(bgr, encoding_standard, decoding_standard):
    """Convert a photo to YUV and back. The YUV values are neither rounded nor subsampled."""
    encode = make_yuv_matrix(encoding_standard)
    decode = np.linalg.inv(make_yuv_matrix(decoding_standard))
    return round_to_uint8(bgr @ (decode @ encode).T)


def sigmoid(logits):
    # The lower limit keeps the exponential from overflowing float32.
    return 1 / (1 + np.exp(-logits.clip(min=-80)))


def select_candidates(predictions, ltwh, conf, faults):
    """Score every anchor, and return the `Candidates` that pass the confidence threshold."""
    objectness = predictions[:, OBJECTNESS]
    scores = predictions[:, CLASS_PROBABILITIES]
    if "score-without-objectness" not in faults:
        scores = scores * objectness[:, None]
    if "sqrt-score" in faults:
        scores = np.sqrt(scores.clip(min=0))

    if "multi-label" in faults:
        anchors, class_ids = np.nonzero(scores >= conf)
    else:
        confidence = objectness if "objectness-threshold" in faults else scores.max(axis=1)
        anchors = np.flatnonzero(confidence >= conf)
        class_ids = scores[anchors].argmax(axis=1)
    return Candidates(
        ltwh[anchors], scores[anchors, class_ids], class_ids, objectness[anchors], anchors
    )


def run_nms(candidates, iou_threshold, faults):
    """Run OpenCV's NMS on each class, and return ``[N, 6]`` detections in input pixels."""
    return run_nms_with_anchors(candidates, iou_threshold, faults)[:, :ANCHOR]


def run_nms_with_anchors(candidates, iou_threshold, faults):
    """Return the same as `run_nms`, with each detection's anchor index as a seventh column."""
    ltwh, scores, class_ids, objectness, anchors = candidates
    xyxy = np.hstack([ltwh[:, :2], ltwh[:, :2] + ltwh[:, 2:]])
    nms_boxes = xyxy if "xyxy-as-ltwh" in faults else ltwh
    if "plus-one-iou" in faults:
        nms_boxes = nms_boxes + np.array([0, 0, 1, 1])
    group_ids = np.zeros_like(class_ids) if "agnostic-nms" in faults else class_ids

    detections = []
    for group_id in np.unique(group_ids):
        members = np.flatnonzero(group_ids == group_id)
        kept_positions = cv2.dnn.NMSBoxes(
            nms_boxes[members].tolist(), scores[members].tolist(), 0, iou_threshold
        )
        is_unmerged = np.ones(len(members), bool)
        for position in kept_positions:
            kept = members[position]
            box = xyxy[kept]
            if "merge-mode" in faults and objectness[kept] > 0:
                # Average the kept box with the boxes that it suppresses, weighted by objectness.
                ious = compute_ious(nms_boxes[kept], nms_boxes[members])
                should_merge = is_unmerged & (ious > iou_threshold)
                is_unmerged &= ~should_merge
                merged = members[should_merge]
                weights = objectness[merged].astype(float)
                box = weights @ xyxy[merged] / weights.sum()
            detections.append([*box, scores[kept], class_ids[kept], anchors[kept]])
    return np.array(detections, float).reshape(-1, 7)


def compute_ious(box, other_boxes):
    """Return the IoU of one box with each of ``[N, 4]`` others, all as left, top, width, height."""
    corner, size = box[:2], box[2:]
    other_corners, other_sizes = other_boxes[:, :2], other_boxes[:, 2:]
    overlap_start = np.maximum(corner, other_corners)
    overlap_end = np.minimum(corner + size, other_corners + other_sizes)
    intersections = (overlap_end - overlap_start).clip(min=0).prod(axis=1)
    return intersections / (size.prod() + other_sizes.prod(axis=1) - intersections)


def plant_reporting_faults(detections, faults):
    """Apply the faults that change only how the finished detections are reported."""
    if "xy-swap" in faults:
        x1, y1, x2, y2 = detections[:, BOX].T
        detections[:, BOX] = np.column_stack([y1, x1, y2, x2])
    if "wrong-classes" in faults:
        # This is a fixed permutation of COCO's 80 class ids.
        detections[:, CLASS_ID] = (detections[:, CLASS_ID] * 7 + 3) % 80
    if "class-offset" in faults:
        detections[:, CLASS_ID] += 1
    if "max-detections" in faults:
        best_first = np.argsort(-detections[:, SCORE], kind="stable")
        return detections[best_first[:5]]
    return detections


def detections_differ(first, second, box_tolerance=0.5, score_tolerance=0.002):
    """Return whether two sets of ``[N, 6]`` detections differ by more than rounding explains.

    The order of the rows is ignored, and ``box_tolerance`` is in pixels. Both default tolerances
    are chosen, not measured.
    """
    if len(first) != len(second):
        return True
    tolerances = np.zeros(6)  # the class ids must be equal
    tolerances[BOX] = box_tolerance
    tolerances[SCORE] = score_tolerance
    for detection in first:
        is_match = (abs(second - detection) <= tolerances).all(axis=1)
        if not is_match.any():
            return True
    return False


def save_with_exif_rotation(picture, target):
    """Save a Pillow image rotated, with the EXIF orientation that makes it upright again.

    Returns the path ``target``. The fault "exif" only has an effect on such a file.
    """
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # tells a viewer to rotate 90 degrees clockwise
    picture.transpose(Image.Transpose.ROTATE_90).save(target, exif=exif, quality=95)
    return target


def write_detections_csv(path, detections_by_photo):
    """Write a CSV file for `compare`, from a dict of photo names to ``[N, 6]`` detections."""
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["source", "x1", "y1", "x2", "y2", "confidence", "class_id"])
        for photo_name, detections in detections_by_photo.items():
            for detection in detections.round(5).tolist():
                writer.writerow([photo_name, *detection])
