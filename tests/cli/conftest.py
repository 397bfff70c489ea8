"""Fixtures for the tests of ``npyolox detect``."""

import pytest
from open_files import refuse_to_change_open_files


@pytest.fixture
def detect(cli, photos, monkeypatch):
    """Return a function that runs ``npyolox detect`` with ``shapes``, a tiny built-in model.

    The command runs in a temporary folder, in which the ``photos`` fixture has written photos/0.jpg
    to photos/3.jpg, each 320 pixels wide and 240 high. The function's result has the exit
    ``status``, and the printed text as ``out`` and ``err``. Its method ``refused(*fragments)`` is
    true if the command failed with status 2 and a one-line message that contains all the fragments.

    As on Windows, the command cannot delete or replace a file that is open.
    """
    refuse_to_change_open_files(monkeypatch)

    def run_detect(*arguments):
        return cli("detect", "-m", "shapes", *arguments)

    return run_detect
