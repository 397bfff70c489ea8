"""Writing files: whole or not at all, and never over an input or a special file."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from npyolox._base.files import PathLike
from npyolox.errors import InputError

_SYNCED_ONE_BY_ONE = 50  # files; more are flushed much sooner all at once


class OutputFile:
    """A file that a command is to write. It is checked at once, before any work is done.

    Args:
        path: As the user spelled it. A link is written through.
        inputs: The files that the command reads.
        overwrite: Whether an existing file may be replaced.
    """

    def __init__(
        self, path: PathLike, inputs: Iterable[PathLike] = (), overwrite: bool = False
    ) -> None:
        self.name = os.fspath(path)
        self._path = os.path.realpath(path)
        refuse_to_overwrite_inputs(
            [self._path], inputs, f"{self.name} is also an input; choose another output"
        )
        if os.path.basename(self.name) in ("", ".", "..") or os.path.isdir(self._path):
            raise InputError(f"{self.name} is a folder; give a file's name")
        for spelling in self.name, self._path:
            _refuse_special(spelling, follow_links=True)
        if os.path.exists(self._path) and not overwrite:
            raise InputError(f"{self.name} exists; pass --overwrite or choose another name")

    @contextlib.contextmanager
    def temporary_file(self) -> Iterator[Path]:
        """Give a path to write to. The file is on disk under its own name when this ends."""
        with atomic_write(self._path, owner=str(os.getpid())) as draft:
            yield draft
            sync_to_disk([draft])
        _sync_one(os.path.dirname(self._path))

    def write(self, data: bytes) -> None:
        """Write the whole file."""
        with self.temporary_file() as draft:
            draft.write_bytes(data)


@contextlib.contextmanager
def atomic_write(path: PathLike, owner: str = "") -> Iterator[Path]:
    """Give a hidden path to write to, which takes the final name only if all goes well.

    Every output is written through this. ``owner`` sets apart the drafts of writers that hold no
    lock. An error names the final file.
    """
    draft = temporary_path_for(path, owner)
    try:
        _refuse_special(path, follow_links=False)
        if not os.path.isdir(folder := os.path.dirname(path) or "."):
            os.makedirs(folder, exist_ok=True)
        yield draft
        os.replace(draft, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and str(error.filename) in (
            "None",
            str(draft),
            os.path.abspath(draft),
        ):
            error.filename = os.fspath(path)
        raise


@contextlib.contextmanager
def name_file_in_errors(path: PathLike) -> Iterator[None]:
    """Name a file in the errors of writing to it, which come without a name."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or os.fspath(path)
        raise


def temporary_path_for(path: PathLike, owner: str = "") -> Path:
    """Return where a file lies while it is written."""
    folder, name = os.path.split(path)
    # A digest, since the final name may be as long as a name can be.
    return Path(folder, f".{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}{owner}.part")


def sync_to_disk(paths: Collection[PathLike]) -> None:
    """Wait until these files, and their names, would survive a power cut."""
    if len(paths) > _SYNCED_ONE_BY_ONE and hasattr(os, "sync"):
        os.sync()
        return
    for path in (*paths, *{os.path.dirname(path) or "." for path in paths}):
        _sync_one(path)


def refuse_to_overwrite_inputs(
    outputs: Iterable[PathLike], inputs: Iterable[PathLike], message: str
) -> None:
    """Raise if an output is one of the inputs, by any spelling or link. ``{}`` stands for it."""
    existing = {_identity(path): path for path in outputs if os.path.exists(path)}
    for path in inputs if existing else ():
        if os.path.exists(path) and _identity(path) in existing:
            raise InputError(message.replace("{}", os.fspath(existing[_identity(path)])))


def _identity(path: PathLike) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _refuse_special(path: PathLike, follow_links: bool) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(path, follow_symlinks=follow_links).st_mode):
            raise InputError(f"{path} is not a regular file, and is never replaced; choose another")


def _sync_one(path: PathLike) -> None:
    windows = os.name == "nt"
    if windows and os.path.isdir(path):  # it cannot open a folder, and syncs only what it may write
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not os.path.isdir(path):  # some file systems cannot sync a folder
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        os.close(descriptor)
