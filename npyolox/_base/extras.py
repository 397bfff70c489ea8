"""Import the optional libraries that only some features need.

Each library belongs to an *extra* in setup.cfg: a group of dependencies that pip installs on
request, as in ``pip install ".[video]"``.
"""

from __future__ import annotations

import importlib
from typing import Any

from npyolox.errors import InputError


def import_optional(module: str, extra: str) -> Any:
    """Import and return a module. If that fails, raise an error that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"this feature needs the {extra!r} extra ({error}); in a clone of npyolox, run: "
            f'pip install ".[{extra}]"'
        ) from error
