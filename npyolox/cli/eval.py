"""Measure COCO average precision, overall and per class, of a model or of a results file."""

from __future__ import annotations

import argparse
import json

from npyolox.cli.options import add_model_options, add_rule_options, detector_options, make_detector
from npyolox.cli.printing import print_table, say
from npyolox.errors import InputError

_THRESHOLDS = {"conf": 0.001, "iou": 0.65}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", metavar="IMAGES", help="a folder of photos")
    parser.add_argument("annotations", metavar="ANNOTATIONS", help="their boxes, as COCO JSON")
    parser.add_argument("--results", metavar="FILE", help="score these results, not a model")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_model_options(parser)
    add_rule_options(parser, **{name: str(value) for name, value in _THRESHOLDS.items()})


def run(arguments: argparse.Namespace) -> int:
    from npyolox.io.names import read_names
    from npyolox.validate.evaluate.average_precision import evaluate

    given = detector_options(arguments)
    if not arguments.results:
        detector = make_detector(arguments, photos=arguments.images, **{**_THRESHOLDS, **given})
        result = evaluate(arguments.images, arguments.annotations, detector)
    elif idle := set(given) - {"names", "model"}:
        raise InputError(
            f"--{min(idle).replace('_', '-')} has no effect on --results; leave it out"
        )
    else:  # a model only lends its class names
        names = read_names(arguments.names)[0] if arguments.names else None
        names = make_detector(arguments).info.names if arguments.model else names
        result = evaluate(arguments.images, arguments.annotations, arguments.results, names)

    for note in result.notes:
        say(f"npyolox: note: {note}")
    if arguments.json:
        print(
            json.dumps(
                {"images": result.images, **result.overall, "per_class": result.per_class}, indent=2
            )
        )
        return 0
    for scores in (result.per_class, result.overall):
        print_table((name, f"{ap:.2f}") for name, ap in scores.items() if ap is not None)
        print()
    print(f"on {result.images} images")
    return 0
