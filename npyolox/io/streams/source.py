"""This module turns what the user names into a `Source`: its kind, name and whether it is live.

It opens no connection. It also parses ``name=address`` arguments, and files that list them.
"""

from __future__ import annotations

import os
import re
import stat
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from npyolox._base.files import PathLike, read_text
from npyolox._base.urls import is_mistyped_url, is_url, mistyped_url_error
from npyolox.errors import InputError
from npyolox.io.sources import IMAGE_SUFFIXES, is_matching_glob
from npyolox.io.streams.address import HTTP_SCHEMES, check_url, name_for_url

STDIN_ADDRESS = "-"
CAMERA_PREFIX = "camera:"

# Each source has a thread and a connection of its own. The limit is chosen, not measured.
MAX_OPEN_SOURCES = 256

# A name becomes a part of file names, so it has no slash and neither starts nor ends with a dot.
_MAX_NAME_LENGTH = 100
_NAME = re.compile(r"\w(?:[\w .-]*\w)?")

# This pattern matches a control character that no list of paths contains, or the header of the one
# video format that starts as text. It is applied to the first bytes of standard input.
_VIDEO_START = re.compile(rb"[\x01-\x08\x0e-\x1a\x1c-\x1f]|^YUV4MPEG")
_INSPECTED_STDIN_BYTES = 512
_UTF_16_MARKS = (b"\xff\xfe", b"\xfe\xff")


class SourceKind(Enum):
    PATH = "a file or a folder"
    PIPE = "standard input or a FIFO"
    HTTP = "an HTTP or HTTPS address"
    NETWORK = "an address of a streaming protocol, such as RTSP"
    DEVICE = "a camera that is attached to this computer"


@dataclass(frozen=True)
class Source:
    """One input of a stream.

    Attributes:
        name: What results and messages call the source. It contains no secret.
        address: The path, URL or device. A URL may contain secrets, so never print or store it.
        is_live: Whether the source is live. It is None for an HTTP address, whose reply decides.
        bytes_already_read: The start of standard input, if it has been read to recognise a video.
    """

    kind: SourceKind
    name: str
    address: str = field(repr=False)
    is_live: bool | None
    bytes_already_read: bytes = field(default=b"", repr=False)

    @property
    def is_plain_path(self) -> bool:
        """Whether this is an ordinary file or folder, which needs no connection."""
        return self.kind is SourceKind.PATH and not self.is_live

    @property
    def stem(self) -> str:
        """The name in a form that is safe in a file name."""
        if _NAME.fullmatch(self.name):
            return self.name
        safe_name = re.sub(r"\W+", "-", os.path.basename(self.name)).strip("-")
        return safe_name[:_MAX_NAME_LENGTH] or "video"


def parse_source(address: PathLike, name: str | None = None, live: bool = False) -> Source:
    """Return the source that a path, a URL, ``camera:N`` or ``-`` stands for.

    Args:
        name: The source's name in results and messages. By default it is derived from the address.
        live: Whether to treat the source as live even if its address does not say so.
    """
    if name is not None:
        _check_name(name)
    if not isinstance(address, str | os.PathLike):
        raise InputError(
            f"{name or 'a source'}: an address must be a string or a path, such as "
            f'"camera:0"; got {type(address).__name__}'
        )
    address = os.fspath(address)
    if is_url(address):
        return _parse_url(address, name, live)
    if is_mistyped_url(address) and not is_matching_glob(address):
        raise mistyped_url_error(name)
    if address == STDIN_ADDRESS:
        return Source(SourceKind.PIPE, name or "stdin", address, live)

    kind = _kind_of_path(address)
    # A missing file may be a mistyped address, so it is reported by its name if it has one. A live
    # file may still appear, and is reported when it is opened.
    if name and kind is SourceKind.PATH and not live and not os.path.lexists(address):
        raise mistyped_url_error(name)
    if os.path.isdir(address) and (live or name):
        raise InputError(f"{address}: a folder cannot be live or have a name; give it by itself")
    return Source(kind, name or address, address, is_live=live or kind is SourceKind.DEVICE)


def _check_name(name: object) -> None:
    if not isinstance(name, str) or len(name) > _MAX_NAME_LENGTH or not _NAME.fullmatch(name):
        # The name is not quoted, because it may be an address that was put in the wrong place.
        raise InputError(
            f"a source's name must be a string of up to {_MAX_NAME_LENGTH} letters, digits and "
            "underscores, with spaces, dots or hyphens only between them"
        )


