"""Write output files safely.

This module gives the commands three guarantees:

- A file is written completely or not at all. The data goes to a temporary file, which is renamed
  to the final name on success.
- An output never replaces one of the command's inputs.
- An output never replaces anything but a regular file. A device or a named pipe is left alone.

A command that writes a single file uses `OutputFile`. Batch jobs, which write many files, call
`atomic_write` and the other functions of this module directly.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from npyolox._base.files import PathLike
from npyolox.errors import InputError

# Up to this many files are flushed to disk one by one. For more files, a single os.sync call is
# faster, although it flushes the whole system. The limit was chosen, not measured.
_MAX_FILES_TO_SYNC_INDIVIDUALLY = 50

# A temporary file's name contains this many hexadecimal digits (64 bits) of the final name's hash.
_TEMPORARY_NAME_DIGITS = 16


class OutputFile:
    """A file that a command will write.

    The constructor checks that the path is acceptable, so that a command can fail before it has
    done any work.

    Args:
        path: The path as the user gave it. If it is a symbolic link, the link's target is written.
        inputs: The files that the command reads. The output must not be one of them.
        overwrite: Whether an existing file may be replaced.

    Attributes:
        name: The path as the user gave it, for use in messages.
    """

    def __init__(
        self, path: PathLike, inputs: Iterable[PathLike] = (), overwrite: bool = False
    ) -> None:
        self.name = os.fspath(path)
        self._real_path = os.path.realpath(path)
        refuse_to_overwrite_inputs(
            [self._real_path], inputs, f"{self.name} is also an input; choose another output"
        )
        # A path that ends in "/", "." or ".." denotes a folder, even if that folder does not exist.
        is_written_as_folder = os.path.basename(self.name) in ("", ".", "..")
        if is_written_as_folder or os.path.isdir(self._real_path):
            raise InputError(f"{self.name} is a folder; give the name of a file")
        # Both paths are checked, because they can lead to different files. For example, only the
        # resolved path of "missing/../pipe" exists.
        _refuse_non_regular_file(self.name, follow_symlinks=True)
        _refuse_non_regular_file(self._real_path, follow_symlinks=True)
        if os.path.exists(self._real_path) and not overwrite:
            raise InputError(f"{self.name} exists; pass --overwrite or choose another name")

    @contextlib.contextmanager
    def temporary_file(self) -> Iterator[Path]:
        """Yield a temporary path for the caller to write the content to.

        If the ``with`` block succeeds, the file is flushed to disk and gets its final name.
        """
        with atomic_write(self._real_path, writer_id=str(os.getpid())) as temporary_path:
            yield temporary_path
            sync_to_disk([temporary_path])
        # `sync_to_disk` flushed the folder before the rename, so the new name is not on disk yet.
        _sync_path(os.path.dirname(self._real_path))

    def write(self, data: bytes) -> None:
        """Write ``data`` as the complete content of the file."""
        with self.temporary_file() as temporary_path:
            temporary_path.write_bytes(data)


class LineAppender:
    """An open file that grows by whole lines. If the disk is full, no part of a line is left.

    Attributes:
        size: The size of the file in bytes.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("ab", buffering=0)
        self.size = self._file.tell()

    def append(self, lines: bytes) -> None:
        """Write one or more lines, without buffering."""
        unwritten = lines
        try:
            while unwritten:
                num_written = self._file.write(unwritten)
                unwritten = unwritten[num_written:]
        except BaseException:
            with name_file_in_errors(self._path):
                self._file.truncate(self.size)
                raise
        self.size += len(lines)

    def close(self) -> None:
        self._file.close()


