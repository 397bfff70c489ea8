"""This module requests an HTTP or HTTPS address, and offers the reply as a file object.

Python makes the request, and FFmpeg only decodes the body. FFmpeg's own HTTP client hides the
reply's headers, which state whether the body is a photo, a video file or a live MJPEG stream.
"""

from __future__ import annotations

import hashlib
import http.client
import io
import re
import string
import urllib.error
import urllib.request
from enum import Enum
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from npyolox.io.sources import is_video
from npyolox.io.streams.failures import Retry, SourceFailure, describe_status_code
from npyolox.io.streams.options import MAX_SILENCE
from npyolox.io.streams.tls import describe_connection_error, tls_context

# The values below are chosen, not measured.
# A file is not requested again after a failure, so its server may pause for this many seconds.
_MAX_SILENCE_OF_FILE = 120.0
# A larger photo is refused. An endless reply that claims to be a photo thus cannot fill the memory.
_MAX_PHOTO_BYTES = 256 * 2**20
_PHOTO_READ_BYTES = 2**16

# This many bytes at the start of a body are enough for the patterns below.
_SIGNATURE_BYTES = 12
_JPEG_START = b"\xff\xd8\xff"
_PHOTO_SIGNATURE = re.compile(
    rb"\xff\xd8\xff | \x89PNG | GIF8 | BM | II\*\x00 | MM\x00\* | RIFF....WEBP"
    rb"| ....ftyp(?:avif|heic|heix|mif1)",
    re.VERBOSE | re.DOTALL,
)
# Each part of a multipart body starts with a boundary, which is a line that starts with "--".
_BOUNDARY_START = re.compile(rb"\s*--")


class Content(Enum):
    PHOTO = "one photo"
    MJPEG = "a live stream in which each frame is a JPEG in its own part of a multipart body"
    VIDEO = "any other body, which is read as a video file"


class HttpReply:
    """The reply to a request. Creating it sends the request, and raises `SourceFailure` on failure.

    PyAV calls `read`, `seek` and `tell` from FFmpeg's C code, which an exception cannot pass. After
    an error, `read` therefore reports the end of the body, and stores the error in ``failure``.

    Attributes:
        content: What the body contains.
        length: The length of the body in bytes, if the server states it.
        failure: The error that ended the body early, if there was one.
    """

    def __init__(self, url: str, insecure: bool) -> None:
        self._url = url
        self._insecure = insecure
        self._response = _send_request(url, insecure, first_byte=0)
        self._position = 0
        self._needs_new_request = False
        self.length: int | None = self._response.length
        self.failure: SourceFailure | None = None
        self._accepts_ranges = self._response.status == http.HTTPStatus.PARTIAL_CONTENT

        self._unread_start = b""
        while len(self._unread_start) < _SIGNATURE_BYTES:
            chunk = self._receive(_SIGNATURE_BYTES)
            if not chunk:
                break
            self._unread_start += chunk
        self.content = self._identify_content()
        if self.content is Content.MJPEG:
            self._unread_start = _with_first_boundary(self._unread_start)

    def _identify_content(self) -> Content:
        content_type = self._response.headers.get_content_maintype()
        if content_type == "multipart" or _BOUNDARY_START.match(self._unread_start):
            return Content.MJPEG
        # A raw MJPEG video starts like a JPEG photo, so a stated type takes precedence.
        if content_type == "video" or is_video(urlsplit(self._url).path):
            return Content.VIDEO
        if content_type == "image" or _PHOTO_SIGNATURE.match(self._unread_start):
            return Content.PHOTO
        return Content.VIDEO

    def allow_long_pauses(self) -> None:
        """Wait longer for the rest of the body than a live stream may be silent."""
        body_file: Any = self._response.fp
        if body_file is not None:  # It is None once the entire body has been received.
            # urllib has no public way to change the timeout after the headers have arrived.
            body_file.raw._sock.settimeout(_MAX_SILENCE_OF_FILE)

    def read_photo(self) -> bytes:
        """Return the entire body, or raise `SourceFailure`."""
        body = bytearray()
        while chunk := self.read(_PHOTO_READ_BYTES):
            body += chunk
            if max(len(body), self.length or 0) > _MAX_PHOTO_BYTES:
                raise SourceFailure(
                    f"the photo is larger than {_MAX_PHOTO_BYTES // 2**20} MB; download it, and "
                    "give its path",
                    Retry.NOT_AT_START,
                )
        if self.failure:
            raise self.failure
        return bytes(body)

    def read(self, max_bytes: int) -> bytes:
        """Return the bytes that have arrived, and wait only if there are none."""
        if self._unread_start:
            chunk = self._unread_start[:max_bytes]
            self._unread_start = self._unread_start[max_bytes:]
        else:
            chunk = self._receive(max_bytes)
        self._position += len(chunk)
        return chunk

    def _receive(self, max_bytes: int) -> bytes:
        is_past_end = self._needs_new_request and self._position >= (self.length or 0)
        if self.failure or is_past_end:
            return b""
        try:
            if self._needs_new_request:
                self._request_from_position()
            chunk: bytes = self._response.read1(max_bytes)
            if not chunk and self._response.length:  # The response counts the missing bytes.
                raise SourceFailure("the server closed the connection before the stated length")
            return chunk
        except SourceFailure as failure:
            self.failure = failure
        except OSError as error:
            self.failure = describe_connection_error(error, self._url)
        except http.client.HTTPException:
            self.failure = SourceFailure(
                "the server closed the connection in the middle of a reply"
            )
        return b""

    def _request_from_position(self) -> None:
        self._response.close()
        self._response = _send_request(self._url, self._insecure, self._position)
        self._needs_new_request = False
        if self._position > 0 and self._response.status != http.HTTPStatus.PARTIAL_CONTENT:
            raise SourceFailure("the server ignored a request for a part of the file")
        self.allow_long_pauses()

    def seekable(self) -> bool:
        """Return whether `seek` works. FFmpeg needs it for an MP4 whose index is at its end."""
        return self._accepts_ranges and self.length is not None and self.content is Content.VIDEO

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.length or 0}
        new_position = origins[whence] + offset
        if new_position != self._position:
            self._position = new_position
            self._unread_start = b""
            self._needs_new_request = True
        return new_position

    def tell(self) -> int:
        return self._position

    def disconnect(self) -> None:
        self._response.close()


