"""Small helpers for reading the user's files. For writing, see `npyolox._base.outputs`."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from npyolox.errors import InputError

PathLike = str | os.PathLike[str]

# A file is hashed in chunks of this size, so that it never has to fit in memory. The size was
# chosen, not measured.
_HASH_CHUNK_BYTES = 64 * 1024


def read_text(path: PathLike, errors: str = "strict") -> str:
    """Return the text of a UTF-8 file, or raise an `InputError` that names the file.

    A byte order mark is removed, and Windows line endings become plain newlines. ``errors`` says
    how to treat invalid bytes, as in the built-in ``open``.
    """
    not_utf8_message = f"{path}: not UTF-8 text; save it as UTF-8"
    try:
        text = Path(path).read_text(encoding="utf-8-sig", errors=errors)
    except UnicodeDecodeError:
        raise InputError(not_utf8_message) from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    # UTF-16 text and binary data can decode without an error, but they then contain NUL characters.
    if "\0" in text:
        raise InputError(not_utf8_message)
    return text


def parse_json(text: str, source: object) -> Any:
    """Parse JSON, or raise an `InputError` that starts with ``source``, such as the file's path."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:  # Very deep nesting causes a RecursionError.
        raise InputError(f"{source}: not valid JSON: {error}") from None


def file_digest(path: PathLike) -> str:
    """Return the SHA-256 hash of a file's content, in hexadecimal."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(_HASH_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def common_folder(paths: Iterable[str]) -> str:
    """Return the deepest folder that contains all these absolute paths.

    The result is an empty string if there is no such folder, as for paths on two Windows drives.
    """
    try:
        return os.path.commonpath(list(paths))
    except ValueError:
        return ""
