"""This module checks a URL, and derives a name for it that contains no secret.

Cameras and streaming services put passwords and tokens in the login, in the path and in the query
of a URL. A name therefore shows only the scheme, the host and the port, and no message here quotes
the URL.
"""

from __future__ import annotations

import hashlib
import re
from urllib.parse import SplitResult, urlsplit

from npyolox.errors import InputError

HTTP_SCHEMES = ("http", "https")
# An address with one of these schemes is always live.
LIVE_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "srt", "udp", "tcp")
_SCHEMES = LIVE_SCHEMES + HTTP_SCHEMES

_ESCAPE_ADVICE = "in a password, write # as %23, ? as %3F, / as %2F, and [ and ] as %5B and %5D"

# A name ends in a digest of the address. The digest is slow to compute, so that guessing a secret
# from it is slow too. The values are chosen, not measured. Changing them would change stored names.
_DIGEST_ROUNDS = 100_000
_DIGEST_BYTES = 5
_MAX_HOST_LENGTH_IN_NAME = 60


def check_url(url: str, label: str) -> SplitResult:
    """Return the parts of a URL, or raise an `InputError` that starts with ``label``."""
    scheme = url.partition("://")[0].lower()
    if scheme not in _SCHEMES:
        raise InputError(f"{label}: the scheme must be one of {', '.join(_SCHEMES)}")
    if "#" in url:
        raise InputError(f"{label}: a # ends an address; {_ESCAPE_ADVICE}")
    if not url.isprintable():
        raise InputError(f"{label}: it contains a line break or another control character")
    parts = _split_url(url)
    if parts is None:
        raise InputError(f"{label}: its host or port cannot be read; {_ESCAPE_ADVICE}")
    return parts


def _split_url(url: str) -> SplitResult | None:
    """Return the parts of a URL, or None if its host or port is invalid.

    The caller raises its own error outside this function, because Python's error quotes the invalid
    port, which is often the start of a password, and would stay attached as the context.
    """
    try:
        parts = urlsplit(url)
        _ = parts.port  # Reading the port checks it.
        (parts.hostname or "").encode("idna")  # This fails for an empty or overlong part of a name.
    except ValueError:
        return None
    listens_on_all_interfaces = parts.scheme in ("udp", "tcp", "srt") and parts.port is not None
    return parts if parts.hostname or listens_on_all_interfaces else None


def name_for_url(parts: SplitResult) -> str:
    """Return a name such as ``rtsp-10.0.0.5-554-1a2b3c4d5e``, which is also a safe file name.

    The digest covers all of the URL except the password of the login. Two channels of one recorder
    thus get different names, and a new password leaves the name unchanged.
    """
    identity = (parts.scheme, parts.username, parts.hostname, parts.port, parts.path, parts.query)
    identity_bytes = "\n".join(str(part) for part in identity).encode()
    digest = hashlib.pbkdf2_hmac("sha256", identity_bytes, b"npyolox", _DIGEST_ROUNDS)

    words = [parts.scheme]
    if parts.hostname and not may_have_unescaped_password(parts):
        words.append(re.sub(r"[^a-z0-9.]+", "-", parts.hostname)[:_MAX_HOST_LENGTH_IN_NAME])
        if parts.port is not None:
            words.append(str(parts.port))
    words.append(digest[:_DIGEST_BYTES].hex())
    return "-".join(words)


def may_have_unescaped_password(parts: SplitResult) -> bool:
    """Return whether the apparent host and port may really be a part of the login.

    In ``rtsp://me:12/34@camera``, for example, the host is ``me`` and the port is 12.
    """
    return "@" in parts.path or "@" in parts.query


def advice_for_unreachable_host(url: str) -> str:
    """Return what the user should check if the host of a URL cannot be reached."""
    if may_have_unescaped_password(urlsplit(url)):
        return f"the address has an @ after its host; {_ESCAPE_ADVICE}"
    return "check the host and the port, and that the camera is on"
