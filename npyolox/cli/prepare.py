"""Rewrite an export for deployment: dynamic batch and size, raw heads, exact speed-ups, and
metadata that makes the probe needless. Each step is kept only if the detections stay the same.
With --int8 it is also quantised, if it then agrees with the float model and is faster.
"""

from __future__ import annotations

import argparse

from npyolox.cli.options import add_model_options, add_output_file, make_detector
from npyolox.cli.printing import escape_unprintable, print_message, print_table
from npyolox.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser, flag=False)
    add_output_file(parser, "the model to write")
    parser.add_argument(
        "--check-image",
        action="append",
        default=[],
        metavar="IMAGE",
        help="also check on this photo",
    )
    parser.add_argument(
        "--no-branches", action="store_true", help="add no If nodes, for other runtimes"
    )
    parser.add_argument(
        "--photos",
        action="append",
        default=[],
        metavar="DIR",
        help="photos like those that it will see, to settle its recipe on; no labels are needed",
    )
    add = parser.add_argument_group("int8").add_argument
    add("--int8", action="store_true", help="also quantise to 8 bits; needs --photos")
    add(
        "--min-agreement",
        type=float,
        metavar="X",
        help="the least agreement with the float model (default: 0.9, about one point of AP)",
    )


def run(arguments: argparse.Namespace) -> int:
    from npyolox.deploy.prepare.steps import prepare

    if arguments.int8 and not arguments.photos:
        raise InputError("--int8 is calibrated and checked on your photos; add --photos DIR")
    if arguments.min_agreement is not None and not arguments.int8:
        raise InputError("--min-agreement is the gate of --int8; add that")
    gate = {} if arguments.min_agreement is None else {"min_agreement": arguments.min_agreement}
    outcomes = prepare(
        make_detector(arguments, photos=arguments.photos),
        arguments.output,
        check_images=arguments.check_image,
        branches=not arguments.no_branches,
        int8=arguments.int8,
        photos=arguments.photos,
        on_progress=lambda step: print_message(f"npyolox: {step}") if arguments.int8 else None,
        overwrite=arguments.overwrite,
        **gate,
    )
    print_table(outcomes.items(), left=2)
    same = "" if arguments.int8 else ", which gives the original's detections"
    print(escape_unprintable(f"Wrote {arguments.output}{same}."))
    return 0
