"""This module decides which TLS certificates are trusted, and explains why one was refused.

The FFmpeg in PyAV 17 and 18 does not verify certificates by default, and the one in PyAV 19 does
not find the system's certificate authorities. FFmpeg is therefore always given both settings.
"""

from __future__ import annotations

import functools
import os
import socket
import ssl

from npyolox._base.extras import import_optional
from npyolox.io.streams.failures import Retry, SourceFailure, describe_socket_error
from npyolox.io.streams.options import MAX_SILENCE


def ca_file() -> str:
    """Return the file of trusted authorities: the one in SSL_CERT_FILE, or else certifi's."""
    return os.environ.get("SSL_CERT_FILE") or str(import_optional("certifi", "video").where())


def ffmpeg_tls_options(insecure: bool) -> dict[str, str]:
    """Return the options that make FFmpeg verify a certificate, or accept any."""
    if insecure:
        return {"tls_verify": "0"}
    return {"tls_verify": "1", "ca_file": ca_file()}


def tls_context(insecure: bool) -> ssl.SSLContext:
    """Return the same rules as `ffmpeg_tls_options`, for connections that Python makes."""
    if insecure:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return context
    try:
        return _context_that_trusts(ca_file())
    except OSError:
        raise SourceFailure(
            f"no certificates can be read from {ca_file()}; set SSL_CERT_FILE to a PEM file",
            Retry.NOT_AT_START,
        ) from None


@functools.cache  # Loading the authorities is slow, and snapshots need a connection each.
def _context_that_trusts(ca_path: str) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_path)


def check_certificate(host: str, port: int) -> None:
    """Make a TLS handshake, send nothing else, and raise `OSError` if the handshake fails.

    FFmpeg checks the certificate again on its own connection. This check comes first because FFmpeg
    reports every problem with a certificate as "Input/output error".
    """
    context = tls_context(insecure=False)
    with (
        socket.create_connection((host, port), MAX_SILENCE) as connection,
        context.wrap_socket(connection, server_hostname=host),
    ):
        pass


def describe_connection_error(error: OSError, url: str) -> SourceFailure:
    """Return the failure for an error on a connection that Python made, with or without TLS."""
    if isinstance(error, ssl.SSLCertVerificationError):
        # Python's text for a wrong host quotes the host, which a mistyped password may be part of.
        reason = error.verify_message.partition(", certificate is not valid for")[0]
        return SourceFailure(
            f"its TLS certificate is not trusted ({reason}); set SSL_CERT_FILE to the certificate "
            "of its authority, or accept any certificate with --insecure (insecure=True)",
            Retry.NOT_AT_START,
        )
    if isinstance(error, ssl.SSLError):
        return SourceFailure(
            f"the TLS connection failed ({error.reason}); check that this port uses TLS"
        )
    return describe_socket_error(error, url)
