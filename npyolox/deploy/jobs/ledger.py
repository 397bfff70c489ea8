"""What a run has read and written, by content. A path alone says nothing of what lies there now."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import stat
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from npyolox._base.files import file_digest
from npyolox._base.outputs import (
    atomic_write,
    name_file_in_errors,
    sync_to_disk,
    temporary_path_for,
)
from npyolox.errors import InputError
from npyolox.io.results.run_files import RunFiles, complete_json_lines
from npyolox.io.sources import is_video

_HELD_BYTES = 1 << 22  # a larger photo is decoded from its file, to save memory
_DIGEST_LENGTH = 32  # hexadecimal digits


class ForeignFileError(InputError):
    """A file is in the way that the run did not write, or that was edited since."""

    def __init__(self, path: Path | str) -> None:
        super().__init__(
            f"{path} exists, and is not as a run wrote it; move it or choose another folder"
        )


class Fingerprint(NamedTuple):
    """A source as it was when it was read.

    Attributes:
        stamp: Its size, times and inode. While these stay, it need not be read again.
        digest: Of its content; empty for a pipe, which is never the same twice.
        named: What its results are called: the stem of its own files, and its COCO id.
    """

    stamp: str
    digest: str
    named: tuple[Any, ...] = ()

    @classmethod
    def of(cls, path: str, earlier: Fingerprint | None = None) -> Fingerprint:
        """Look at a source now."""
        stamp = _stamp(status := os.stat(path))
        if earlier and earlier.stamp == stamp:
            return earlier
        return cls(stamp, digest_of(path) if stat.S_ISREG(status.st_mode) else "")


def read_source(path: str) -> tuple[bytes | str, Fingerprint]:
    """Return a photo's bytes and their reading. What is not read in one go is left as its path."""
    try:
        status = os.stat(path)  # first, so that a change from now on is seen
        if not stat.S_ISREG(status.st_mode) or status.st_size > _HELD_BYTES or is_video(path):
            return path, Fingerprint.of(path)
        with open(path, "rb", buffering=0) as file:
            data = file.readall()
    except OSError:  # reported when it is opened to be decoded
        return path, Fingerprint("", "")
    return data, Fingerprint(_stamp(status), digest_of(data))


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def digest_of(content: bytes | Path | str) -> str:
    """Return the digest of some bytes, or of a file."""
    whole = (
        hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else file_digest(content)
    )
    return whole[:_DIGEST_LENGTH]


