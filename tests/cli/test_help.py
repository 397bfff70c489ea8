"""Test the help texts of the command line, and ``--version``."""

import subprocess
import sys

import pytest

from npyolox import LAYOUTS, PRESETS, RECIPES, Layout, Preset, Recipe
from npyolox.cli.main import COMMANDS, main

# This program runs npyolox with the arguments that it is given, and fails if a library that is
# slow to import was loaded. It needs a new process, because the tests have loaded those libraries.
IMPORT_CHECK_PROGRAM = """
import contextlib, sys
from npyolox.cli.main import main

with contextlib.suppress(SystemExit):
    main()
assert set(sys.modules).isdisjoint({"numpy", "onnxruntime", "PIL"})
"""


def get_help(capsys, *command):
    """Return the text that ``npyolox [COMMAND] --help`` prints."""
    with pytest.raises(SystemExit) as raised:
        main([*command, "--help"])
    assert raised.value.code == 0
    return capsys.readouterr().out


def test_the_program_has_a_help_text(capsys):
    assert get_help(capsys).startswith("usage: npyolox")


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_a_help_text(capsys, command):
    assert get_help(capsys, command).startswith(f"usage: npyolox {command}")


def test_a_new_layout_recipe_or_preset_appears_in_the_help(capsys, monkeypatch):
    """Each of these is a named group of settings.

    A layout says how a model's outputs are arranged, a recipe says how a photo is preprocessed, and
    a preset holds post-processing rules.
    """
    monkeypatch.setenv("COLUMNS", "1000")  # A wide terminal prevents line breaks in the help.
    monkeypatch.setitem(LAYOUTS, "new-layout", Layout())
    monkeypatch.setitem(RECIPES, "new-recipe", Recipe())
    monkeypatch.setitem(PRESETS, "new-preset", Preset(conf=0.12, iou=0.34))

    help_text = get_help(capsys, "detect")
    assert "new-layout" in help_text
    assert "new-recipe" in help_text
    assert "new-preset (conf 0.12, iou 0.34)" in help_text


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_import_no_slow_libraries(flag):
    subprocess.run([sys.executable, "-c", IMPORT_CHECK_PROGRAM, flag], check=True)
