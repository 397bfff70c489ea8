"""Choose a command, and turn what goes wrong into one line and an exit status."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from npyolox import __version__
from npyolox.cli.printing import print_message
from npyolox.errors import InputError

COMMANDS = {
    "demo": "check the installation with the embedded model",
    "detect": "find objects in photos, folders and videos",
    "download": "fetch an official model, for instance for an offline machine",
    "inspect": "show how a model is fed and read, with the evidence",
    "prepare": "rewrite an export for deployment",
    "compare": "find where another implementation differs, and why",
    "vectors": "write a conformance kit for a port, or grade its answers",
    "eval": "measure COCO AP of a model or a results file",
    "grid": "plot how cells decode into boxes",
    "profile": "show where the time goes",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. 0 is success, 1 a difference or skipped files, 2 bad usage or input."""
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # names are data, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_message(
                f"npyolox: warning: {message}"
            )
            status = _run(words)
        sys.stdout.flush()
        return status
    except InputError as error:
        print_message(f"npyolox: error: {error}")
        return 2
    except BrokenPipeError:
        _discard_output()
        return 141
    except OSError as error:
        print_message(
            f"npyolox: error: {error.filename or 'standard output'}: {error.strerror or error}"
        )
        _discard_output()
        return 2
    except MemoryError:
        print_message(
            "npyolox: error: out of memory; try fewer --threads, or a smaller model or --imgsz"
        )
        return 2
    except KeyboardInterrupt as interrupt:
        print_message("; ".join(["npyolox: interrupted", *interrupt.args]))
        return 130


def _run(words: list[str]) -> int:
    if words and words[0] in COMMANDS:
        # Only the chosen command is imported, so that none pays for another's libraries.
        command = importlib.import_module(f"npyolox.cli.{words[0]}")
        parser = _Parser(prog=f"npyolox {words[0]}", description=command.__doc__)
        command.configure(parser)
        return int(command.run(parser.parse_intermixed_args(words[1:])))
    parser = _Parser(prog="npyolox", description="Everything around a YOLOX network, in NumPy.")
    parser.add_argument("--version", action="version", version=f"npyolox {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(words)  # prints the help or the version, or raises
    return 2


def _discard_output() -> None:
    """Keep Python from failing again as it flushes a broken standard output on exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
