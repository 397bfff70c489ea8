"""Make Linux refuse to delete, rename or replace a file that is open, as Windows does."""

import contextlib
import errno
import os
from pathlib import Path

DESCRIPTORS_FOLDER = Path("/proc/self/fd")


def list_open_files():
    """Return the real path of each file that this process has open."""
    paths = set()
    for descriptor in os.listdir(DESCRIPTORS_FOLDER):
        with contextlib.suppress(OSError):  # The descriptor may have been closed in the meantime.
            paths.add(os.readlink(f"{DESCRIPTORS_FOLDER}/{descriptor}"))
    return paths


def refuse_to_change_open_files(monkeypatch):
    """Patch the functions of `os` that `pathlib` and `shutil` also use."""
    if not DESCRIPTORS_FOLDER.is_dir():
        return  # Windows needs no patch, and macOS does not list open files here.

    def guard(function):
        def guarded_function(*paths, **options):
            open_files = list_open_files()
            for path in map(os.fsdecode, paths):
                if os.path.realpath(path) in open_files:
                    raise PermissionError(errno.EACCES, "The file is in use", path)
            return function(*paths, **options)

        return guarded_function

    for name in ("unlink", "remove", "rename", "replace"):
        monkeypatch.setattr(os, name, guard(getattr(os, name)))