@contextlib.contextmanager
def atomic_write(path: PathLike, writer_id: str = "") -> Iterator[Path]:
    """Yield a temporary path to write to, and rename that file to ``path`` on success.

    Missing parent folders are created. If the ``with`` block raises an exception, the temporary
    file is deleted and ``path`` is left unchanged.

    Args:
        path: The final path of the file.
        writer_id: Text to include in the temporary name, so that two processes that write the same
            ``path`` do not share a temporary file. A caller that holds a lock needs no id.
    """
    temporary_path = temporary_path_for(path, writer_id)
    try:
        _refuse_non_regular_file(path, follow_symlinks=False)
        folder = _parent_folder(path)
        if not os.path.isdir(folder):
            os.makedirs(folder, exist_ok=True)
        yield temporary_path
        os.replace(temporary_path, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
        if isinstance(error, OSError):
            # The user does not know the temporary name, so report the final name instead.
            temporary_names = (str(temporary_path), os.path.abspath(temporary_path))
            if error.filename is None or str(error.filename) in temporary_names:
                error.filename = os.fspath(path)
        raise


@contextlib.contextmanager
def name_file_in_errors(path: PathLike) -> Iterator[None]:
    """If the ``with`` block raises an `OSError` without a file name, set that name to ``path``.

    Errors from writing to an open file, such as "No space left on device", have no file name.
    """
    try:
        yield
    except OSError as error:
        if not error.filename:
            error.filename = os.fspath(path)
        raise


def write_text(path: Path, pieces: Iterable[str]) -> None:
    """Write text as UTF-8, with unchanged line endings on every system."""
    # With "surrogateescape", a file name that is not valid UTF-8 keeps its original bytes.
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        file.writelines(pieces)


def find_unused_path(path: Path) -> Path:
    """Return the first of ``a.txt``, ``a-2.txt``, ``a-3.txt`` and so on that does not exist."""
    candidate = path
    number = 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{path.stem}-{number}{path.suffix}")
    return candidate


def temporary_path_for(path: PathLike, writer_id: str = "") -> Path:
    """Return the hidden temporary file, next to ``path``, that `atomic_write` writes to."""
    folder, name = os.path.split(path)
    # The final name is hashed rather than extended, because it may already have the maximum length
    # that the file system allows.
    name_hash = hashlib.sha256(os.fsencode(name)).hexdigest()[:_TEMPORARY_NAME_DIGITS]
    return Path(folder, f".{name_hash}{writer_id}.part")


def sync_to_disk(paths: Collection[PathLike]) -> None:
    """Flush these files and their folders to disk, so that the files survive a power failure."""
    if len(paths) > _MAX_FILES_TO_SYNC_INDIVIDUALLY and hasattr(os, "sync"):
        os.sync()
        return
    for path in paths:
        _sync_path(path)
    # A file's name is stored in its folder, which has to be flushed separately.
    for folder in {_parent_folder(path) for path in paths}:
        _sync_path(folder)


def refuse_to_overwrite_inputs(
    outputs: Iterable[PathLike], inputs: Iterable[PathLike], message: str
) -> None:
    """Raise `InputError` if an output is the same file as an input.

    The check also recognises a file that is reached through a different path or through a link.
    ``message`` is the text of the error, in which ``{}`` stands for the path of the output.
    """
    outputs_by_file_id = {_get_file_id(path): path for path in outputs if os.path.exists(path)}
    if not outputs_by_file_id:
        return
    for input_path in inputs:
        if not os.path.exists(input_path):
            continue
        output_path = outputs_by_file_id.get(_get_file_id(input_path))
        if output_path is not None:
            raise InputError(message.replace("{}", os.fspath(output_path)))


def _get_file_id(path: PathLike) -> tuple[int, int]:
    """Return the device and inode numbers, which are the same for every path to a file."""
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _parent_folder(path: PathLike) -> str:
    return os.path.dirname(path) or "."


def _refuse_non_regular_file(path: PathLike, follow_symlinks: bool) -> None:
    """Raise `InputError` if ``path`` exists and is not a regular file."""
    try:
        status = os.stat(path, follow_symlinks=follow_symlinks)
    except FileNotFoundError:
        return
    if not stat.S_ISREG(status.st_mode):
        raise InputError(
            f"{path} is not a regular file, so npyolox will not replace it; choose another name"
        )


def _sync_path(path: PathLike) -> None:
    """Flush one file or folder to disk."""
    # Windows cannot open a folder, and only flushes a file that is open for writing.
    is_windows = os.name == "nt"
    if is_windows and os.path.isdir(path):
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot flush a folder, so only a failure on a file is reported.
        if not os.path.isdir(path):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        os.close(descriptor)
