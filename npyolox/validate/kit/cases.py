"""The standard cases. `npyolox.reference` computes what they expect, but for reading files."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from npyolox import reference
from npyolox._base.arrays import Array, Shape, as_floats
from npyolox.conventions.layouts import LAYOUTS
from npyolox.conventions.presets import PRESETS
from npyolox.conventions.recipes import RECIPES
from npyolox.deploy.detector import Detector
from npyolox.photos.images import load_image
from npyolox.scenes import make_scene
from npyolox.validate.kit.case import (
    Arrays,
    Case,
    layout_settings,
    make_case,
    numbered,
    reference_input,
)
from npyolox.validate.kit.model_cases import model_cases
from npyolox.validate.kit.nms_edge_cases import NMS_EDGE_CASES, NmsInput

_WIDE = (64, 96)
_SURE = [0.5, 0.5, 0, 0, 9, 9, -9, -9]  # an anchor that holds an object of class 0


def standard_cases() -> Iterator[Case]:
    """Yield every edge of the rules, crowded and non-square scenes, and the embedded model."""
    yield from _load_cases()
    yield from _letterbox_cases()
    x = np.array([-np.inf, -1000, -89, -17, -1, 0, 1e-4, 1, 17, 89, 1000], np.float32)
    yield make_case(
        "sigmoid", "extremes", "no overflow", {"x": x}, lambda: {"y": reference.sigmoid(x)}
    )
    yield from _nms_cases()
    yield from _decode_cases()
    yield from _postprocess_cases()
    yield from model_cases(
        Detector("shapes").pipeline, make_scene(1, (240, 320), 12).image, "shapes"
    )


def _load_cases() -> Iterator[Case]:
    def saved(picture: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
        picture.save(buffer := io.BytesIO(), kind, **options)
        return buffer.getvalue()

    def loaded(data: bytes) -> Arrays:
        return {"image": load_image(data)}

    pixels = make_scene(3, (24, 40)).image
    picture, grey = Image.fromarray(pixels), pixels[..., 1]
    alpha = np.broadcast_to(np.linspace(0, 255, 40).astype(np.uint8), grey.shape)
    over_white, deep = "transparent pixels lie over white", "deep grey is scaled to 8 bits"
    files = {
        "grey.png": ("grey fills all three channels", saved(Image.fromarray(grey))),
        "16-bit.png": (deep, saved(Image.fromarray(grey.astype(np.uint16) * 257))),
        "float.tif": (deep, saved(Image.fromarray(grey / np.float32(255)), "TIFF")),
        "cmyk.tif": ("CMYK becomes RGB", saved(picture.convert("CMYK"), "TIFF")),
        "rgba.png": (over_white, saved(Image.fromarray(np.dstack([pixels, alpha])))),
        "la.png": (over_white, saved(Image.fromarray(np.dstack([grey, alpha])))),
        "palette.png": (over_white, saved(picture.quantize(8), transparency=0)),
        "wrong-suffix.jpg": ("the content decides the format", saved(picture)),
        "truncated.png": ("a damaged file is an error", saved(picture)[:200]),
        "empty.jpg": ("a damaged file is an error", b""),
        "text.jpg": ("a damaged file is an error", b"not a picture\n"),
    }
    for orientation in range(2, 9):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        files[f"exif-{orientation}.png"] = "a photo is turned upright", saved(picture, exif=exif)
    for name, (rule, data) in files.items():
        case = make_case("load", name.partition(".")[0], rule, {}, functools.partial(loaded, data))
        case.files = {name: data}
        yield case


def _letterbox_cases() -> Iterator[Case]:
    recipes = {**RECIPES, "stretch": RECIPES.resolve("megvii,placement=stretch")}

    def resizing(name: str, rule: str, size: Shape, shape: Shape, recipe: str) -> Case:
        # Noise, because smooth pictures hide a wrong filter.
        image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        return make_case(
            "preprocess",
            f"{recipe}-{name}",
            rule,
            {"image": image, "input_shape": shape},
            lambda: {"tensor": reference_input(image, shape, recipes[recipe])[0]},
            recipe=asdict(recipes[recipe]),
        )

    def mapping(size: Shape, shape: Shape, recipe: str) -> Case:
        letterbox = reference.fit(size, shape, recipes[recipe])
        true_box = np.array([[320, 180, 960, 540]])
        boxes = (true_box * (letterbox.scale * 2) + letterbox.offset * 2).astype(np.float32)
        return make_case(
            "unletterbox",
            f"{recipe}-{size[0]}x{size[1]}-in-{shape[0]}x{shape[1]}",
            "boxes map back by (box - offset) / scale",
            {"boxes": boxes, "image_shape": size, "input_shape": shape},
            lambda: {"boxes": reference.to_photo(boxes, letterbox)},
            recipe=asdict(recipes[recipe]),
        )

    for recipe in recipes:
        yield resizing("down", "odd padding, a non-square input", (91, 200), (64, 96), recipe)
        yield resizing("up", "a small photo is enlarged", (37, 23), (64, 64), recipe)
        for shape in (640, 640), (416, 416), (384, 640):
            yield mapping((720, 1280), shape, recipe)
        yield mapping((722, 1280), (640, 640), recipe)
    yield resizing("short-side", "720 wide becomes 415, not 416", (9, 720), (32, 416), "megvii")
    yield resizing("strip", "no side falls to 0", (1, 5000), (64, 64), "megvii")
    yield resizing("one-pixel", "a 1x1 photo works", (1, 1), (64, 64), "megvii")


def _nms_cases() -> Iterator[Case]:
    def suppressing(
        name: str, rule: str, given: NmsInput, weights: Sequence[float] | None = None
    ) -> Iterator[Case]:
        boxes, scores = as_floats("boxes", given.boxes), as_floats("scores", given.scores)
        classes = np.zeros(len(boxes), int) if given.class_ids is None else given.class_ids
        shares = scores**2 if weights is None else np.array(weights, np.float32)
        inputs = {
            "boxes": boxes,
            "scores": scores,
            "class_ids": classes,
            "iou_threshold": float(given.iou_threshold),
        }

        def hard() -> Arrays:
            groups = reference.nms(boxes, scores, classes, given.iou_threshold)
            return {"keep": np.array([group[0] for group in groups], int)}

        def weighted() -> Arrays:
            groups = reference.nms(boxes, scores, classes, given.iou_threshold, shares)
            merged = [reference.merge(boxes[group], shares[group]) for group in groups]
            return {
                "keep": np.array([group[0] for group in groups], int),
                "boxes": np.array(merged, np.float32).reshape(-1, 4),
            }

        def overlaps() -> Arrays:
            return {"iou": np.array([[reference.iou(a, b) for b in few] for a in few], np.float32)}

        if weights is None:
            yield make_case("nms", name, rule, inputs, hard)
        yield make_case("weighted-nms", name, rule, {**inputs, "weights": shares}, weighted)
        if name in ("plain-iou", "normalised", "half-precision", "degenerate", "crowd"):
            few = boxes[:50]
            yield make_case("iou", name, rule, {"boxes": few}, overlaps)

    for name, (rule, given) in NMS_EDGE_CASES.items():
        yield from suppressing(name, rule, given)
    chain = NMS_EDGE_CASES["chain"][1]
    rule = "a group that weighs nothing keeps its leader's box"
    yield from suppressing("zero-weights", rule, chain, [0, 0, 0])
    rule = "a box with a NaN or infinite weight is left out and harms no other"
    yield from suppressing("non-finite-weight", rule, chain, [np.nan, 1, np.inf])
    rng = np.random.default_rng(0)
    corner = rng.integers(0, 300, (30, 2)).repeat(20, 0) + rng.integers(-8, 9, (600, 2))
    crowd = np.hstack([corner, corner + rng.integers(30, 50, (600, 2))]).astype(np.float32)
    scores = (rng.permutation(600) / 600).astype(np.float32)
    yield from suppressing(
        "crowd", "600 boxes in clusters", NmsInput(crowd, scores, 0.4501, rng.integers(3, size=600))
    )


def _heads(shape: Shape, anchors: Mapping[int, Sequence[float]]) -> list[Array]:
    """Return three raw heads of 3 classes, empty but for these anchors of the finest."""
    maps = [np.zeros((1, 8, shape[0] // s, shape[1] // s), np.float32) for s in (8, 16, 32)]
    for level in maps:
        level[:, 4:] = -20
    for anchor, values in anchors.items():
        maps[0].reshape(8, -1)[:, anchor] = values
    return maps


# name: (the rule, the input's shape, the anchors that show it)
_ANCHOR_EDGES: dict[str, tuple[str, Shape, dict[int, Sequence[float]]]] = {
    "anchor-161": ("anchors go row by row, with no +0.5", (640, 640), {161: _SURE}),
    "non-square": ("columns follow the width", _WIDE, {8: [0, 0, *_SURE[2:]]}),
    "extreme-logits": (
        "size logits stop at 30",
        _WIDE,
        {8: [0, 0, 89, -1000, 1000, -1000, 1000, 0]},
    ),
    "saturated-classes": (
        "of equal probabilities the lowest class wins",
        _WIDE,
        {8: [*_SURE[:5], 17, 18, 20]},
    ),
    "minus-infinity": (
        "a logit of minus infinity is a probability of 0",
        _WIDE,
        {8: [*_SURE[:5], -np.inf, 9, -np.inf], 40: [*_SURE[:4], -np.inf, 9, 9, 9]},
    ),
}


def _decode_cases() -> Iterator[Case]:
    def normalised(maps: list[Array], shape: Shape) -> Arrays:
        rows = reference.decode(reference.flatten(maps), shape)
        rows[:, :4] /= shape[::-1] * 2
        return {"decoded": rows[None]}

    for name, (rule, shape, anchors) in _ANCHOR_EDGES.items():
        maps = _heads(shape, anchors)
        inputs = {**numbered(maps), "input_shape": shape}
        compute = functools.partial(normalised, maps, shape)
        yield make_case(
            "decode", name, rule, inputs, compute, layout=layout_settings(LAYOUTS["heads"])
        )


def _postprocess_cases() -> Iterator[Case]:
    def detecting(
        name: str, rule: str, maps: list[Array], shape: Shape, preset: str, layout: str
    ) -> Case:
        rules, rows = PRESETS.resolve(preset), reference.flatten(maps)

        def compute() -> Arrays:
            letterbox = reference.fit(shape, shape, RECIPES["megvii"])
            decoded = reference.decode(rows, shape)
            return {"detections": reference.postprocess(decoded, letterbox, rules)}

        if layout == "decoded":
            outputs = [reference.decode(rows, shape)[None]]
        else:
            outputs = maps if layout == "heads" else [rows[None]]
        return make_case(
            "postprocess",
            name,
            rule,
            {**numbered(outputs), "input_shape": shape, "image_shape": shape},
            compute,
            layout=layout_settings(LAYOUTS[layout]),
            preset=asdict(rules),
            recipe=asdict(RECIPES["megvii"]),
        )

    def both_layouts(
        name: str, rule: str, maps: list[Array], shape: Shape = _WIDE, preset: str = "megvii"
    ) -> Iterator[Case]:
        yield detecting(name, rule, maps, shape, preset, "heads")
        yield detecting(f"{name}-flat", rule, maps, shape, preset, "megvii")

    for name, (rule, shape, anchors) in _ANCHOR_EDGES.items():
        yield from both_layouts(name, rule, _heads(shape, anchors), shape)

    square, small = _heads((416, 416), {161: _SURE}), _heads(_WIDE, {8: _SURE})
    for name, rule, side in (
        ("three-classes", "[1, 3549, 8] has 3 classes", 416),
        ("wrong-size", "3549 anchors do not fit 640", 640),
        ("size-1080", "1080 is no multiple of 32", 1080),
    ):
        yield detecting(name, rule, square, (side, side), "megvii", "megvii")
    rule = "decoded boxes are not decoded again"
    yield detecting("already-decoded", rule, small, _WIDE, "megvii", "decoded")

    broken = _heads(_WIDE, {8: _SURE, 9: [-0.5, 0.5, np.nan, 0, 12, 12, -9, -9]})
    yield from both_layouts("one-nan", "a NaN anchor is left out and harms no other", broken)
    infinite = {8: _SURE, 9: [*_SURE[:4], np.inf, 9, 9, 9], 40: [0, 0, np.inf, *_SURE[3:]]}
    yield from both_layouts("infinity", "so is one that holds infinity", _heads(_WIDE, infinite))
    only_nan = [level * np.nan for level in small]
    yield from both_layouts("only-nan", "nothing but NaN is an error", only_nan)
    yield from both_layouts("nothing", "no object gives no rows", _heads(_WIDE, {}))
    quarter = _heads(_WIDE, {8: [0, 0, 0, 0, 0, 0, -9, -9]})  # scores exactly 0.5 x 0.5
    yield from both_layouts("at-conf", "a score at the threshold passes", quarter)
    rule = "unless the preset is strict"
    yield from both_layouts("at-conf-strict", rule, quarter, preset="megvii,strict=true")

    rng = np.random.default_rng(1)
    crowd = [rng.normal(0, 0.4, level.shape).astype(np.float32) for level in small]
    for level in crowd:
        level[:, 2:4] += 1.2
        level[:, 4:] *= 5
    for preset in PRESETS:
        rule = "a crowded, non-square scene"
        yield from both_layouts(f"crowd-{preset}", rule, crowd, preset=preset)
