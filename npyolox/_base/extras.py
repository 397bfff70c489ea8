"""Optional libraries."""

from __future__ import annotations

import importlib
from typing import Any

from npyolox.errors import InputError


def import_optional(module: str, extra: str) -> Any:
    """Import a library that an extra installs, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs the {extra!r} extra ({error}); in a clone of npyolox, run: "
            f'pip install ".[{extra}]"'
        ) from error
