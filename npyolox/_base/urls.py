"""Recognise a network address where a path is expected, and refuse it without quoting it.

An address may hold a password or a token in any of its parts.
"""

from __future__ import annotations

import os
import re

from npyolox.errors import ImageError

# The scheme needs at least two characters, so that a Windows drive such as C:// is not a URL.
_URL_START = re.compile(r"[A-Za-z][\w+]+://")
# This pattern finds an address that has a typing mistake, and that may still contain a secret.
_MISTYPED_URL = re.compile(
    r"""
    \w\w:// | \b(?:rtsps?|rtmps?|https?|srt)(?::[/\\]|//)  # text before it, or a missing character
    | (?<!^[a-z]):.+@                                      # user:password@camera, but not C:\a@b
    | \?[\w.-]+=                                           # a query: camera/stream?token=abc
    """,
    re.VERBOSE | re.IGNORECASE,
)

NEITHER_FILE_NOR_ADDRESS = (
    "neither a file nor a valid address; check the path, or write an address as rtsp://HOST/PATH "
    "and pass it as a string"
)


def is_url(source: str) -> bool:
    """Return whether a source is a URL, such as ``rtsp://camera/1``."""
    return _URL_START.match(source) is not None


def is_mistyped_url(source: str) -> bool:
    """Return whether a source is neither a URL nor an existing path, but resembles a URL."""
    return bool(_MISTYPED_URL.search(source)) and not is_url(source) and not os.path.lexists(source)


def mistyped_url_error(name: str | None = None) -> ImageError:
    """Return the error for a mistyped URL. It does not quote the URL, which may hold secrets."""
    return ImageError(f"{name or 'a source'} is {NEITHER_FILE_NOR_ADDRESS}")


def refuse_url(source: object) -> None:
    """Raise `ImageError` if a URL appears where only files are accepted, without quoting it."""
    if not isinstance(source, str | os.PathLike):
        return
    path = os.fspath(source)
    if is_url(path):
        raise ImageError(
            "a URL is not opened here, only files are; give the URL itself to `npyolox detect`, or "
            "to Detector.stream alone, in a list or in a dict"
        )
    if is_mistyped_url(path):
        raise mistyped_url_error()
