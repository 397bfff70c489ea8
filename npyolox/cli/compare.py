"""Compare the results of a port (another implementation of the YOLOX pipeline) with npyolox.

The report says whether the differences are numerical noise or bugs, and names each bug that it
recognises. The exit status is 0 if the results agree, 1 if they differ or the port's numerical
precision is low, and 2 for bad input.
"""

from __future__ import annotations

import argparse
import json
import os
from typing import TYPE_CHECKING, NamedTuple

from npyolox._base.files import PathLike
from npyolox._base.outputs import OutputFile
from npyolox.cli.argument_types import parse_comma_list, parse_path
from npyolox.cli.options import (
    add_model_options,
    add_postprocess_options,
    detector_options,
    make_detector,
)
from npyolox.cli.output_file_options import add_output_file_options
from npyolox.cli.printing import escape_unprintable
from npyolox.errors import InputError

if TYPE_CHECKING:
    from npyolox.deploy.detector import Detector
    from npyolox.validate.compare.report import Report


class _ReportFiles(NamedTuple):
    """The files to write the report to. A file that the user did not ask for is ``None``."""

    picture: OutputFile | None
    junit: OutputFile | None
    html: OutputFile | None


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to its parser."""
    _add_port_options(parser)
    _add_report_options(parser)
    add_model_options(parser)
    add_postprocess_options(parser)
    _add_tolerance_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    from npyolox.validate.compare.comparison import compare, presets_to_try

    is_folder = os.path.isdir(arguments.image)
    picture_path = arguments.output  # The parser stores --picture under this name.
    if picture_path and is_folder:
        raise InputError("--picture shows only one photo; for a folder of photos, use --html")
    # The detector uses these photos to check the model's channel order and normalisation. A single
    # photo is not enough for that check.
    sample_photos = arguments.image if is_folder else ()
    detector = make_detector(arguments, photos=sample_photos)
    report_files = _get_report_files(arguments, detector)

    report = compare(
        arguments.image,
        arguments.port_results,
        detector,
        presets=presets_to_try(detector_options(arguments), detector),
        form=arguments.form,
        annotations=arguments.annotations,
        min_agreement=arguments.min_agreement,
        allow=arguments.allow,
        box_tol=arguments.box_tol,
        score_tol=arguments.score_tol,
        input_tol=arguments.input_tol,
        output_tol=arguments.output_tol,
    )

    if arguments.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        for line in report.lines():
            print(escape_unprintable(line))
    _write_report_files(report, report_files, arguments.image)
    return 0 if report.match else 1


def _add_port_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "image",
        type=parse_path,
        metavar="IMAGE",
        help="the photo, or the folder of photos, that the port ran on",
    )
    add(
        "port_results",
        type=parse_path,
        metavar="PORT_RESULTS",
        help="a folder with any of detections.csv, input.npy, output0.npy, output1.npy and so on, "
        "and layers/; or a folder with one such subfolder per photo; or just one of these files. "
        "Tensors may also be .bin, .raw or .txt files. An .onnx file is run as the port",
    )
    add(
        "--form",
        metavar="FIELD=VALUE,...",
        help="describe the format of the port's files, if it cannot be inferred from them: "
        "columns=class:score:y1:x1:y2:x2, box=xyxy|yxyx|ltwh|cxcywh, "
        "units=photo|input|photo-fraction|input-fraction, scores=1|100, dtype=int8|uint8|float16, "
        "scale=S, zero_point=Z, input_scale=S, input_zero_point=Z, transposed=true",
    )
    add(
        "--annotations",
        type=parse_path,
        metavar="FILE",
        help="the COCO annotations that define the image and category ids in the port's results",
    )


def _add_report_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print the report as JSON")
    add("--junit", type=parse_path, metavar="FILE", help="also write the report as JUnit XML")
    add(
        "--html",
        type=parse_path,
        metavar="FILE",
        help="also write the report as an HTML page, with the photos that differ most",
    )
    add_output_file_options(
        parser,
        "-o",
        "--picture",
        help="also save a picture of the matched, missing and extra boxes",
    )


def _add_tolerance_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "tolerances", "By default, the tolerances are derived from the port's measured noise."
    ).add_argument
    add("--box-tol", type=float, metavar="X", help="for box corners, in photo pixels")
    add("--score-tol", type=float, metavar="X", help="for confidence scores")
    add("--input-tol", type=float, metavar="X", help="for the input tensor, in the tensor's units")
    add(
        "--output-tol",
        type=float,
        metavar="X",
        help="for the output tensors; absolute for values up to 1, and relative for larger values",
    )
    add(
        "--min-agreement",
        type=float,
        metavar="X",
        help="accept a port that has low precision but no known bug, if the agreement of its "
        "detections with those of npyolox is at least X (from 0 to 1)",
    )
    add(
        "--allow",
        type=parse_comma_list,
        action="extend",
        default=[],
        metavar="CAUSE,...",
        help="accept a port whose differences these causes explain, such as size-rounding,clip",
    )


def _get_report_files(arguments: argparse.Namespace, detector: Detector) -> _ReportFiles:
    """Return the report files that the user named, after checking that they may be written."""
    from npyolox.io.sources import expand_source

    input_paths: list[PathLike] = [
        *detector.files,
        *expand_source(arguments.image),
        arguments.port_results,
    ]
    if arguments.annotations:
        input_paths.append(arguments.annotations)

    # `input_paths` does not list the files inside the port's folder. No file that is read from that
    # folder ends in .xml or .html, so requiring these suffixes protects the port's files.
    _require_suffix(arguments.junit, ".xml")
    _require_suffix(arguments.html, ".html")

    def get_file(path: str | None) -> OutputFile | None:
        return OutputFile(path, input_paths, arguments.overwrite) if path else None

    return _ReportFiles(
        picture=get_file(arguments.output),
        junit=get_file(arguments.junit),
        html=get_file(arguments.html),
    )


def _require_suffix(report_path: str | None, suffix: str) -> None:
    if report_path and not report_path.lower().endswith(suffix):
        raise InputError(f"{report_path}: the name of this report must end in {suffix}")


def _write_report_files(report: Report, files: _ReportFiles, photo_path: str) -> None:
    if files.junit:
        from npyolox.validate.compare.pages import to_junit

        files.junit.write(to_junit(report))
    if files.html:
        from npyolox.validate.compare.pages import to_html

        files.html.write(to_html(report))
    if files.picture:
        _save_comparison_picture(report, photo_path, files.picture)


def _save_comparison_picture(report: Report, photo_path: str, picture_file: OutputFile) -> None:
    from npyolox.render.encoding import save_picture
    from npyolox.render.verdicts import draw_comparison

    if not report.pictures:
        raise InputError(
            "--picture draws the port's detections, but the port's results contain none; add a "
            "detections file or leave out --picture"
        )
    # `run` allows --picture only for a single photo, so the report has exactly one entry.
    (compared_boxes,) = report.pictures.values()
    save_picture(draw_comparison(photo_path, compared_boxes), picture_file)