class Appender:
    """A file of whole lines. If the disk is full, no part of a line stays."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("ab", buffering=0)
        self.size = self._file.tell()

    def append(self, line: bytes) -> None:
        rest = line
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except BaseException:
            with name_file_in_errors(self._path):
                self._file.truncate(self.size)
                raise
        self.size += len(line)

    def close(self) -> None:
        self._file.close()


class Ledger:
    """One run's readings, and the files that are its own to replace or delete.

    Attributes:
        cwd: The folder from which its relative sources are meant.
        readings: By source.
        written: By name within the folder: each digest that the run has given that file.
        unsynced: The files that a power cut may yet spoil.
    """

    def __init__(self, run: RunFiles) -> None:
        self.run, self.cwd = run, os.getcwd()
        self.readings: dict[str, Fingerprint] = {}
        self.written: dict[str, tuple[str, ...]] = {}
        self.unsynced: set[str] = set()
        self._log: Appender | None = None

    def load(self) -> Ledger:
        """Read what is on disk."""
        for _, entry in complete_json_lines(self.run.ledger):
            if "cwd" in entry:
                self.cwd = entry["cwd"]
            elif "read" in entry:
                reading = Fingerprint(entry["stamp"], entry["digest"], tuple(entry["as"]))
                self.readings[entry["read"]] = reading
            else:
                self._remember(
                    self.run.check_inside_folder(entry["wrote"]), entry["digest"], entry["synced"]
                )
        return self

    def save(self, sources: Iterable[str]) -> None:
        """Write it anew, in an order that does not depend on the run's history, and log to that."""
        self.close()
        with atomic_write(self.run.ledger) as draft:
            with draft.open("wb") as file:
                file.write(_line({"cwd": self.cwd}))
                file.writelines(self._read_line(s) for s in sources if s in self.readings)
                for name in sorted(self.written):
                    file.writelines(self._wrote_line(name, own) for own in self.written[name])
            sync_to_disk([draft])
        self._log = Appender(self.run.ledger)

    def close(self) -> None:
        if self._log:
            self._log.close()

    def note_reading(self, source: str, reading: Fingerprint) -> None:
        """Log a source, before its first result."""
        self.readings[source] = reading
        self._append(self._read_line(source))

    def has(self, name: str) -> bool:
        """Whether the run has written a file that is still there, edited or not."""
        return any(self.written.get(name, ())) and os.path.lexists(self.run.folder / name)

    def owns(self, name: str) -> bool:
        """Whether a file is there, as the run wrote it."""
        path = self.run.folder / name
        if name not in self.written or not _is_plain_file(path):
            return False
        return digest_of(path) in self.written[name] or self.was_lost(name)

    def was_lost(self, name: str) -> bool:
        """Whether a power cut has left a file's name, but only nothing or zeros in it."""
        path = self.run.folder / name
        if name not in self.unsynced or not os.path.isfile(path):
            return False
        with path.open("rb") as file:
            blank = not file.read(4096).strip(b"\0")
        return blank and digest_of(path) not in self.written[name]

    def write(self, name: str, data: bytes) -> None:
        """Write a file of the run."""
        digest = digest_of(data)
        self._claim(name, digest)
        with atomic_write(os.path.join(self.run.folder, name)) as draft, open(draft, "wb") as file:
            file.write(data)
        self.written[name] = (digest,)

    @contextlib.contextmanager
    def drafting(self, name: str) -> Iterator[Path]:
        """Like `write`, for a file that is too large to hold: give a path to write to."""
        self._note_writing(name, "")  # so that a draft which a kill leaves behind is found
        with atomic_write(self.run.folder / name) as draft:
            yield draft
            self._claim(name, digest := digest_of(draft))
        self.written[name] = (digest,)

    def delete(self, names: Iterable[str]) -> None:
        """Delete those of these files that are as the run wrote them, and forget them all."""
        for name in list(names):
            path = self.run.folder / name
            if self.owns(name):
                path.unlink()
            with contextlib.suppress(OSError):
                temporary_path_for(path).unlink()
            self.written.pop(name, None)
            self.unsynced.discard(name)
            with contextlib.suppress(OSError):  # a folder that holds more stays
                for folder in list(Path(name).parents)[:-1]:
                    (self.run.folder / folder).rmdir()

    def delete_all_but(self, kept: Container[str | None]) -> None:
        """Delete every other file of the run."""
        self.delete(name for name in self.written if name not in kept)

    def sync(self) -> None:
        """Wait until the run's files are on disk."""
        paths = [os.path.join(self.run.folder, name) for name in self.unsynced]
        sync_to_disk([self.run.folder, *filter(os.path.isfile, paths)])
        self.unsynced.clear()

    def _claim(self, name: str, digest: str) -> None:
        """Log a file before it appears, so that it is known after a kill at any moment."""
        path = os.path.join(self.run.folder, name)
        # A file that holds these very bytes loses nothing.
        if os.path.lexists(path) and not (
            self.owns(name) or (_is_plain_file(path) and digest_of(path) == digest)
        ):
            raise ForeignFileError(path)
        self._note_writing(name, digest)

    def _note_writing(self, name: str, digest: str) -> None:
        self._remember(name, digest, synced=False)
        self._append(self._wrote_line(name, digest))

    def _remember(self, name: str, digest: str, synced: bool) -> None:
        self.written[name] = (*self.written.get(name, ()), digest)
        if not synced:
            self.unsynced.add(name)

    def _read_line(self, source: str) -> bytes:
        stamp, digest, named = self.readings[source]
        return _line({"read": source, "stamp": stamp, "digest": digest, "as": named})

    def _wrote_line(self, name: str, digest: str) -> bytes:
        return _line({"wrote": name, "digest": digest, "synced": name not in self.unsynced})

    def _append(self, line: bytes) -> None:
        assert self._log, "save comes first"
        self._log.append(line)


def _is_plain_file(path: Path | str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)


def _line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"
