"""What ports get wrong, as data. A cause's first variant is its usual form."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

from npyolox.conventions.class_names import COCO_IDS
from npyolox.conventions.presets import Preset
from npyolox.conventions.recipes import NORMALIZATIONS, Recipe, Resize
from npyolox.model.info import ModelInfo
from npyolox.ops.activation import sigmoid
from npyolox.validate.compare import faults
from npyolox.validate.compare.setups import Edit, Suspect

_USUAL_CONFS = (0.001, 0.005, 0.01, 0.03, *(step / 20 for step in range(1, 20)))
_USUAL_IOUS = tuple(step / 20 for step in range(2, 21))
_USUAL_SIDES = (640, 416, 320, 512)

# field: (its cause, what a port with that value does, the values)
_PRESET_FIELDS: dict[str, tuple[str, str, tuple[Any, ...]]] = {
    "filter": (
        "objectness-threshold",
        "holds the {} against the threshold",
        ("score", "objectness"),
    ),
    "agnostic": ("agnostic-nms", "has class-agnostic NMS set to {}", (True, False)),
    "labels": ("multi-label", "lets an anchor propose {} of its classes", ("best", "all")),
    "plus_one": ("plus-one-iou", "has the +1 in IoU set to {}", (True, False)),
    "merge": ("merge-mode", "uses {} NMS", ("hard", "weighted")),
    "clip": ("clip", "has clipping set to {}", ("none", "edge", "last-pixel")),
    "conf": ("conf-threshold", "uses a confidence threshold of about {}", ()),
    "iou": ("iou-threshold", "uses an NMS threshold of about {}", _USUAL_IOUS),
}

ANY_CLASS = Suspect("wrong-classes", "gives the right boxes other classes", slot="classes")


def input_suspects(recipe: Recipe, rotated: bool) -> list[Suspect]:
    """Return the ways in which a port may build another input."""
    # (cause, what the port does, the field, its values)
    choices: list[tuple[str, str, str, Any]] = [
        ("normalization", "normalises by {}", "normalization", NORMALIZATIONS),
        ("channel-order", "feeds {}", "channels", ("rgb", "bgr")),
        ("pad-position", "places the photo at the {}", "placement", ("top-left", "center")),
        ("stretch", "stretches the photo", "placement", ("stretch",)),
        ("pad-value", "pads with {}", "pad_value", (0, 114, 128, 127, 255)),
        ("resize-filter", "resizes with {}", "resize", get_args(Resize)),
        ("size-rounding", "rounds the resized sides {}", "rounding", ("down", "nearest")),
    ]
    found = [
        Suspect(name, does.format(value), field, recipe={field: value})
        for name, does, field, values in choices
        for value in values
        if value != getattr(recipe, field)
    ]
    for canvas, tool in (True, "a browser's canvas"), (False, "an affine warp"):
        does, edit = f"resizes to a fractional size, as {tool} does", faults.scaled_exactly(canvas)
        found.append(Suspect("size-rounding", does, "resize", edits={"input": edit}))
    for channel, which in (0, "first"), (2, "last"):
        does, edit = f"pads only the {which} channel", faults.padding_only(channel)
        found.append(Suspect("pad-per-channel", does, "pad_value", edits={"input": edit}))
    does = "writes pixels interleaved (HWC)"
    found.append(
        Suspect("tensor-layout", does, "whole tensor", edits={"input": faults.interleaved})
    )
    if recipe.normalization == "imagenet" or recipe.channels == "bgr":
        name = "channel-order" if recipe.normalization == "imagenet" else "normalization"
        found.append(
            Suspect(
                name,
                "applies ImageNet's RGB mean to BGR pixels",
                "channels" if name == "channel-order" else "normalization",
                recipe={"channels": "rgb", "normalization": "imagenet"},
                edits={"input": faults.swapped_before_imagenet},
            )
        )
    if rotated:
        found.append(Suspect("exif", "ignores the EXIF orientation", upright=False))
    return found


def decoding_suspects(info: ModelInfo, preset: Preset) -> list[Suspect]:
    """Return the ways in which a port may give an anchor another box, score or class."""
    merging = [field_suspect("merge", "hard" if preset.merge == "weighted" else "weighted")]
    return [*_scoring(info), *_geometry(info), *_truncation(), *numbering_suspects(info), *merging]


def rule_suspects(preset: Preset, lowest_score: float, most_boxes: int) -> list[Suspect]:
    """Return the ways in which a port may keep other anchors, given what its results show."""
    # A threshold lies at or below the lowest score that passed it, unless it is on objectness.
    lowest = min(max(lowest_score, 0), 1)
    confs = [*reversed([conf for conf in _USUAL_CONFS if conf <= lowest][-4:])]
    confs += [math.floor(lowest * 1000) / 1000, *(c for c in _USUAL_CONFS if lowest < c <= 0.7)]
    found = []
    for field, (_, _, values) in _PRESET_FIELDS.items():
        own = getattr(preset, field)
        ordered = sorted(values, key=lambda t: abs(t - own)) if field == "iou" else values or confs
        found += [field_suspect(field, value) for value in dict.fromkeys(ordered) if value != own]

    space = "photo" if preset.nms_space == "input" else "input"
    does = f"adds 1 to IoU's sides in the {space}'s pixels"
    found.append(Suspect("plus-one-iou", does, preset={"plus_one": True, "nms_space": space}))
    does = "weights merged boxes by score"
    edits: dict[str, Edit] = {"candidates": faults.score_as_weight}
    found.append(Suspect("merge-mode", does, preset={"merge": "weighted"}, edits=edits))

    name, does = "xyxy-as-ltwh", "gives NMS corners where it takes sizes"
    edits = {"nms-boxes": faults.corners_as_sizes}
    found.append(Suspect(name, does, "nms form", edits=edits))
    found.append(
        Suspect(
            name, f"{does}, in the {space}'s pixels", "nms form", {}, {"nms_space": space}, edits
        )
    )
    if not preset.agnostic:
        does = "parts classes by shifting boxes, which fails for negative corners"
        edits = {"nms-boxes": faults.shifted_by_class}
        found.append(Suspect("class-offset", does, "agnostic-nms", {}, {"agnostic": True}, edits))
    found += _truncation()
    does, edits = "gives NMS whole cv::Rects", {"nms-boxes": faults.whole_rect}
    found.append(Suspect("rect-truncation", does, "nms whole", edits=edits))

    if most_boxes:
        found.append(Suspect("max-detections", f"keeps at most {most_boxes} boxes", cap=most_boxes))
    for count in 100, 300, 1000:
        does, edits = (
            f"gives NMS the best {count} boxes only",
            {"candidates": faults.best_candidates(count)},
        )
        found.append(Suspect("max-detections", does, edits=edits))
    return [*found, ANY_CLASS]


def field_suspect(field: str, value: Any) -> Suspect:
    """Return the suspect that sets one field of the preset."""
    name, does, _ = _PRESET_FIELDS[field]
    return Suspect(name, does.format(value), preset={field: value})


def departures(rules: Preset, base: Preset) -> list[Suspect]:
    """Return the suspects that turn one preset into another."""
    changed = [field for field in _PRESET_FIELDS if getattr(rules, field) != getattr(base, field)]
    found = [field_suspect(field, getattr(rules, field)) for field in changed]
    if rules.plus_one and rules.nms_space != base.nms_space:
        found = [suspect for suspect in found if suspect.id != "plus-one-iou"]
        does = f"adds 1 to IoU's sides in the {rules.nms_space}'s pixels"
        fields = {"plus_one": True, "nms_space": rules.nms_space}
        found.append(Suspect("plus-one-iou", does, preset=fields))
    return found


def _scoring(info: ModelInfo) -> Iterator[Suspect]:
    def scoring(name: str, does: str, scores: faults.Scores, activated: bool = True) -> Suspect:
        return Suspect(
            name, does, "activation", edits={"heads": faults.rescored(scores, activated)}
        )

    twice = "applies the sigmoid twice"
    if info.layout.activated:
        yield scoring("double-sigmoid", twice, lambda o, c: (o, c), activated=False)
    else:
        yield scoring("double-sigmoid", twice, lambda o, c: (sigmoid(o), sigmoid(c)), False)
        raw: dict[str, faults.Scores] = {
            "multiplies raw logits, after an objectness filter": lambda o, c: (o, c),
            "multiplies raw objectness by the best raw class": faults.product_of_best,
            "multiplies raw logits": faults.product_of_all,
            "leaves the classes raw": lambda o, c: faults.product_of_all(sigmoid(o), c),
            "leaves objectness raw": lambda o, c: faults.product_of_all(o, sigmoid(c)),
        }
        yield from (scoring("missing-sigmoid", does, scores) for does, scores in raw.items())

    name, does = "score-without-objectness", "scores by the class probability alone"
    edits: dict[str, Edit] = {"heads": faults.certain_objects, "candidates": faults.true_weights}
    yield Suspect(name, does, "score", edits=edits)
    yield Suspect(
        name, f"filters, then {does}", "score", edits={"candidates": faults.class_as_score}
    )
    does = "takes the square root of the score"
    yield Suspect("sqrt-score", does, "score", edits={"heads": faults.square_roots})
    if info.layout.activated and info.layout.boxes == "offsets":
        does = "has one output scale for 0..1, which clamps tx, ty, tw and th"
        clamp = faults.each_output(lambda output, _: output.clip(0, 255 / 256))
        yield Suspect("quantized-output", does, edits={"outputs": clamp})


def _geometry(info: ModelInfo) -> Iterator[Suspect]:
    def editing(name: str, does: str, stage: str, edit: Edit, slot: str = "") -> Suspect:
        return Suspect(name, does, slot, edits={stage: edit})

    def shifted(half: float) -> Edit:
        return faults.regridded(lambda x, y: (x + half, y + half))

    other_sides = [side for side in _USUAL_SIDES if (side, side) != info.input_shape]
    if info.layout.boxes == "offsets":
        swapped = faults.regridded(lambda x, y: (y, x))
        yield editing("grid-swap", "swaps the grid's axes", "heads", swapped, "grid")
        if len(set(info.input_shape)) > 1:
            does = "walks the grid column by column"
            yield editing("grid-swap", does, "heads", faults.column_major, "grid")
        for half in (0.5, -0.5):
            yield editing(
                "half-cell-offset", f"adds {half} to each cell", "heads", shifted(half), "half"
            )
        for side in other_sides:
            does = f"makes the grid for an input of {side}"
            yield editing("wrong-input-size", does, "heads", faults.grid_for(side), "grid")

    def back(name: str, does: str, edit: Edit) -> Suspect:
        return editing(name, does, "letterbox", edit, "back")

    name, does = "no-unletterbox", "leaves boxes in input pixels"
    yield back(name, does, lambda box, _: replace(box, scale=(1, 1), offset=(0, 0)))
    yield back(name, f"{does}, unclipped", lambda box, _: None)
    yield back(name, "forgets the padding", lambda box, _: replace(box, offset=(0, 0)))
    for side in other_sides:
        yield back(
            "wrong-input-size", f"scales back as from an input of {side}", faults.scale_for(side)
        )

    def written(name: str, does: str, edit: Edit) -> Suspect:
        return editing(name, does, "detections", faults.on_boxes(edit), "written")

    name = "xyxy-as-ltwh"
    yield written(name, "writes sizes as x2, y2", faults.sizes_as_corners)
    yield written(name, "takes x2, y2 for sizes", faults.corners_as_sizes)
    yield editing(
        name, "takes the centre for the top left", "candidates", faults.centre_as_corner, "corner"
    )
    yield written("xy-swap", "writes y before x", faults.y_first)


def _truncation() -> Iterator[Suspect]:
    def truncating(does: str, space: str, stage: str, edit: Edit) -> Suspect:
        return Suspect("rect-truncation", does, f"whole in the {space}", edits={stage: edit})

    for what, whole in ("a cv::Rect", faults.whole_rect), ("whole corners", faults.whole_corners):
        does = f"truncates each box to {what} in the"
        early, late = faults.on_candidates(whole), faults.on_the_way_back(whole)
        # Of equals the first is named, so "before NMS" is said only where that shows.
        yield truncating(f"{does} input's pixels", "input", "letterbox", late)
        yield truncating(f"{does} input's pixels, before NMS", "input", "candidates", early)
        if whole is faults.whole_rect:  # whole corners at the very end are only rounding
            yield truncating(
                f"{does} photo's pixels", "photo", "detections", faults.on_boxes(whole)
            )
        early = faults.on_candidates(faults.in_photo(whole))
        yield truncating(f"{does} photo's pixels, before NMS", "photo", "candidates", early)


def numbering_suspects(info: ModelInfo) -> Iterator[Suspect]:
    """Yield the ways in which a port may number the classes otherwise."""
    edits = {f"numbers classes from {step}": faults.renumbered(step) for step in (1, -1)}
    if info.num_classes == len(COCO_IDS):
        edits["writes COCO's category ids"] = faults.coco_numbered
    for does, edit in edits.items():
        yield Suspect("class-offset", does, "classes", edits={"detections": edit})
