"""Plot the decode: grid points, the cells behind each detection, their centres and their boxes."""

from __future__ import annotations

import argparse
import re

from npyolox._base.outputs import OutputFile
from npyolox.cli.options import (
    add_model_options,
    add_output_file,
    add_rule_options,
    make_detector,
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", metavar="IMAGE")
    add_output_file(parser, "the plot: .png, .svg or .pdf")
    parser.add_argument(
        "--level", type=int, metavar="N", help="from 0, the finest (default: all in use)"
    )
    parser.add_argument(
        "--cell", type=_cell, action="append", metavar="COLUMN,ROW", help="show this cell"
    )
    add_model_options(parser)
    add_rule_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from npyolox.render.figures import save_figure
    from npyolox.validate.grid import plot_grid

    detector = make_detector(arguments)
    output = OutputFile(arguments.output, [arguments.image, *detector.files], arguments.overwrite)
    figure = plot_grid(arguments.image, detector, level=arguments.level, cells=arguments.cell)
    save_figure(figure, output)
    return 0


def _cell(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+), *(\d+)", text)):
        raise argparse.ArgumentTypeError(f"expected COLUMN,ROW, such as 5,3, got {text!r}")
    return int(match[1]), int(match[2])