def _with_first_boundary(body_start: bytes) -> bytes:
    """Add the first boundary if a camera has left it out, because FFmpeg requires it."""
    if _BOUNDARY_START.match(body_start):
        return body_start
    if body_start.startswith(_JPEG_START):  # The part's headers are missing too.
        return b"--boundary\r\nContent-Type: image/jpeg\r\n\r\n" + body_start
    return b"--boundary\r\n" + body_start.lstrip()


def _send_request(url: str, insecure: bool, first_byte: int) -> Any:
    """Request the body from this byte on, and return urllib's response."""
    parts = urlsplit(url)
    host_and_port = parts.netloc.rpartition("@")[2]
    # Spaces and non-ASCII letters are escaped. Existing escapes and punctuation stay as they are.
    url_without_login = parts._replace(
        netloc=host_and_port,
        path=quote(parts.path, safe=string.punctuation),
        query=quote(parts.query, safe=string.punctuation),
    ).geturl()

    logins = _LoginOfferedOnce()
    if parts.username is not None:
        user, password = unquote(parts.username), unquote(parts.password or "")
        logins.add_password(None, f"{parts.scheme}://{host_and_port}/", user, password)

    # This list has no handler for ftp: or file:, so a redirect cannot lead to either.
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler(),
        urllib.request.HTTPHandler(),
        urllib.request.HTTPSHandler(context=tls_context(insecure)),
        _DigestLogin(logins),
        _BasicLogin(logins),
        urllib.request.HTTPRedirectHandler(),
        urllib.request.HTTPErrorProcessor(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.UnknownHandler(),
    ):
        opener.add_handler(handler)

    headers = {"Range": f"bytes={first_byte}-", "User-Agent": "npyolox"}
    try:
        request = urllib.request.Request(url_without_login, headers=headers)
        return opener.open(request, timeout=MAX_SILENCE)
    except urllib.error.HTTPError as error:
        error.close()
        raise describe_status_code(error.code) from None
    except urllib.error.URLError as error:
        if isinstance(error.reason, OSError):
            raise describe_connection_error(error.reason, url) from None
        raise SourceFailure(
            "it redirects to an address that is not HTTP", Retry.NOT_AT_START
        ) from None
    except OSError as error:
        raise describe_connection_error(error, url) from None
    except http.client.HTTPException:
        raise SourceFailure(
            "the server does not reply in HTTP; check the scheme and the port",
            Retry.AT_START_IF_NO_TIMEOUT,
        ) from None
    except ValueError:
        raise SourceFailure(
            "the server sent an invalid redirect, or asks for a kind of login that is not "
            "supported; set the camera to Basic or Digest",
            Retry.NOT_AT_START,
        ) from None


class _BasicLogin(urllib.request.HTTPBasicAuthHandler):
    """Ignores a Digest challenge, for which urllib's handler would raise `ValueError`."""

    def http_error_401(self, request: Any, body: Any, code: int, text: str, headers: Any) -> Any:
        if "basic" not in str(headers.get_all("WWW-Authenticate")).lower():
            return None
        return super().http_error_401(request, body, code, text, headers)


class _DigestLogin(urllib.request.HTTPDigestAuthHandler):
    """Adds SHA-256, which newer cameras ask for, and which urllib lacks before Python 3.14."""

    def get_algorithm_impls(self, algorithm: str) -> Any:
        if algorithm != "SHA-256":
            return super().get_algorithm_impls(algorithm)

        def digest(text: str) -> str:
            return hashlib.sha256(text.encode()).hexdigest()

        return digest, lambda secret, data: digest(f"{secret}:{data}")


class _LoginOfferedOnce(urllib.request.HTTPPasswordMgrWithDefaultRealm):
    """Supplies a login only to its own server, and only once for each requested address.

    urllib would repeat a wrong password six times, after which many cameras lock the account.
    """

    def __init__(self) -> None:
        super().__init__()
        self._answered_urls: set[str] = set()

    def find_user_password(self, realm: str | None, authuri: str) -> tuple[str | None, str | None]:
        if authuri in self._answered_urls:
            return None, None
        self._answered_urls.add(authuri)
        return super().find_user_password(realm, authuri)
