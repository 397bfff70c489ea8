"""This module opens the address of a streaming protocol, such as RTSP or RTMP, with FFmpeg."""

from __future__ import annotations

import errno
import socket
from typing import Any
from urllib.parse import urlsplit

from npyolox.io.streams.failures import Retry, SourceFailure, describe_ffmpeg_error
from npyolox.io.streams.options import MAX_SILENCE
from npyolox.io.streams.tls import check_certificate, describe_connection_error, ffmpeg_tls_options
from npyolox.io.video import open_input

# These are the only protocols that FFmpeg may use for each scheme.
_PROTOCOLS_BY_SCHEME = {
    "rtsp": "tcp,tls,udp,rtp",
    "rtsps": "tcp,tls,rtp",
    "rtmp": "rtmp,tcp",
    "rtmps": "rtmps,tcp,tls",
    "srt": "srt",
    "udp": "udp",
    "tcp": "tcp",
}
_DEFAULT_PORT_BY_TLS_SCHEME = {"rtsps": 322, "rtmps": 443}

# FFmpeg inspects 5 s of a stream by default before it returns a frame. This limits it to 0.5 s.
QUICK_START_OPTIONS = {"analyzeduration": "500000"}


def open_network_stream(av: Any, url: str, insecure: bool) -> Any:
    """Return a PyAV container whose reads fail after `MAX_SILENCE`, or raise `SourceFailure`."""
    parts = urlsplit(url)
    options = dict(QUICK_START_OPTIONS)
    try:
        if parts.hostname:
            # FFmpeg reports an unknown host as "Input/output error", but this call names the cause.
            socket.getaddrinfo(parts.hostname, None)
        if parts.scheme in _DEFAULT_PORT_BY_TLS_SCHEME:
            options.update(ffmpeg_tls_options(insecure))
            if not insecure:
                port = parts.port or _DEFAULT_PORT_BY_TLS_SCHEME[parts.scheme]
                check_certificate(str(parts.hostname), port)

        if parts.scheme == "rtsp":
            return _open_rtsp(av, url, options)
        if parts.scheme == "rtsps":  # It stays on TCP, where TLS also encrypts the video.
            return _open(av, url, {**options, "rtsp_transport": "tcp"})
        if parts.scheme in ("rtmp", "rtmps"):
            return _open_rtmp(av, url, options)
        return _open(av, url, options)
    except av.FFmpegError as error:
        raise describe_ffmpeg_error(av, error, url) from None
    except OSError as error:
        raise describe_connection_error(error, url) from None


def _open_rtsp(av: Any, url: str, options: dict[str, str]) -> Any:
    """Ask for the video over TCP, which loses no packets, and over UDP if the camera declines."""
    try:
        return _open(av, url, {**options, "rtsp_transport": "tcp"})
    except av.FFmpegError as error:
        answered_with_udp = isinstance(error, av.error.InvalidDataError)
        refused_tcp = error.errno == errno.EPROTONOSUPPORT
        if not (answered_with_udp or refused_tcp):
            raise
    return _open(av, url, {**options, "rtsp_transport": "udp"})


def _open_rtmp(av: Any, url: str, options: dict[str, str]) -> Any:
    """Open an RTMP address. The protocol has no code that tells a wrong login from a wrong path."""
    try:
        return _open(av, url, options)
    except av.FFmpegError as error:
        server_hung_up = error.errno == errno.EIO or isinstance(error, av.error.EOFError)
        server_sent_error = error.errno == errno.EPERM or isinstance(error, av.error.UnknownError)
        if not (server_hung_up or server_sent_error):
            raise
    raise SourceFailure(
        "the server refused to play the stream; check the password, the path and the stream key, "
        "and that the camera is publishing",
        Retry.AT_START_IF_NO_TIMEOUT,
    )


def _open(av: Any, url: str, options: dict[str, str]) -> Any:
    protocols = _PROTOCOLS_BY_SCHEME[urlsplit(url).scheme]
    return open_input(av, url, protocols, options=options, timeout=MAX_SILENCE)