def _parse_url(url: str, name: str | None, live: bool) -> Source:
    parts = check_url(url, label=f"the address of {name}" if name else "an address is not valid")
    name = name or name_for_url(parts)
    url = parts.scheme + url[len(parts.scheme) :]  # FFmpeg needs the scheme in lower case.
    if parts.scheme in HTTP_SCHEMES:
        return Source(SourceKind.HTTP, name, url, is_live=True if live else None)
    return Source(SourceKind.NETWORK, name, url, is_live=True)


def _kind_of_path(path: str) -> SourceKind:
    if not os.path.exists(path):
        # A camera that is not plugged in yet is still a camera.
        is_camera = path.startswith((CAMERA_PREFIX, "/dev/video", "/dev/v4l/"))
        return SourceKind.DEVICE if is_camera else SourceKind.PATH
    file_mode = os.stat(path).st_mode
    if stat.S_ISCHR(file_mode) and os.path.realpath(path).startswith("/dev/video"):
        return SourceKind.DEVICE
    # A FIFO carries a photo if it has a photo's suffix. So does a shell's <(...), which is a path
    # under /dev/fd and has no suffix.
    is_photo = path.lower().endswith(IMAGE_SUFFIXES) or path.startswith("/dev/fd/")
    if stat.S_ISFIFO(file_mode) and not is_photo:
        return SourceKind.PIPE
    return SourceKind.PATH


def parse_argument(argument: str, live: bool = False) -> Source:
    """Return the source for ``address`` or ``name=address``.

    The text before the first ``=`` is a name only if it is a valid name, and if it is not the start
    of an existing path, such as ``date=2024/photo.jpg``, or of a glob that matches a file.
    """
    name, equals_sign, address = argument.partition("=")
    if not equals_sign or not _NAME.fullmatch(name.strip()) or os.path.lexists(argument):
        return parse_source(argument, live=live)
    name, address = name.strip(), address.strip()
    if not is_url(address) and not os.path.lexists(address) and is_matching_glob(argument):
        return parse_source(argument, live=live)
    return parse_source(address, name, live)


def read_sources_file(path: PathLike, live: bool = False) -> list[Source]:
    """Read a text file that has one ``address`` or ``name=address`` on each line.

    Blank lines, and lines that start with ``#``, are ignored.
    """
    sources = []
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        entry = line.strip()
        if not entry or entry.startswith("#"):
            continue
        try:
            source = parse_argument(entry, live)
        except InputError as error:
            raise InputError(f"{path}, line {line_number}: {error}") from None
        if source.kind is SourceKind.PATH and not os.path.lexists(source.address):
            # The line is not quoted, because it may be a mistyped address with a password.
            raise InputError(
                f"{path}, line {line_number}: neither an address nor an existing path; write "
                "each line as ADDRESS or NAME=ADDRESS, without quotes"
            )
        sources.append(source)
    if not sources:
        raise InputError(f"{path}: lists no sources; write one ADDRESS or NAME=ADDRESS per line")
    return sources


def find_video_on_stdin(name: str | None = None, live: bool = False) -> Source | None:
    """Wait for the first bytes of standard input, and return its source if they start a video.

    Otherwise return None and consume nothing, so that the caller can read a list of paths.
    """
    buffered_stdin: Any = getattr(sys.stdin, "buffer", None)
    if not hasattr(buffered_stdin, "peek"):
        return None
    first_bytes = buffered_stdin.peek()
    is_utf_16_text = first_bytes.startswith(_UTF_16_MARKS)
    if is_utf_16_text or not _VIDEO_START.search(first_bytes[:_INSPECTED_STDIN_BYTES]):
        return None
    source = parse_source(STDIN_ADDRESS, name, live)
    return replace(source, bytes_already_read=buffered_stdin.read(len(first_bytes)))


def check_sources(sources: Sequence[Source]) -> None:
    """Raise `InputError` if the sources cannot be read together."""
    connected_sources = [source for source in sources if not source.is_plain_path]
    if len(connected_sources) > MAX_OPEN_SOURCES:
        raise InputError(
            f"{len(connected_sources)} addresses were given, but at most {MAX_OPEN_SOURCES} can "
            "be open at once; divide them between several runs"
        )
    pipes = [source.address for source in sources if source.kind is SourceKind.PIPE]
    if len(set(pipes)) < len(pipes):
        raise InputError("a pipe is given twice, but it can be read only once")

    # Names become file names, and some file systems ignore letter case.
    seen_stems = set()
    for source in sources:
        if source.is_plain_path and source.name == source.address:
            continue  # An unnamed file may be given twice.
        if source.stem.casefold() in seen_stems:
            raise InputError(
                f"two sources are called {source.stem}; give each source once, with its own name"
            )
        seen_stems.add(source.stem.casefold())
