"""The command line of the blind test. The package's docstring explains the commands."""

import argparse
from pathlib import Path

from .generate import generate_split
from .grade import grade_split
from .splits import SPLITS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trial_ports")
    commands = parser.add_subparsers(dest="command", required=True)
    generate = commands.add_parser("generate", help="write the trials of a split into a new folder")
    generate.add_argument("split", choices=SPLITS)
    generate.add_argument("folder", type=Path)
    grade = commands.add_parser("grade", help="run compare on the trials in a folder")
    grade.add_argument("folder", type=Path)
    grade.add_argument("--only", metavar="IDS", help="the trials to grade, such as 003,017")

    arguments = parser.parse_args()
    if arguments.command == "generate":
        generate_split(SPLITS[arguments.split], arguments.folder)
    else:
        grade_split(arguments.folder, arguments.only.split(",") if arguments.only else None)


if __name__ == "__main__":
    main()
