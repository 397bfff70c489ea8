"""Test how the commands report empty paths, unusable options and errors of the operating system.

The ``cli`` fixture runs a command in an empty temporary folder. ``cli(...).refused(*texts)`` is
true if the command failed with a one-line message that contains the texts. ``shapes`` is the name
of the tiny built-in model. ``npyolox vectors -o kit`` writes test cases into the folder "kit".
"""

import argparse
import errno
import importlib
import os
import subprocess
import sys

import pytest

from npyolox.cli import vectors
from npyolox.cli.main import COMMANDS

# The help shows one of these placeholders for an option that takes a path.
PATH_PLACEHOLDERS = ("FILE", "DIR", "IMAGE", "FILE|A,B")

INSPECT_COMMAND = [sys.executable, "-m", "npyolox", "inspect", "shapes"]


def list_path_options():
    """Return a (command, flag) pair for every option that takes a path."""
    path_options = []
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"npyolox.cli.{command}").configure(parser)
        for action in parser._actions:
            takes_path = action.metavar in PATH_PLACEHOLDERS or action.dest == "model"
            if action.option_strings and takes_path:
                path_options.append((command, action.option_strings[-1]))
    return path_options


@pytest.mark.parametrize(("command", "flag"), list_path_options())
def test_an_empty_path_in_an_option_is_refused(cli, command, flag):
    assert cli(command, flag, "").refused(flag, "the path is empty")


@pytest.mark.parametrize(
    ("arguments", "placeholder"),
    [
        (["compare", "", "port"], "IMAGE"),
        (["compare", "a.jpg", ""], "PORT_RESULTS"),
        (["detect", "a.jpg", ""], "SOURCE"),
        (["eval", "", "a.json"], "IMAGES"),
        (["eval", "photos", ""], "ANNOTATIONS"),
        (["grid", "", "-o", "a.png"], "IMAGE"),
        (["inspect", ""], "MODEL"),
        (["inspect", "shapes", ""], "PHOTOS"),
        (["prepare", "", "-o", "a.onnx"], "MODEL"),
        (["profile", ""], "IMAGE"),
        (["vectors", "", "-o", "kit"], "IMAGE"),
    ],
)
def test_an_empty_path_as_a_positional_argument_is_refused(cli, arguments, placeholder):
    assert cli(*arguments).refused(placeholder, "the path is empty")


def test_the_vectors_command_refuses_json_when_it_writes_test_cases(cli):
    assert cli("vectors", "-o", "kit", "--json").refused("--json", "--check")
    assert not os.path.exists("kit")


@pytest.mark.parametrize("error_number", [errno.EMFILE, errno.EPIPE])
def test_an_os_error_without_a_file_name_is_not_blamed_on_standard_output(
    cli, monkeypatch, error_number
):
    """An error from printing has no file name, but not every such error comes from printing."""
    reason = os.strerror(error_number)

    def fail(arguments):
        raise OSError(error_number, reason)

    monkeypatch.setattr(vectors, "run", fail)
    result = cli("vectors", "-o", "kit")
    assert result.status == 2
    assert result.err == f"npyolox: error: {reason}\n"


@pytest.mark.skipif(sys.platform != "linux", reason="the test writes to /dev/full")
@pytest.mark.parametrize("unbuffered_setting", ["", "1"], ids=["buffered", "unbuffered"])
def test_the_error_for_a_failure_to_print_names_standard_output(unbuffered_setting):
    environment = {**os.environ, "PYTHONUNBUFFERED": unbuffered_setting}
    with open("/dev/full", "w") as full_device:
        process = subprocess.run(
            INSPECT_COMMAND, stdout=full_device, stderr=subprocess.PIPE, text=True, env=environment
        )
    assert process.returncode == 2
    assert process.stderr == "npyolox: error: standard output: No space left on device\n"
