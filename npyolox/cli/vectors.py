"""Write a conformance kit for a port in any language, or grade the port's answers.

Without an IMAGE, --stage, --recipe, --preset and --layout select cases, to write or to grade.
With --check, exit status 1 means that a case failed.
"""

from __future__ import annotations

import argparse
import json
from collections import Counter

from npyolox.cli.options import (
    add_model_options,
    add_rule_options,
    comma_list,
    detector_options,
    make_detector,
)
from npyolox.cli.printing import escape_unprintable
from npyolox.errors import InputError
from npyolox.validate.kit.selection import STAGES, CaseSelection


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "image", nargs="?", metavar="IMAGE", help="with -m: dump every stage for it"
    )
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("-o", "--output", metavar="DIR", help="write the kit to this new folder")
    action.add_argument("--check", metavar="DIR", help="grade the answers in this kit")
    parser.add_argument("--json", action="store_true", help="print the grades as JSON")
    parser.add_argument(
        "--stage",
        type=comma_list,
        action="extend",
        metavar="S,...",
        help=f"only these of {', '.join(STAGES)} (default: all)",
    )
    add_model_options(parser)
    add_rule_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from npyolox.validate.kit.cases import standard_cases
    from npyolox.validate.kit.folder import grade_kit, write_kit
    from npyolox.validate.kit.model_cases import model_cases

    options, stages = detector_options(arguments), arguments.stage or STAGES
    if arguments.image and arguments.output:
        cases = model_cases(make_detector(arguments).pipeline, arguments.image, "model")
        selection = CaseSelection(stages)
    elif arguments.image or set(options) - {"recipe", "preset", "layout"}:
        raise InputError("a model and its options go with -o DIR and an IMAGE")
    else:
        cases, selection = standard_cases(), CaseSelection(stages, **options)

    if arguments.output:
        chosen = [case for case in cases if selection.includes(case.stage, case.settings)]
        if not chosen:
            raise InputError("no case has that stage, recipe, preset and layout")
        print(
            escape_unprintable(
                f"Wrote {write_kit(arguments.output, chosen)} cases to {arguments.output}"
            )
        )
        return 0

    grades = grade_kit(arguments.check, selection)
    counts = Counter(grade.verdict for grade in grades)
    if arguments.json:
        print(json.dumps([grade._asdict() for grade in grades], indent=2))
    else:
        for case, verdict, reason in grades:
            if verdict != "skipped":
                print(escape_unprintable(f"{verdict}  {case}" + (f": {reason}" if reason else "")))
        print(
            f"{counts['pass']} passed, {counts['fail']} failed, {counts['skipped']} in "
            "stages with no answers"
        )
    return int(counts["fail"] > 0)
