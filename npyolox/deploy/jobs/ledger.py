"""The ledger, a hidden file in the output folder that lists what a run has read and written.

Every output file is written through the ledger, which replaces or deletes a file only if it still
has the content that the run gave it. A user's own files and edits are therefore never lost. A file
is logged before it is written, so the ledger is complete even if the process is killed.

The ledger has one JSON object on each line. There are four kinds:

- ``{"cwd": FOLDER}`` is the working directory from which the source paths start.
- ``{"read": PATH, "stamp": ..., "digest": ..., "as": [...]}`` is a `SourceEntry`.
- ``{"stream": NAME, "next_frame": N}`` is the number at which a stream's frames continue.
- ``{"wrote": NAME, "digest": ..., "synced": ...}`` is an output file. An empty digest means that
  the content is unknown.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from npyolox._base.outputs import LineAppender, atomic_write, sync_to_disk, temporary_path_for
from npyolox.deploy.jobs.fingerprints import Fingerprint, digest_of
from npyolox.deploy.jobs.plan import OutputNames
from npyolox.errors import InputError
from npyolox.io.results.run_files import RunFiles, complete_json_lines

# After a power cut, a file that was not yet on disk is empty or holds zeros. This many bytes are
# checked for that, which is one block of a common file system.
_BLANK_CHECK_BYTES = 4096

# These two stand in the place of a file's digest. No content matches them, so the run neither
# replaces nor deletes the file. The ledger stores both as an empty digest.
DIGEST_OF_UNFINISHED_FILE = ""
DIGEST_OF_EDITED_FILE = ""


class ForeignFileError(InputError):
    """A file is in the way that the run did not write, or that has been edited since."""

    def __init__(self, path: Path | str) -> None:
        super().__init__(
            f"{path} exists, and is not as a run wrote it; move it or choose another folder"
        )


class SourceEntry(NamedTuple):
    """A source file as it was when the run read it, and the names that its results were given."""

    fingerprint: Fingerprint
    names: OutputNames


class Ledger:
    """The ledger of one run, or of one shard. Call `save` before any method that logs a line.

    A file's name is its path within the output folder, with forward slashes.

    Attributes:
        cwd: The working directory from which relative source paths start.
        sources: The entry of each source file, by its path.
        next_frames: The first unused frame number of each stream, by its name.
        digests: The digests that each output file may have, by its name. There are several if the
            process was killed while it replaced or extended the file.
        unsynced: The names of the output files that may not be on disk yet.
    """

    def __init__(self, run: RunFiles) -> None:
        self.run = run
        self.cwd = os.getcwd()
        self.sources: dict[str, SourceEntry] = {}
        self.next_frames: dict[str, int] = {}
        self.digests: dict[str, list[str]] = {}
        self.unsynced: set[str] = set()
        self._log: LineAppender | None = None

    @classmethod
    def load(cls, run: RunFiles) -> Ledger:
        """Read a run's ledger. If the file is missing, the ledger is empty."""
        ledger = cls(run)
        for _, line in complete_json_lines(run.ledger):
            if "cwd" in line:
                ledger.cwd = line["cwd"]
            elif "read" in line:
                fingerprint = Fingerprint(line["stamp"], line["digest"])
                ledger.sources[line["read"]] = SourceEntry(fingerprint, OutputNames(*line["as"]))
            elif "stream" in line:
                ledger.next_frames[line["stream"]] = line["next_frame"]
            else:
                name = run.check_inside_folder(line["wrote"])
                ledger.digests.setdefault(name, []).append(line["digest"])
                if not line["synced"]:
                    ledger.unsynced.add(name)
        return ledger

    def save(self) -> None:
        """Rewrite the file without outdated lines, and open it for logging.

        The lines are sorted, so that a resumed run ends with the same ledger as a fresh run.
        """
        self.close()
        with atomic_write(self.run.ledger) as temporary_path:
            with temporary_path.open("wb") as file:
                file.write(_to_line({"cwd": self.cwd}))
                file.writelines(map(self._source_line, sorted(self.sources)))
                file.writelines(map(self._stream_line, sorted(self.next_frames)))
                for name in sorted(self.digests):
                    file.writelines(self._file_line(name, digest) for digest in self.digests[name])
            sync_to_disk([temporary_path])
        self._log = LineAppender(self.run.ledger)

    def close(self) -> None:
        if self._log:
            self._log.close()
            self._log = None

    def log_source(self, source: str, entry: SourceEntry) -> None:
        """Log a source file. Call this before any of its results is written."""
        self.sources[source] = entry
        self._append(self._source_line(source))

    def log_frame(self, stream_name: str, frame_number: int) -> None:
        """Log that a stream has used a frame number. Call this before the frame is written."""
        self.next_frames[stream_name] = frame_number + 1
        self._append(self._stream_line(stream_name))

    def log_file(self, name: str, digest: str) -> None:
        """Log that a file is about to get the content with this digest."""
        self.digests.setdefault(name, []).append(digest)
        self.unsynced.add(name)
        self._append(self._file_line(name, digest))

    def confirm_file(self, name: str, digest: str) -> None:
        """Note that a file now has the content with this digest, and no longer any earlier one."""
        self.digests[name] = [digest]

    def owns(self, name: str) -> bool:
        """Return whether a file exists and has not been edited since the run wrote it."""
        path = self.run.folder / name
        if name not in self.digests or not _is_regular_file(path):
            return False
        return digest_of(path) in self.digests[name] or self.was_blanked(name)

    def is_present(self, name: str) -> bool:
        """Return whether the run wrote a file that is still there, whether edited or not."""
        was_written = any(self.digests.get(name, ()))
        if not was_written or not os.path.lexists(self.run.folder / name):
            return False
        return not self.was_blanked(name)

    def was_blanked(self, name: str) -> bool:
        """Return whether a power cut has left a file empty or filled with zeros."""
        path = self.run.folder / name
        if name not in self.unsynced or not os.path.isfile(path):
            return False
        with path.open("rb") as file:
            is_blank = not file.read(_BLANK_CHECK_BYTES).strip(b"\0")
        return is_blank and digest_of(path) not in self.digests[name]

    def write(self, name: str, data: bytes) -> None:
        """Write a whole file.

        Raises:
            ForeignFileError: That would replace a file which the run does not own.
        """
        digest = digest_of(data)
        self._refuse_foreign_file(name, digest)
        self.log_file(name, digest)
        path = os.path.join(self.run.folder, name)
        with atomic_write(path) as temporary_path, open(temporary_path, "wb") as file:
            file.write(data)
        self.confirm_file(name, digest)

    @contextlib.contextmanager
    def temporary_file(self, name: str) -> Iterator[Path]:
        """Like `write`, for a file that is too large for memory: yield a path to write it to."""
        # With the name logged, a later run can find the temporary file that a kill leaves behind.
        self.log_file(name, DIGEST_OF_UNFINISHED_FILE)
        with atomic_write(self.run.folder / name) as temporary_path:
            yield temporary_path
            digest = digest_of(temporary_path)
            self._refuse_foreign_file(name, digest)
            self.log_file(name, digest)
        self.confirm_file(name, digest)

    def forget(self, name: str) -> None:
        """Give a file to the user. The run will never replace or delete it."""
        self.digests.pop(name, None)
        self.unsynced.discard(name)

    def delete(self, names: Iterable[str]) -> None:
        """Delete those of these files that the run owns, and forget all of them."""
        for name in list(names):
            if self.owns(name):
                (self.run.folder / name).unlink()
            self.delete_temporary_file(name)
            self.forget(name)
            subfolders = list(Path(name).parents)[:-1]
            with contextlib.suppress(OSError):  # The first folder that is not empty ends the loop.
                for subfolder in subfolders:
                    (self.run.folder / subfolder).rmdir()

    def delete_all_except(self, kept_names: Container[str]) -> None:
        self.delete(name for name in self.digests if name not in kept_names)

    def delete_temporary_file(self, name: str) -> None:
        """Delete what is left if the process was killed while it wrote this file."""
        with contextlib.suppress(OSError):
            temporary_path_for(self.run.folder / name).unlink()

    def sync(self) -> None:
        """Wait until all files of the run are on disk."""
        paths = [os.path.join(self.run.folder, name) for name in self.unsynced]
        sync_to_disk([self.run.folder, *filter(os.path.isfile, paths)])
        self.unsynced.clear()

    def _refuse_foreign_file(self, name: str, new_digest: str) -> None:
        path = os.path.join(self.run.folder, name)
        if not os.path.lexists(path) or self.owns(name):
            return
        already_has_new_content = _is_regular_file(path) and digest_of(path) == new_digest
        if not already_has_new_content:
            raise ForeignFileError(path)

    def _source_line(self, source: str) -> bytes:
        (stamp, digest), names = self.sources[source]
        return _to_line({"read": source, "stamp": stamp, "digest": digest, "as": names})

    def _stream_line(self, stream_name: str) -> bytes:
        return _to_line({"stream": stream_name, "next_frame": self.next_frames[stream_name]})

    def _file_line(self, name: str, digest: str) -> bytes:
        return _to_line({"wrote": name, "digest": digest, "synced": name not in self.unsynced})

    def _append(self, line: bytes) -> None:
        assert self._log, "the ledger must be saved before it can log"
        self._log.append(line)


def _is_regular_file(path: Path | str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)


def _to_line(value: dict[str, Any]) -> bytes:
    return json.dumps(value).encode() + b"\n"
