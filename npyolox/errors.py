"""The exceptions that npyolox raises on purpose. Each message names the cause and the fix."""

import re

_LONGEST = 1000  # characters
_ADDRESS = re.compile(r"(?<=\w)://\S+")
_SECRET = re.compile(r"(?i)(?:pass|pwd|pw|token|secret|key|auth|sig|streamid)[a-z]{0,20}=([^&]*)")


def without_passwords(address: str) -> str:
    """Return an address without its user and password, and with no secret among its parameters."""
    start = address.find("://") + 3
    # A password may hold any character, so all up to the last @ goes.
    user_ends = max(address.rfind("@") + 1, start)
    secrets = [match.span(1) for match in _SECRET.finditer(address, start)]
    if any(
        begin < user_ends <= end and {"/", "?"} & set(address[start:begin])
        for begin, end in secrets
    ):
        user_ends = max(address.rfind("@", 0, secrets[0][0]) + 1, start)  # that @ is in a secret
    return address[:start] + _SECRET.sub(
        lambda own: own[0].partition("=")[0] + "=***", address[user_ends:]
    )


def shorten(message: str) -> str:
    """Cut the middle out of a message that quotes too much. Its ends say cause and fix.

    No address in it keeps its password.
    """
    message = _ADDRESS.sub(lambda address: without_passwords(address[0]), message)
    if len(message) <= _LONGEST:
        return message
    return f"{message[: _LONGEST // 2 - 5]} [...] {message[-_LONGEST // 2 + 5 :]}"


class InputError(ValueError):
    """An argument, option or file cannot be used. The base of every error raised here."""

    def __init__(self, message: str) -> None:
        super().__init__(shorten(message))


class ImageError(InputError):
    """A photo or video cannot be read."""


class ModelError(InputError):
    """A model cannot be found, loaded or understood, or its outputs make no sense."""
