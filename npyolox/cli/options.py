"""The detector's options as flags, shared by the commands."""

from __future__ import annotations

import argparse
import re
from typing import TYPE_CHECKING, Any

from npyolox._base.files import PathLike
from npyolox._base.outputs import OutputFile
from npyolox.cli.printing import print_message

if TYPE_CHECKING:
    from npyolox.deploy.detector import Detector

_STYLE = "font", "labels", "scores", "colors", "line_width", "label_size"
_OPTIONS = (
    *("recipe", "layout", "imgsz", "names", "threads", "providers"),
    *("preset", "conf", "iou", "classes", "max_det", "agnostic", "rect"),
    *("tile", "tile_size", "tile_overlap"),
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
    add(
        "--layout",
        help="auto (default), heads, megvii, decoded, flat-logits, rknn, vitis, mmyolo, mmdet, "
        "hailo, scrambled, mmdeploy, pinto, ti, mmyolo-nms or paddle; vary: megvii,activated=false",
    )
    add(
        "--imgsz",
        type=_size,
        metavar="N|HxW",
        help="the input size, if the model's is dynamic (default: the stored one, or 640)",
    )
    add(
        "--names",
        metavar="FILE|A,B",
        help="class names: a list, data.yaml, COCO annotations, a label map, or coco "
        "(default: the model's own)",
    )
    add("--threads", type=int, metavar="N", help="CPUs to use (default: all that are allowed)")
    add(
        "--providers",
        type=comma_list,
        action="extend",
        metavar="P,...",
        help="execution providers (default: CPUExecutionProvider)",
    )


def add_rule_options(
    parser: argparse.ArgumentParser,
    conf: str = "the preset's",
    iou: str = "the preset's",
    by_class: bool = False,
) -> None:
    """Add the flags that say which boxes to keep."""
    add = parser.add_argument_group("rules").add_argument
    add(
        "--preset",
        help="default (conf 0.25, iou 0.45; used if none is named and the model has no NMS), "
        "classic (0.5, 0.4), "
        "megvii (0.25, 0.45), megvii-onnx (0.1, 0.45) or megvii-cpp (0.3, 0.45); "
        "vary: megvii,clip=edge",
    )
    each = "; for some classes: 0.3,person=0.5,dog=0.2" if by_class else ""
    add(
        "--conf",
        type=_thresholds if by_class else float,
        help=f"confidence threshold, 0 to 1 (default: {conf}){each}",
    )
    add("--iou", type=float, help=f"NMS threshold, 0 to 1 (default: {iou})")
    add(
        "--classes",
        type=comma_list,
        action="extend",
        metavar="C,...",
        help="keep only these ids or names (default: all)",
    )
    add(
        "--max-det", type=int, metavar="N", help="keep at most N detections an image (default: all)"
    )
    add(
        "--agnostic",
        action=argparse.BooleanOptionalAction,
        help="let classes suppress each other (default: the preset's)",
    )
    add("--rect", action="store_true", default=None, help="pad less; needs a dynamic size")


def add_tile_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags for large photos."""
    add = parser.add_argument_group("tiles").add_argument
    add("--tile", action="store_true", default=None, help="find small objects in large photos")
    add(
        "--tile-size",
        type=int,
        metavar="PIXELS",
        help="of the photo (default: the model's input, or 1280 if that is dynamic)",
    )
    add(
        "--tile-overlap",
        type=int,
        metavar="PIXELS",
        help="default: 0.3 of a tile, up to 128 (dynamic: 96)",
    )


def add_drawing_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `draw_boxes`."""
    add = parser.add_argument_group("drawing").add_argument
    add("--line-width", type=int, metavar="PIXELS", help="default: by the photo and the box")
    add("--label-size", type=int, metavar="PIXELS", help="default: by the photo and the box")
    add(
        "--colors",
        "--colours",
        type=_colours,
        metavar="C,...",
        help="red,#00ff80 or dog=red,cat=blue",
    )
    add("--no-labels", dest="labels", action="store_false", default=None, help="draw boxes only")
    add("--no-scores", dest="scores", action="store_false", default=None, help="draw names only")
    add("--label", dest="labels", metavar="TEXT", help="such as '{index} {name} {confidence:.1f}'")
    add("--font", metavar="FILE", help="a font for labels in other scripts")


def drawing_style(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `draw_boxes` that were given as flags, once they prove usable."""
    style = {name: own for name in _STYLE if (own := getattr(arguments, name)) is not None}
    if style:
        from npyolox.render.boxes import check_drawing_style

        check_drawing_style(**style)
    return style


def detector_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `Detector` that were given as flags."""
    given = {name: getattr(arguments, name, None) for name in ("model", *_OPTIONS)}
    return {name: value for name, value in given.items() if value is not None}


def make_detector(arguments: argparse.Namespace, **settings: Any) -> Detector:
    """Load the model that the flags name."""
    from npyolox.deploy.detector import Detector

    detector = Detector(**{**detector_options(arguments), **settings})
    print_recognition_notes(detector, arguments)
    return detector


def print_recognition_notes(detector: Detector, arguments: argparse.Namespace) -> None:
    """Say what recognition has put right."""
    from npyolox.conventions.recipes import RECIPES

    changes = [
        comparison.summary for comparison in detector.info.recipe_comparisons if comparison.changed
    ]
    if changes:
        recipe = RECIPES.to_text(detector.info.recipe)
        print_message(f"npyolox: note: using --recipe {recipe}: {'; '.join(changes)}")
    if detector.info.layout.arrangement == "scrambled" and not arguments.layout:
        print_message(
            "npyolox: note: this export is scrambled (its maps were reshaped to rows with no "
            "transpose) and is read accordingly; `npyolox prepare` repairs it for other programs"
        )


def add_output_file(parser: argparse.ArgumentParser, what: str, *flags: str) -> None:
    """Add ``-o FILE``, or an optional file under other flags, and ``--overwrite``."""
    names = flags or ("-o", "--output")
    parser.add_argument(*names, dest="output", required=not flags, metavar="FILE", help=what)
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")


def output_file(arguments: argparse.Namespace, *inputs: PathLike | None) -> OutputFile | None:
    """Return the file that `add_output_file` asked for, if one was named."""
    if arguments.output is None:
        return None
    return OutputFile(arguments.output, filter(None, inputs), arguments.overwrite)


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:\s*[x,]\s*(\d+))?", text.lower())):
        raise argparse.ArgumentTypeError(
            f"expected 640, or height x width as in 384x640, got {text!r}"
        )
    return int(match[1]), int(match[2] or match[1])


def _thresholds(text: str) -> float | dict[str, float]:
    from npyolox.conventions.class_names import OTHER_CLASSES

    parts = [part.rpartition("=") for part in comma_list(text)]
    try:
        by_class = {name or OTHER_CLASSES: float(value) for name, _, value in parts}
    except ValueError:
        by_class = {}
    if len(by_class) < len(parts):
        raise argparse.ArgumentTypeError(f"expected 0.3, or 0.3,person=0.5,dog=0.2, got {text!r}")
    return by_class if "=" in text else by_class[OTHER_CLASSES]


def _colours(text: str) -> list[str] | dict[str, str]:
    if "=" not in text:
        return comma_list(text)
    return {name: colour for name, _, colour in (own.rpartition("=") for own in comma_list(text))}


def comma_list(text: str) -> list[str]:
    """Parse ``a,b,c``."""
    return [item.strip() for item in text.split(",")]
