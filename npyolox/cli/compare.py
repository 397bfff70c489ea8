"""Hold another implementation against the reference: tell noise from a bug, and name each bug.

Exit status: 0 they agree, 1 they differ or its precision is low, 2 bad input.
"""

from __future__ import annotations

import argparse
import json
import os
from typing import Any

from npyolox._base.outputs import OutputFile
from npyolox.cli.options import (
    add_model_options,
    add_output_file,
    add_rule_options,
    detector_options,
    make_detector,
)
from npyolox.cli.printing import escape_unprintable
from npyolox.errors import InputError

_TOLERANCES = {
    "box_tol": "in the photo's pixels",
    "score_tol": "on the confidence",
    "input_tol": "in the tensor's unit",
    "output_tol": "relative, for values above 1",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("image", metavar="IMAGE", help="a photo, or a folder of photos")
    add(
        "theirs",
        metavar="THEIRS",
        help="a folder with any of input.npy, output0.npy... (or .bin, .raw, .txt), layers/ and "
        "detections.csv, or with such a folder for each photo; or one such file",
    )
    add(
        "--min-agreement",
        type=float,
        metavar="X",
        help="pass a port with the same rules but low precision, from this agreement (0 to 1)",
    )
    add(
        "--form",
        metavar="F=V,...",
        help="what the port's files cannot show: columns=class:score:y1:x1:y2:x2, "
        "box=xyxy|yxyx|ltwh|cxcywh, units=photo|input|photo-fraction|input-fraction, scores=1|100, "
        "dtype=int8|uint8|float16, scale=S, zero_point=Z, input_scale=S, input_zero_point=Z, "
        "transposed=true",
    )
    add("--annotations", metavar="FILE", help="where COCO results took their ids from")
    add("--json", action="store_true", help="print JSON")
    add("--junit", metavar="FILE", help="also write JUnit XML")
    add("--html", metavar="FILE", help="also write one page with the verdict and the worst photos")
    add_output_file(parser, "save a picture of matched, missing and extra boxes", "-o", "--picture")
    add_model_options(parser)
    add_rule_options(parser)
    tolerances = parser.add_argument_group("tolerances (default: by the noise that is measured)")
    for name, text in _TOLERANCES.items():
        tolerances.add_argument(f"--{name.replace('_', '-')}", type=float, metavar="X", help=text)


def run(arguments: argparse.Namespace) -> int:
    from npyolox.io.sources import expand_source
    from npyolox.validate.compare.comparison import compare, presets_to_try

    if arguments.output and os.path.isdir(arguments.image):
        raise InputError("a picture shows one photo; for a folder, use --html")
    detector = make_detector(
        arguments, photos=arguments.image if os.path.isdir(arguments.image) else ()
    )
    read: list[Any] = [
        *detector.files,
        *expand_source(arguments.image),
        arguments.theirs,
        arguments.annotations,
    ]
    named = {name: getattr(arguments, name) for name in ("output", "junit", "html")}
    for suffix, path in (".xml", named["junit"]), (".html", named["html"]):
        if path and not path.lower().endswith(suffix):  # so it is never one of the port's files
            raise InputError(f"{path}: that report's name must end in {suffix}")
    outputs = {
        name: OutputFile(path, filter(None, read), arguments.overwrite)
        for name, path in named.items()
        if path
    }

    names = (*_TOLERANCES, "annotations", "form", "min_agreement")
    settings = {name: getattr(arguments, name) for name in names}
    presets = presets_to_try(detector_options(arguments), detector)
    report = compare(arguments.image, arguments.theirs, detector, presets=presets, **settings)
    if arguments.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        print(*map(escape_unprintable, report.lines()), sep="\n")

    if outputs:
        from npyolox.render.encoding import save_picture
        from npyolox.render.verdicts import draw_comparison
        from npyolox.validate.compare.pages import to_html, to_junit

        for name, write in ("junit", to_junit), ("html", to_html):
            if name in outputs:
                outputs[name].write(write(report))
        if "output" in outputs:
            if not report.pictures:
                raise InputError("a picture shows detections, and none were given; add some")
            (boxes,) = report.pictures.values()
            save_picture(draw_comparison(arguments.image, boxes), outputs["output"])
    return int(not report)
