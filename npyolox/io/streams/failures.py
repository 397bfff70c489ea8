"""This module turns the errors of FFmpeg and of sockets into a cause and a fix for the user.

The text of those errors often quotes the address, with its password. Only their types and error
numbers are used here, and the original error never reaches the user, not even as a context.
"""

from __future__ import annotations

import errno
import socket
from enum import Enum, auto
from http import HTTPStatus
from typing import Any

from npyolox.io.streams.address import advice_for_unreachable_host


class Retry(Enum):
    """Whether a source that has not yet given a frame is tried again after a failure.

    A live source that has given a frame is tried again after any failure.
    """

    # The source may be starting up, so it is tried until the connect timeout has passed.
    AT_START_UNTIL_TIMEOUT = auto()
    # The address is probably wrong, so it is tried again only if the connect timeout is unlimited.
    AT_START_IF_NO_TIMEOUT = auto()
    # Another attempt cannot succeed, and repeated logins can lock a camera's account.
    NOT_AT_START = auto()


class SourceFailure(Exception):
    """A connection could not be made, or has broken. The text contains no secret."""

    def __init__(self, cause: str, retry: Retry = Retry.AT_START_UNTIL_TIMEOUT) -> None:
        super().__init__(cause)
        self.cause = cause
        self.retry = retry

    @property
    def may_need_fix(self) -> bool:
        """Whether the cause is probably a wrong setting, and not a source that is starting up."""
        return self.retry is not Retry.AT_START_UNTIL_TIMEOUT


def silence_failure() -> SourceFailure:
    return SourceFailure("no data arrives")


def login_failure(server_reply: str) -> SourceFailure:
    return SourceFailure(
        f"the server refused the login ({server_reply}); check the user name and the password",
        Retry.NOT_AT_START,
    )


def describe_status_code(code: int) -> SourceFailure:
    """Return the failure for an error code of HTTP. RTSP uses the same codes."""
    if code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return login_failure(f"status {code}")
    if code == HTTPStatus.NOT_FOUND:
        return SourceFailure(
            "the server has nothing at this path (status 404); check the path, and that the "
            "camera is publishing",
            Retry.AT_START_IF_NO_TIMEOUT,
        )
    if code >= HTTPStatus.INTERNAL_SERVER_ERROR or code == HTTPStatus.TOO_MANY_REQUESTS:
        return SourceFailure(f"the server is busy or has failed (status {code})")
    return SourceFailure(
        f"the server refused the request (status {code}); check the path and its parameters",
        Retry.AT_START_IF_NO_TIMEOUT,
    )


def describe_socket_error(error: OSError, url: str) -> SourceFailure:
    """Return the failure for an error of the operating system on a network connection."""
    if isinstance(error, TimeoutError):
        return silence_failure()
    if isinstance(error, socket.gaierror):
        return SourceFailure(f"the host name is not known; {advice_for_unreachable_host(url)}")
    if isinstance(error, ConnectionRefusedError):
        return SourceFailure(f"the connection was refused; {advice_for_unreachable_host(url)}")
    if error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH):
        return SourceFailure(f"the host cannot be reached; {advice_for_unreachable_host(url)}")
    if isinstance(error, ConnectionError):
        return SourceFailure("the server closed the connection")
    return SourceFailure(f"the connection failed: {error.strerror or type(error).__name__}")


def describe_ffmpeg_error(av: Any, error: Any, url: str) -> SourceFailure:
    """Return the failure for a PyAV error on a network connection."""
    errors = av.error
    status_code_by_error_type = {
        errors.HTTPBadRequestError: HTTPStatus.BAD_REQUEST,
        errors.HTTPUnauthorizedError: HTTPStatus.UNAUTHORIZED,
        errors.HTTPForbiddenError: HTTPStatus.FORBIDDEN,
        errors.HTTPNotFoundError: HTTPStatus.NOT_FOUND,
    }
    if type(error) in status_code_by_error_type:
        return describe_status_code(status_code_by_error_type[type(error)].value)
    if isinstance(error, errors.ExitError):  # PyAV has interrupted FFmpeg after the timeout.
        return silence_failure()
    if isinstance(error, errors.EOFError) or error.errno == errno.EIO:
        return SourceFailure("the server closed the connection")
    if isinstance(error, errors.ProtocolNotFoundError):
        return SourceFailure(
            "this build of PyAV lacks the protocol; pipe the video in from a program that has it: "
            "ffmpeg -i ADDRESS -c copy -f mpegts - | npyolox detect - --live",
            Retry.NOT_AT_START,
        )
    if isinstance(error, errors.InvalidDataError):
        return SourceFailure(
            "the reply is not a video that can be opened; check the scheme, the port and the path",
            Retry.AT_START_IF_NO_TIMEOUT,
        )
    if isinstance(error, OSError):
        return describe_socket_error(error, url)
    return SourceFailure(f"FFmpeg reports: {error.strerror}")
