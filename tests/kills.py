"""Simulate ``kill -9`` inside the test's own process, at an exact step of a job."""

import contextlib
import io
import itertools
import os
from pathlib import Path
from unittest import mock

from npyolox._base.outputs import LineAppender
from npyolox.cli.main import main

# A job changes the files that a later job reads only through these functions.
FUNCTIONS_THAT_CHANGE_FILES = [(os, "replace"), (Path, "unlink"), (LineAppender, "append")]


class Killed(BaseException):
    """This is not an `Exception`, so that the job's error handling does not catch it."""


@contextlib.contextmanager
def killed_after(num_changes):
    """Let this many changes reach the disk. After that, even the job's clean-up has no effect."""
    counter = itertools.count()

    def limit(function):
        def limited_function(*arguments, **options):
            if next(counter) >= num_changes:
                raise Killed
            return function(*arguments, **options)

        return limited_function

    with contextlib.ExitStack() as patches:
        for owner, name in FUNCTIONS_THAT_CHANGE_FILES:
            patches.enter_context(mock.patch.object(owner, name, limit(getattr(owner, name))))
        with contextlib.suppress(Killed):
            yield


def run_detect(*arguments):
    """Run ``npyolox detect`` with the embedded model, and return its exit status and messages."""
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        status = main(["detect", "-m", "shapes", "--threads", "1", *map(str, arguments)])
    return status, messages.getvalue()
