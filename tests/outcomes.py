"""Helpers that turn an output folder or a comparison report into plain data for an assertion."""

from pathlib import Path


def read_visible_files(folder):
    """Return the bytes of each file under a folder, keyed by the file's relative path.

    Files whose names start with a dot are left out.
    """
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file() and not path.name.startswith(".")
    }


def cause_ids(report):
    """Return the ids of the causes in a report from `npyolox.compare`, in order.

    `compare` checks another implementation's results against npyolox's. A cause is a mistake in
    that implementation that would explain the differences. A cause's id is a short name.
    """
    return [cause.id for cause in report.causes]
