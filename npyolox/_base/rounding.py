"""Print a tolerance that a user can copy, and that is then large enough."""

from __future__ import annotations

import decimal


def format_rounded_up(value: float) -> str:
    """Return a number with three significant digits, rounded up: 0.1234 gives ``0.124``."""
    context = decimal.Context(prec=3, rounding=decimal.ROUND_CEILING)
    return f"{float(context.create_decimal(str(float(value)))):g}"
