"""Recognise files by their content, because a path does not show whether its file has changed."""

from __future__ import annotations

import hashlib
import os
import stat
from pathlib import Path
from typing import NamedTuple

from npyolox._base.files import file_digest
from npyolox.io.sources import is_video

# A photo up to this size is read once, and its bytes are both hashed and decoded. A larger photo is
# decoded from its file, to save memory. The limit was chosen, not measured.
_MAX_BYTES_READ_AT_ONCE = 4 * 1024 * 1024

# A digest is this many hexadecimal digits (128 bits) of a SHA-256 hash.
DIGEST_LENGTH = 32


class Fingerprint(NamedTuple):
    """The state of a source file at the moment when it was read.

    Attributes:
        stamp: The file's size, times and inode. While these are unchanged, so is the content.
        digest: The digest of the content. It is empty if the content is unknown, as for a pipe.
    """

    stamp: str
    digest: str

    def has_same_content(self, other: Fingerprint) -> bool:
        return bool(self.digest) and self.digest == other.digest


UNKNOWN_CONTENT = Fingerprint(stamp="", digest="")


def take_fingerprint(path: str, earlier: Fingerprint = UNKNOWN_CONTENT) -> Fingerprint:
    """Return a file's fingerprint. The file is not read if it has the stamp of ``earlier``."""
    status = os.stat(path)
    stamp = _make_stamp(status)
    if stamp == earlier.stamp:
        return earlier
    return Fingerprint(stamp, digest_of(path) if stat.S_ISREG(status.st_mode) else "")


def read_source(path: str) -> tuple[bytes | str, Fingerprint]:
    """Return a small photo's bytes, or else the path itself, together with the fingerprint."""
    try:
        # The stamp is taken before the read, so that a change during the read is noticed later.
        status = os.stat(path)
        is_small_file = stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_BYTES_READ_AT_ONCE
        if not is_small_file or is_video(path):
            return path, take_fingerprint(path)
        with open(path, "rb", buffering=0) as file:
            data = file.readall()
    except OSError:  # The error is reported when the path is opened for decoding.
        return path, UNKNOWN_CONTENT
    return data, Fingerprint(_make_stamp(status), digest_of(data))


def digest_of(content: bytes | Path | str) -> str:
    """Return the digest of some bytes, or of the file at a path."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]
    return file_digest(content)[:DIGEST_LENGTH]


def _make_stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
