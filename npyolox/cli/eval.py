"""Measure COCO average precision of a model or of a results file, and find the best thresholds."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
from typing import TYPE_CHECKING

from npyolox._base.outputs import OutputFile
from npyolox.cli.options import (
    add_model_options,
    add_output_file,
    add_rule_options,
    add_tile_options,
    detector_options,
    make_detector,
    output_file,
    print_recognition_notes,
)
from npyolox.cli.printing import print_message, print_table
from npyolox.errors import InputError

if TYPE_CHECKING:
    from npyolox.deploy.detector import Detector
    from npyolox.validate.evaluate.evaluation import Evaluation

_CONF, _IOU = 0.001, 0.65


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", metavar="IMAGES", help="a folder of photos")
    add("annotations", metavar="ANNOTATIONS", help="COCO JSON, or a YOLO data.yaml or its folder")
    add("--results", metavar="FILE", help="score these results, not a model")
    add("--json", action="store_true", help="print JSON")
    add("--worst", type=int, default=10, metavar="N", help="list the N worst photos (default: 10)")
    add("--draw", metavar="DIR", help="save those here, with their misses and false alarms")
    add_output_file(parser, "save precision-recall curves and a confusion matrix", "--plot")
    add_model_options(parser)
    add_rule_options(parser, str(_CONF), str(_IOU))
    add_tile_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from npyolox.io.sources import expand_source
    from npyolox.validate.evaluate.evaluation import evaluate

    photos, given = expand_source(arguments.images), detector_options(arguments)
    inputs = [*photos, arguments.annotations, arguments.results, arguments.model, arguments.names]
    plot = output_file(arguments, *inputs)
    if not arguments.results:
        scored, names = _detector(arguments, photos), None
    elif idle := set(given) - {"names", "model", "classes"}:
        raise InputError(
            f"--{min(idle).replace('_', '-')} has no effect on --results; leave it out"
        )
    else:  # a model only lends its class names
        scored, names = arguments.results, arguments.names
        if arguments.model:
            info = make_detector(arguments, classes=None).info
            names = info.names or [str(own) for own in range(info.num_classes or 0)] or None
    result = evaluate(
        arguments.images,
        arguments.annotations,
        scored,
        names,
        classes=arguments.classes,
        worst=arguments.worst,
    )

    for note in result.notes:
        print_message(f"npyolox: note: {note}")
    if arguments.json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        _print(result)
    if plot:
        from npyolox.render.figures import save_figure
        from npyolox.validate.evaluate.plot import plot_evaluation

        save_figure(plot_evaluation(result), plot)
    if arguments.draw:
        _draw(result, arguments.draw, list(filter(None, inputs)), arguments.overwrite)
    return 0


def _detector(arguments: argparse.Namespace, photos: list[str]) -> Detector:
    from npyolox.conventions.presets import PRESETS
    from npyolox.deploy.detector import Detector, with_overrides
    from npyolox.model.recognition.recipe_comparison import RecipeSample

    detector = Detector(
        **{"conf": _CONF, **detector_options(arguments), "classes": None},
        photos=RecipeSample(photos, stop_early=True),
    )
    with contextlib.suppress(InputError):  # they may be the categories' names instead
        detector = with_overrides(detector, classes=arguments.classes)
    own_nms = detector.info.preset != PRESETS["default"] and not arguments.preset
    if arguments.iou is None and not own_nms:
        detector = with_overrides(detector, iou=_IOU)
    print_recognition_notes(detector, arguments)
    return detector


def _print(result: Evaluation) -> None:
    rows = [("class", "instances", "AP", "precision", "recall", "F1", "at conf")]
    scores = [result.per_class[name] for name in result.classes]
    named = [*result.classes.items(), ("all classes", result.best)]
    for (name, own), ap in zip(named, [*scores, result.overall["AP"]], strict=True):
        figures = (f"{value:.1f}" for value in (own.precision, own.recall, own.f1))
        conf = "-" if own.conf is None else str(own.conf)
        rows.append((name, str(own.instances), f"{ap:.2f}", *figures, conf))  # type: ignore[arg-type]
    print_table(rows)
    if result.worst:
        print()
        worst = ((own.source, len(own.missed), len(own.false_alarms)) for own in result.worst)
        print_table([("worst photos", "missed", "false alarms"), *worst])
    print()
    print_table((name, f"{ap:.2f}") for name, ap in result.overall.items() if ap is not None)
    print(f"\non {result.images} images, {result.boxes} boxes and {len(result.classes)} class(es)")


def _draw(result: Evaluation, folder: str, inputs: list[str], overwrite: bool) -> None:
    from npyolox.io.output_names import output_stems
    from npyolox.render.encoding import save_picture
    from npyolox.render.verdicts import draw_evaluation

    stems = output_stems([own.source for own in result.worst])
    names = (os.path.join(folder, f"{stems[own.source]}.jpg") for own in result.worst)
    for own, output in zip(
        result.worst, [OutputFile(n, inputs, overwrite) for n in names], strict=True
    ):
        save_picture(draw_evaluation(own.source, own.hits, own.missed, own.false_alarms), output)
    print_message(f"{len(result.worst)} picture(s), in {folder}")
