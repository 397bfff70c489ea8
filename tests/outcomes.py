"""What a run or a comparison left, in a form that tests can compare."""

from pathlib import Path


def visible(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def ids(report):
    return [cause.id for cause in report.causes]
