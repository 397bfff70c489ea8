"""The causes that a report can name. `faults` says how they are replayed.

Two are found without a replay: ``stale-output`` and ``low-precision``.
"""

# Each id has the stage in which the mistake is made, and the fix. If two causes explain a port
# equally well, the earlier one is named. Causes with a free parameter are therefore near the end.
CAUSES = {
    "normalization": ("input", "scale the input as the model was trained: {recipe.normalization}"),
    "channel-order": ("input", "feed the channels as {recipe.channels}"),
    "exif": ("input", "rotate the photo upright by its EXIF orientation first"),
    "pad-position": ("input", "place the photo at the {recipe.placement}, and map back from there"),
    "stretch": ("input", "fit the photo as the recipe does: {recipe.placement}"),
    "pad-value": ("input", "pad with {recipe.pad_value}, before normalising"),
    "pad-per-channel": (
        "input",
        "pad all three channels with {recipe.pad_value}; OpenCV needs three numbers for that",
    ),
    "limited-range": ("input", "convert YUV to RGB in the source's range, so that RGB is 0..255"),
    "color-matrix": ("input", "convert YUV to RGB with the source's matrix, BT.601 or BT.709"),
    "resize-filter": ("input", "resize with {recipe.resize}"),
    "size-rounding": (
        "input",
        "resize to whole pixels, rounded {recipe.rounding}, with {recipe.resize}",
    ),
    "tensor-layout": ("input", "write the tensor plane by plane (CHW)"),
    "missing-sigmoid": ("outputs", "apply the sigmoid to objectness and classes"),
    "double-sigmoid": ("outputs", "apply the sigmoid once only: see `npyolox inspect`"),
    "quantized-output": (
        "outputs",
        "leave the outputs in float, or give boxes and scores each a scale that covers their range",
    ),
    "output-layout": (
        "outputs",
        "read the outputs in the model's own order, or say --form transposed=true if you do",
    ),
    "output-shift": ("outputs", "check the buffer's offset, and the zero point of dequantising"),
    "stale-output": ("outputs", "wait for the inference and its copy to end before reading"),
    "grid-swap": ("detections", "add the column to tx and the row to ty; anchors go row by row"),
    "stride-order": ("detections", "build the grid with the finest stride first: 8, 16, 32"),
    "missing-level": ("detections", "decode the anchors of every stride"),
    "half-cell-offset": ("detections", "use centre = (t + cell) * stride, with no 0.5"),
    "no-unletterbox": ("detections", "map boxes back by (box - offset) / scale"),
    "scale-side": ("detections", "use scale = min(input width / width, input height / height)"),
    "wrong-input-size": ("detections", "take the grid and the scale from the model's input size"),
    "score-without-objectness": ("detections", "score by objectness x class probability"),
    "sqrt-score": ("detections", "score by objectness x class probability, with no square root"),
    "objectness-threshold": ("detections", "compare the {preset.filter} with the threshold"),
    "agnostic-nms": ("detections", "set class-agnostic NMS to {preset.agnostic}"),
    "multi-label": ("detections", "let an anchor propose {preset.labels} of its classes"),
    "plus-one-iou": ("detections", "set the +1 in IoU's widths and heights to {preset.plus_one}"),
    "merge-mode": ("detections", "use {preset.merge} NMS; weights are objectness"),
    "xyxy-as-ltwh": (
        "detections",
        "convert between corners and left, top, width, height; OpenCV's NMS takes the latter",
    ),
    "xy-swap": ("detections", "write x before y, or state the order with --form columns=..."),
    "class-offset": ("detections", "number classes from 0, and run NMS on each class by itself"),
    "clip": ("detections", "set clipping to {preset.clip}"),
    "rect-truncation": ("detections", "keep boxes in floats, as cv::Rect2f does, to the very end"),
    "wrong-classes": ("detections", "check the order of the labels, and where the classes start"),
    "conf-threshold": ("detections", "use a confidence threshold of {preset.conf}"),
    "max-detections": ("detections", "keep every box, or give compare the same --max-det"),
    "iou-threshold": ("detections", "use an NMS threshold of {preset.iou}"),
    "low-precision": (
        "outputs",
        "run the network, or its most sensitive layers, in fp16 or float32",
    ),
}
RANK = {cause: rank for rank, cause in enumerate(CAUSES)}
