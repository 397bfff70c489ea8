"""A result file that grows while a stream runs, and that the user may move or edit at any time.

The file is opened anew for every addition. After log rotation has moved or emptied it, the next
addition therefore starts a new file. The digest of each new state is logged in the ledger first, so
even after ``kill -9`` a later job can tell whether the user has edited the file.
"""

from __future__ import annotations

import contextlib
import hashlib
import os

from npyolox._base.outputs import LineAppender
from npyolox.deploy.jobs.fingerprints import DIGEST_LENGTH
from npyolox.deploy.jobs.ledger import DIGEST_OF_EDITED_FILE, Ledger

# The file is hashed in chunks of this size. The size was chosen, not measured.
_CHUNK_BYTES = 1024 * 1024


class GrowingFile:
    """Adds lines to a file in two steps: `announce` logs them, and `commit` writes them.

    Args:
        name: The file's name in the ledger.
        header: The bytes with which a new file starts.
    """

    def __init__(self, ledger: Ledger, name: str, header: bytes = b"") -> None:
        self._ledger = ledger
        self._name = name
        self._path = ledger.run.folder / name
        self._header = header
        self._expected_size: int | None = None
        self._hash = hashlib.sha256()
        self._was_edited = False
        self._unwritten = b""

    def announce(self, lines: bytes) -> None:
        """Log the digest that the file will have once these lines are added."""
        if self._size_on_disk() != self._expected_size:
            # A new file gets its header at once. If a later job finds no file, the user must have
            # moved it, and `complete_interrupted_addition` has nothing to do.
            self._queue(self._examine())
            self.commit()
        self._queue(lines)

    def commit(self) -> None:
        """Write the announced lines."""
        if not self._unwritten:
            return
        with contextlib.closing(LineAppender(self._path)) as appender:
            if appender.size != self._expected_size:  # The file was rotated after `announce`.
                self._queue(self._examine() + self._unwritten)
            appender.append(self._unwritten)
        self._expected_size = appender.size
        self._hash.update(self._unwritten)
        self._unwritten = b""
        if not self._was_edited:
            self._ledger.confirm_file(self._name, self._digest_after(b""))

    def complete_interrupted_addition(self, lines: bytes) -> None:
        """Add these lines if an earlier process announced them but did not write them."""
        if self._size_on_disk() == 0:
            return
        known_digests = list(self._ledger.digests.get(self._name, ()))
        self.announce(b"")
        if self._digest_after(lines) in known_digests:
            self.announce(lines)
            self.commit()

    def _queue(self, lines: bytes) -> None:
        self._unwritten = lines
        if lines and not self._was_edited:
            self._ledger.log_file(self._name, self._digest_after(lines))

    def _examine(self) -> bytes:
        """Find out whether the file was edited, and return what must precede the next line."""
        self._hash = hashlib.sha256()
        self._expected_size = 0
        last_chunk = b""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                self._hash.update(chunk)
                self._expected_size += len(chunk)
                last_chunk = chunk
        if not last_chunk:
            self._was_edited = False
            return self._header

        self._was_edited = self._digest_after(b"") not in self._ledger.digests.get(self._name, ())
        if self._was_edited:
            # The run keeps adding to the file, but without a digest it can never delete the file.
            self._ledger.log_file(self._name, DIGEST_OF_EDITED_FILE)
            self._ledger.confirm_file(self._name, DIGEST_OF_EDITED_FILE)
        return b"" if last_chunk.endswith(b"\n") else b"\n"

    def _digest_after(self, addition: bytes) -> str:
        extended_hash = self._hash.copy()
        extended_hash.update(addition)
        return extended_hash.hexdigest()[:DIGEST_LENGTH]

    def _size_on_disk(self) -> int:
        try:
            return os.path.getsize(self._path)
        except FileNotFoundError:
            return 0
