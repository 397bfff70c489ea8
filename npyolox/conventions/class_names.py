"""Class names and ids."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from npyolox._base.arrays import as_fraction
from npyolox.errors import InputError

COCO_NAMES = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat",
    "traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog",
    "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella",
    "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard", "sports ball", "kite",
    "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich", "orange",
    "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant",
    "bed", "dining table", "toilet", "tv", "laptop", "mouse", "remote", "keyboard", "cell phone",
    "microwave", "oven", "toaster", "sink", "refrigerator", "book", "clock", "vase", "scissors",
    "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip
# COCO numbers its categories from 1 to 90 and leaves ten numbers unused.
COCO_IDS = tuple(i for i in range(1, 91) if i not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83))

MAX_CLASSES = 100_000

OTHER_CLASSES = "*"

Classes = Iterable[int | str] | int | str
# One threshold, or one for each of some classes and under `OTHER_CLASSES` for the rest.
Conf = float | Mapping[Any, float]


def get_names(names: Sequence[str] | None, num_classes: int | None) -> tuple[str, ...] | None:
    """Return the given names if their count is right; without any, COCO's for 80 classes.

    A custom model is often left at 80 outputs, so that count also takes fewer names. An
    empty list means that classes go by number.
    """
    if names is None:
        return COCO_NAMES if num_classes == len(COCO_NAMES) else None
    if isinstance(names, str) or not isinstance(names, Sequence | np.ndarray):
        raise InputError(f"names must be a list of class names, got {type(names).__name__}")
    if not len(names):
        return None
    left_at_80 = num_classes == len(COCO_NAMES) and len(names) < len(COCO_NAMES)
    if num_classes not in (None, len(names)) and not left_at_80:
        raise wrong_name_count_error(len(names), num_classes)
    return names if isinstance(names, tuple) else tuple(map(str, names))


def wrong_name_count_error(names: int, num_classes: int | None, why: str = "") -> InputError:
    """Return the error for a list of names of the wrong length."""
    return InputError(
        f"got {names} class names for a model with {num_classes} classes{why}; "
        "give one name for each class, in training order"
    )


def get_class_ids(
    classes: Classes, names: Sequence[str] | None, num_classes: int | None, option: str = "classes"
) -> list[int]:
    """Return the ids of classes that are given by name, in any letter case, or by number."""
    folded = [name.casefold() for name in names or ()]
    ids = []
    for wanted in (
        classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
    ):
        text = str(wanted).strip().casefold()
        if isinstance(wanted, str) and text in folded:
            ids += [index for index, name in enumerate(folded) if name == text]
        elif text.isdecimal() and (num_classes is None or int(text) < num_classes):
            ids.append(int(text))
        else:
            close = difflib.get_close_matches(text, folded, 1)
            last = "" if num_classes is None else f" to {num_classes - 1}"
            advice = (
                f"did you mean {close[0]!r}?" if close else f"use a name, or an id from 0{last}"
            )
            raise InputError(f"{option}: the model has no class {wanted!r}; {advice}")
    return ids


def default_threshold(conf: Conf | None) -> float | None:
    """Return the threshold of the classes that have none of their own, if one is given."""
    return conf.get(OTHER_CLASSES) if isinstance(conf, Mapping) else conf


def per_class_thresholds(
    conf: Conf | None, names: Sequence[str] | None, num_classes: int | None
) -> dict[int, float]:
    """Return the thresholds of the classes that have their own, by id."""
    return {
        class_id: as_fraction(f"conf of {name!r}", value)
        for name, value in (conf.items() if isinstance(conf, Mapping) else ())
        if name != OTHER_CLASSES
        for class_id in get_class_ids(name, names, num_classes, "conf")
    }


def normalize_class_name(name: str) -> str:
    """Spell a name so that ``Traffic_Light`` and ``traffic light`` are one."""
    return " ".join(name.casefold().replace("_", " ").split())
