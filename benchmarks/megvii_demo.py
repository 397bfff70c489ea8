"""One photo through Megvii's own functions, with the imports and steps of their ONNX demo."""

import sys

import cv2
import numpy as np
import onnxruntime
from yolox.data.data_augment import preproc
from yolox.data.datasets import COCO_CLASSES
from yolox.utils import demo_postprocess, multiclass_nms, vis


def detect(session: onnxruntime.InferenceSession, bgr: np.ndarray, conf: float = 0.1) -> np.ndarray:
    """Return ``[N, 6]`` rows in the photo's pixels."""
    shape = session.get_inputs()[0].shape[2:]
    tensor, scale = preproc(bgr, shape)
    (rows,) = demo_postprocess(session.run(None, {"images": tensor[None]})[0], shape)
    half = rows[:, 2:4] / 2
    corners = np.hstack([rows[:, :2] - half, rows[:, :2] + half]) / scale
    found = multiclass_nms(corners, rows[:, 4:5] * rows[:, 5:], 0.45, conf)
    return np.empty((0, 6)) if found is None else found


if __name__ == "__main__":
    model, source, target = sys.argv[1:]
    photo = cv2.imread(source)
    found = detect(onnxruntime.InferenceSession(model), photo)
    cv2.imwrite(target, vis(photo, found[:, :4], found[:, 4], found[:, 5], 0.3, COCO_CLASSES))
