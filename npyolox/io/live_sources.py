"""What counts as a live source, and how each kind is opened."""

from __future__ import annotations

import io
import os
import re
import stat
import sys
import time
from dataclasses import dataclass, field
from typing import IO, Any, Literal

from npyolox.errors import InputError, hide_credentials
from npyolox.io.sources import IMAGE_SUFFIXES, is_url
from npyolox.io.video import open_input

# What FFmpeg may use to reach each kind of address.
_PROTOCOLS = {
    **dict.fromkeys(("rtsp", "rtsps"), "tcp,tls,udp,rtp"),
    **dict.fromkeys(("http", "https"), "http,https,tcp,tls,httpproxy"),
    **{name: name for name in ("tcp", "udp", "srt")},
    "rtmp": "rtmp,tcp",
}
_CAMERAS = {
    "linux": ("v4l2", "/dev/video{}"),
    "darwin": ("avfoundation", "{}"),
    "win32": ("dshow", "video={}"),
}
# Bytes that no list of paths holds, or the one video format that starts as text.
_VIDEO_START = re.compile(rb"[\x01-\x08\x0e-\x1a\x1c-\x1f]|^YUV4MPEG")
_QUICK_START = {"analyzeduration": "500000"}  # microseconds


@dataclass(frozen=True, repr=False)  # its target may hold a password
class LiveSource:
    """A source that can be read only as it comes.

    Attributes:
        name: What results and messages call it.
        named_at: Since when, by ``time.monotonic``, frames may have piled up in a pipe.
    """

    kind: Literal["network", "camera", "pipe"]
    name: str
    target: str
    named_at: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, source: object) -> LiveSource | None:
        """Return the live source that the user has named, or nothing for any other."""
        if not isinstance(source, str | os.PathLike):
            return None
        if is_url(target := os.fspath(source)):
            scheme, _, rest = target.partition("://")
            name = hide_credentials(target)
            if scheme.lower() not in _PROTOCOLS:
                raise InputError(
                    f"{name}: an address must start with one of {', '.join(_PROTOCOLS)}"
                )
            return cls("network", name, f"{scheme.lower()}://{rest}")
        if target == "-":
            return cls("pipe", "stdin", target) if _stdin_is_video() else None
        if not os.path.exists(target):
            return cls("camera", target, target) if target.startswith("camera:") else None
        mode = os.stat(target).st_mode
        if stat.S_ISCHR(mode) and os.path.realpath(target).startswith("/dev/video"):
            return cls("camera", target, target)
        # A shell's <(...) has no suffix to tell by, and stays a photo.
        photo = target.lower().endswith(IMAGE_SUFFIXES) or target.startswith("/dev/fd/")
        return cls("pipe", target, target) if stat.S_ISFIFO(mode) and not photo else None

    @property
    def stem(self) -> str:
        """A name for its files."""
        plain = (
            self.name.partition("://")[2] if self.kind == "network" else os.path.basename(self.name)
        )
        return re.sub(r"\W+", "-", plain.partition("?")[0]).strip("-")[:60] or "live"

    def open(self, av: Any, timeout: float) -> Any:
        """Return a PyAV container, whose network reads fail after ``timeout`` silent seconds."""
        if self.kind == "network":
            protocols = _PROTOCOLS[self.target.partition("://")[0]]
            reliable = {"rtsp_flags": "prefer_tcp"} if self.target.startswith("rtsp") else {}
            options = {**_QUICK_START, **reliable}
            return open_input(av, self.target, protocols, timeout=timeout, options=options)
        if self.kind == "camera":
            driver, pattern = _CAMERAS.get(sys.platform, _CAMERAS["linux"])
            named = self.target.startswith("camera:")
            device = pattern.format(self.target.removeprefix("camera:")) if named else self.target
            return open_input(av, device, "file", format=driver, timeout=timeout)
        return open_input(av, self._pipe(), "none", options=_QUICK_START)

    def _pipe(self) -> Any:
        if self.target != "-":
            return _Unbuffered(b"", open(self.target, "rb", buffering=0))
        buffer: Any = sys.stdin.buffer
        if buffer.seekable():  # a redirected file, whose index may lie at its end
            return buffer
        return _Unbuffered(buffer.read(len(buffer.peek())), buffer.raw)


class _Unbuffered:
    """Hands over bytes as they come. A buffer would wait for more, and hold a lock at exit."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def read(self, count: int) -> bytes:
        return self._head.read(count) or self._rest.read(count)


def _stdin_is_video() -> bool:
    peek = getattr(getattr(sys.stdin, "buffer", None), "peek", None)
    head = peek()[:512] if peek else b""
    utf_16 = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    return not utf_16 and bool(_VIDEO_START.search(head))
