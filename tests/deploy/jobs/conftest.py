"""Fixtures for the tests of output folders."""

import pytest
from open_files import refuse_to_change_open_files


@pytest.fixture(autouse=True)
def open_files_are_locked(monkeypatch):
    """Run every test of this folder under the rule of Windows that an open file cannot go away."""
    refuse_to_change_open_files(monkeypatch)


@pytest.fixture
def detect(cli, photos):
    """Return a function that runs ``npyolox detect`` with the embedded ``shapes`` model.

    The command runs in a temporary folder that contains photos/0.jpg to photos/3.jpg.
    """
    return lambda *arguments: cli("detect", "-m", "shapes", *arguments)
