"""The detector's options as flags, shared by the commands."""

from __future__ import annotations

import argparse
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npyolox.detector import Detector

_OPTIONS = (
    *("recipe", "layout", "imgsz", "names", "threads", "providers"),
    *("preset", "conf", "iou", "classes", "max_det", "agnostic", "rect"),
)


def add_model_options(parser: argparse.ArgumentParser, flag: bool = True) -> None:
    """Add the flags that say which model to load and how to feed and read it."""
    add = parser.add_argument_group("model").add_argument
    what = "an .onnx file, yolox-nano, -tiny, -s, -m, -l, -x or -darknet, or shapes"
    if flag:
        add("-m", "--model", help=f"{what} (default: yolox-s)")
    else:
        add("model", metavar="MODEL", help=what)
    add("--recipe", help="auto (default), megvii, legacy or centered; vary: megvii,channels=rgb")
    add("--layout", help="auto (default), or a layout from docs/models.md")
    add("--imgsz", type=_size, metavar="N|HxW", help="the input size, if the model's is dynamic")
    add("--names", metavar="FILE", help="class names, one a line")
    add("--threads", type=int, metavar="N", help="CPUs to use (default: all that are allowed)")
    add("--providers", type=_items, action="extend", metavar="P,...", help="execution providers")


def add_rule_options(
    parser: argparse.ArgumentParser, conf: str = "the preset's", iou: str = "the preset's"
) -> None:
    """Add the flags that say which boxes to keep."""
    add = parser.add_argument_group("rules").add_argument
    add("--preset", help="default, classic, megvii, megvii-onnx or megvii-cpp")
    add("--conf", type=float, help=f"confidence threshold, 0 to 1 (default: {conf})")
    add("--iou", type=float, help=f"NMS threshold, 0 to 1 (default: {iou})")
    add(
        "--classes",
        type=_items,
        action="extend",
        metavar="C,...",
        help="keep only these ids or names",
    )
    add("--max-det", type=int, metavar="N", help="keep at most N detections an image")
    add("--agnostic", action=argparse.BooleanOptionalAction, help="let classes suppress each other")
    add("--rect", action="store_true", default=None, help="pad less; needs a dynamic size")


def detector_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `Detector` that were given as flags."""
    given = {name: getattr(arguments, name, None) for name in ("model", *_OPTIONS)}
    return {name: value for name, value in given.items() if value is not None}


def make_detector(arguments: argparse.Namespace, **settings: Any) -> Detector:
    """Load the model that the flags name."""
    from npyolox.detector import Detector

    return Detector(**{**detector_options(arguments), **settings})


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:\s*[x,]\s*(\d+))?", text.lower())):
        raise argparse.ArgumentTypeError(
            f"expected 640, or height x width as in 384x640, got {text!r}"
        )
    return int(match[1]), int(match[2] or match[1])


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]
