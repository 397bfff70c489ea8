"""The exceptions that npyolox raises for bad input, and the clean-up of their messages.

A message states the cause of the error and then the remedy. Messages often quote the user's input,
which may be very long or may be a camera address that contains a password. Every message therefore
passes through `sanitize_message`.
"""

import re

# A message with more characters than this is shortened. The limit was chosen, not measured.
_MAX_MESSAGE_LENGTH = 1000
# A shortened message keeps this many characters at each end, which leaves room for " [...] ".
_KEPT_LENGTH_AT_EACH_END = _MAX_MESSAGE_LENGTH // 2 - 5

# This pattern finds network addresses within a message.
_ADDRESS = re.compile(
    r"""
    \w://\S+                              # any scheme:            rtsp://camera/stream
    | \b(?:rtsps?|rtmp|https?|srt):/\S+   # a missing slash:       rtsp:/camera/stream
    | (?<![\w/\\])\w\w+:[^\s/\\]+@\S+     # a login but no scheme: user:password@camera
    """,
    re.VERBOSE,
)

# This pattern matches a scheme and its slashes, such as "rtsp://".
_SCHEME = re.compile(r"\w+:/+")

# This pattern is applied to an address without its scheme. It matches if the address starts with a
# host instead of a login, in which case any "@" in the address belongs to the path or the query.
_STARTS_WITH_HOST = re.compile(
    r"""
    # A host without a port number, as in camera/a@2x.jpg
    [^:@/?\#]* (?:[/?\#]|$)
    # A host with a port number, as in camera:80/a?b=c@d. No "@" may come before the query, because
    # in user:80/a@camera, the text "80/a" could be a password.
    | [^@/?\#]*:\d+ (?:/[^@?]*)? (?:\?|$)
    """,
    re.VERBOSE,
)

# This pattern matches a "name=value" parameter in the path or the query of an address.
_PARAMETER = re.compile(r"(?P<name>[^?&/;=]*)=[^&]*")

# Cameras use many different names for a password parameter, so the value of every parameter is
# hidden unless it matches this pattern: a known harmless name, and a value of letters and digits.
_HARMLESS_PARAMETER = re.compile(r"(channel|subtype|stream|action|mode)=[^\W_]+")


def hide_credentials(address: str) -> str:
    """Return a network address in a form that is safe to print or to store.

    The user name and password are removed, and the values of parameters are hidden. For example,
    ``rtsp://me:secret@camera/live?key=abc`` becomes ``rtsp://camera/live?key=***``.
    """
    scheme_match = _SCHEME.match(address)
    scheme = scheme_match.group() if scheme_match else ""
    after_scheme = address.removeprefix(scheme)
    return scheme + _PARAMETER.sub(_hide_parameter_value, _remove_login(after_scheme))


def _remove_login(address: str) -> str:
    """Remove ``user:password@`` from the start of an address that has no scheme."""
    if "@" not in address or _STARTS_WITH_HOST.match(address):
        return address
    # A password may contain any character, even "@" or "?", as in me:a?b@c@camera/live?key=1. The
    # query is therefore taken to start at the first "?" after the first "@". The login ends at the
    # last "@" before that query.
    _, _, after_first_at_sign = address.partition("@")
    before_query, question_mark, query = after_first_at_sign.partition("?")
    _, _, host_and_path = before_query.rpartition("@")
    return host_and_path + question_mark + query


def _hide_parameter_value(parameter: re.Match[str]) -> str:
    if _HARMLESS_PARAMETER.fullmatch(parameter.group()):
        return parameter.group()
    return f"{parameter['name']}=***"


def sanitize_message(message: str) -> str:
    """Remove the passwords from all addresses in a message, and limit the message's length.

    A long message loses its middle, which keeps the cause at its start and the remedy at its end.
    """
    message = _ADDRESS.sub(lambda match: hide_credentials(match.group()), message)
    if len(message) <= _MAX_MESSAGE_LENGTH:
        return message
    return f"{message[:_KEPT_LENGTH_AT_EACH_END]} [...] {message[-_KEPT_LENGTH_AT_EACH_END:]}"


class InputError(ValueError):
    """An argument, option or file cannot be used. This is the base class of npyolox's errors."""

    def __init__(self, message: str) -> None:
        super().__init__(sanitize_message(message))


class ImageError(InputError):
    """A photo or video cannot be read."""


class ModelError(InputError):
    """A model cannot be found, loaded or recognised, or its outputs are invalid."""
