"""The exceptions that npyolox raises on purpose. Each message names the cause and the fix."""

import re

_LONGEST = 1000  # characters
# With a scheme, mistyped or not; or with none, but a user and a password.
_ADDRESS = re.compile(r"\w://\S+|\b(?:rtsps?|rtmp|https?|srt):/\S+|(?<![\w/\\])\w\w+:[^\s/\\]+@\S+")
_PARTS = re.compile(r"(\w+:/+)?(.*)", re.DOTALL)
_HOST = re.compile(r"[^:@/?#]*(?:[/?#]|$)|[^@/?#]*:\d+(?:/[^@?]*)?(?:\?|$)")
# Cameras call their passwords many things, so only these parameters are shown.
_PARAMETER = re.compile(r"([^?&/;=]*)=([^&]*)")
_HARMLESS = re.compile(r"(channel|subtype|stream|action|mode)=[^\W_]+")


def without_passwords(address: str) -> str:
    """Return an address without its user and password, and without its parameters' values."""
    scheme, rest = _PARTS.findall(address)[0]
    if "@" in rest and not _HOST.match(rest):
        # A password may hold any character, so all goes up to the last @ before the query.
        first = rest.index("@")
        rest = rest[first + rest[first:].partition("?")[0].rindex("@") + 1 :]
    return str(scheme) + _PARAMETER.sub(
        lambda own: own[0] if _HARMLESS.fullmatch(own[0]) else f"{own[1]}=***", rest
    )


def sanitize_message(message: str) -> str:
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
        super().__init__(sanitize_message(message))


class ImageError(InputError):
    """A photo or video cannot be read."""


class ModelError(InputError):
    """A model cannot be found, loaded or understood, or its outputs make no sense."""
