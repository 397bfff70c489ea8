"""Every stage of one model on one photo, as cases."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from npyolox import reference
from npyolox._base.arrays import Array, as_floats
from npyolox.model.pipeline import Pipeline
from npyolox.photos.images import ImageLike, load_image
from npyolox.stages.heads import Heads, arrange_heads, first_image_rows
from npyolox.validate.kit.case import Case, layout_settings, numbered, reference_input

_RULE = "a real model on a picture"


def model_cases(pipeline: Pipeline, image: ImageLike, name: str) -> Iterator[Case]:
    """Yield the cases. The outputs are whole, as any program that runs the model gets them."""
    info, preset, pixels = pipeline.info, pipeline.preset, load_image(image)
    tensor, letterbox = reference_input(pixels, info.input_shape, info.recipe)
    height, width = shape = pipeline.input_shape_for(pixels)
    if pipeline.rect:  # the same photo, with less padding around it
        offset = pipeline.letterbox_for(pixels).offset
        left, top = np.subtract(letterbox.offset, offset)
        tensor = tensor[..., top : top + height, left : left + width]
        letterbox = letterbox._replace(offset=offset)

    outputs = pipeline.infer(tensor)
    decoded = _decoded_rows(arrange_heads(outputs, shape, info.layout))
    if pipeline.classes is not None:
        decoded = _only_classes(decoded, pipeline.classes, preset.labels == "best")
    candidates = reference.select(decoded, preset)[:, :6]
    found = reference.postprocess(decoded, letterbox, preset)
    if pipeline.max_per_class:
        ranks = [(found[:row, 5] == own).sum() for row, own in enumerate(found[:, 5])]
        found = found[np.less(ranks, pipeline.max_per_class)]
    found = found[: pipeline.max_det]

    recipe = {"recipe": asdict(info.recipe), "scaled_for": info.input_shape}
    rules = {
        "layout": layout_settings(info.layout),
        "preset": asdict(preset),
        "classes": pipeline.classes,
    }
    given = {"image": pixels, "input_shape": np.array(shape)}
    yield Case(f"preprocess-{name}", "preprocess", _RULE, given, {"tensor": tensor}, recipe)

    file = Path(pipeline.model.file.name).name
    shipped = {file: pipeline.model.file.data} if name == "shapes" else {}
    given = {"tensor": tensor}
    yield Case(
        f"inference-{name}", "inference", _RULE, given, numbered(outputs), {"model": file}, shipped
    )

    sizes = {"input_shape": np.array(shape), "image_shape": np.array(letterbox.image_shape)}
    given = {**numbered(outputs), **sizes}
    yield Case(f"candidates-{name}", "candidates", _RULE, given, {"detections": candidates}, rules)
    settings = {**rules, **recipe, "max_det": pipeline.max_det}
    settings |= {"max_per_class": pipeline.max_per_class} if pipeline.max_per_class else {}
    yield Case(f"postprocess-{name}", "postprocess", _RULE, given, {"detections": found}, settings)


def _decoded_rows(heads: Heads) -> Array:
    """Bring any layout to the ``[A, 5+C]`` rows that `reference.decode` returns."""
    rows, coding = as_floats("outputs", first_image_rows(heads)), heads.layout.boxes
    if not len(rows):  # its own NMS has left nothing, which is one row that cannot pass
        return np.array([[0, 0, 0, 0, -1, 1]], np.float32)
    if not heads.layout.activated:
        rows = reference.flatten([rows.T[None]])
    if heads.layout.root:
        rows[:, 4:] **= 0.5
    if coding == "offsets":
        return reference.decode(rows, heads.input_shape, heads.strides)
    if coding == "normalized":
        rows[:, :4] *= heads.input_shape[::-1] * 2
    if coding == "xyxy":
        rows[:, :4] = np.hstack([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]])
    return rows


def _only_classes(decoded: Array, wanted: list[int], best_only: bool) -> Array:
    """Leave out what would propose another class."""
    unwanted = ~np.isin(np.arange(decoded.shape[1] - 5), wanted)
    rows = decoded.copy()
    if best_only:
        rows[unwanted[rows[:, 5:].argmax(1)], 4] = -1
    else:
        rows[:, 5:][:, unwanted] = -1
    return rows
