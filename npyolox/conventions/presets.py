"""Presets: which candidates survive."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any, Literal

from npyolox._base.arrays import as_flag, as_fraction
from npyolox.conventions.named import NamedConventions, check_choices


@dataclass(frozen=True)
class Preset:
    """One set of post-processing rules.

    Attributes:
        conf: The confidence threshold.
        iou: A leader claims the candidates whose IoU with it is above this.
        filter: What is held against ``conf``: the score (objectness x class) or objectness.
        strict: Whether a value equal to ``conf`` is dropped.
        labels: Whether an anchor proposes its best class or all of them.
        agnostic: Whether boxes of different classes suppress each other.
        merge: ``hard`` keeps each leader's box; ``weighted`` averages its group by objectness.
        plus_one: Whether IoU counts a box from 0 to 10 as 11 pixels wide.
        nms_space: Whether NMS runs in the input's pixels or in the photo's.
        clip: Clip boxes to the photo's ``edge`` (w, h), its ``last-pixel`` (w-1, h-1), or not.
    """

    conf: float = 0.25
    iou: float = 0.45
    filter: Literal["score", "objectness"] = "score"
    strict: bool = False
    labels: Literal["best", "all"] = "best"
    agnostic: bool = False
    merge: Literal["weighted", "hard"] = "hard"
    plus_one: bool = False
    nms_space: Literal["input", "photo"] = "input"
    clip: Literal["none", "edge", "last-pixel"] = "none"

    def __post_init__(self) -> None:
        check_choices(self)
        for name in ("conf", "iou"):
            object.__setattr__(self, name, as_fraction(name, getattr(self, name)))


def clip_inset(preset: Preset) -> int:
    """Return how many pixels short of the photo's width and height a clipped box ends."""
    return 1 if preset.clip == "last-pixel" else 0


PRESETS = NamedConventions(
    "preset",
    {
        "default": Preset(merge="weighted", clip="edge"),
        "classic": Preset(0.5, 0.4, filter="objectness", merge="weighted"),
        "megvii": Preset(),
        "megvii-onnx": Preset(0.1, strict=True, agnostic=True, plus_one=True, nms_space="photo"),
        "megvii-cpp": Preset(0.3, strict=True, labels="all", agnostic=True, clip="last-pixel"),
    },
)


# For a model with its own NMS: no IoU is above 1, so its boxes stay as they are.
NO_SECOND_NMS = Preset(iou=1, clip="edge")


def get_preset(
    preset: str | Preset | None,
    conf: float | None = None,
    iou: float | None = None,
    agnostic: bool | None = None,
    default: Preset = PRESETS["default"],
) -> Preset:
    """Return a preset, or else ``default``, with every setting that is not ``None`` put in."""
    if preset is None and default.iou == 1 and agnostic and iou is None:
        iou = Preset.iou  # asking for agnostic NMS is asking for NMS
    return _with_settings(
        default if preset is None else PRESETS.resolve(preset),
        None if conf is None else as_fraction("conf", conf),
        None if iou is None else as_fraction("iou", iou),
        None if agnostic is None else as_flag("agnostic", agnostic),
    )


@functools.lru_cache(maxsize=256)  # checking a new preset takes a tenth of a postprocess call
def _with_settings(
    preset: Preset, conf: float | None, iou: float | None, agnostic: bool | None
) -> Preset:
    settings = {"conf": conf, "iou": iou, "agnostic": agnostic}
    given: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    return replace(preset, **given)
