"""Define the options of a command that writes one file, such as a picture or a plot."""

from __future__ import annotations

import argparse
from collections.abc import Iterable

from npyolox._base.files import PathLike
from npyolox._base.outputs import OutputFile
from npyolox.cli.argument_types import parse_path


def add_output_file_options(
    parser: argparse.ArgumentParser, *flags: str, help: str, required: bool = False
) -> None:
    """Add ``--overwrite`` and an option that names the output file.

    Args:
        parser: The command's parser.
        flags: The flags of the file option, such as ``--plot``. The parsed path is always stored
            as ``output``, so that `get_output_file` finds it for every command.
        help: The help text of the file option.
        required: Whether the user must name an output file.
    """
    parser.add_argument(
        *flags, dest="output", required=required, type=parse_path, metavar="FILE", help=help
    )
    parser.add_argument("--overwrite", action="store_true", help="replace existing output files")


def get_output_file(
    arguments: argparse.Namespace, input_paths: Iterable[PathLike]
) -> OutputFile | None:
    """Return the output file that the user named, or ``None`` if the option was left out.

    `InputError` is raised if the file is one of ``input_paths``, or if the file exists and the user
    did not pass ``--overwrite``. To fail early, a command calls this function before its slow work.
    """
    if arguments.output is None:
        return None
    return OutputFile(arguments.output, input_paths, arguments.overwrite)
