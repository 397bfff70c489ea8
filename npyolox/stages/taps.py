"""Taps: a way to see, and replace, what each stage hands to the next.

Profiling, the grid picture and diagnosis all work through them, so none needs a copy of the
pipeline.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

# In the order in which they come. docs/detecting.md says what each one holds.
Stage = Literal[
    "image", "input", "outputs", "heads", "candidates", "nms-boxes", "leaders", "detections"
]

# Called with a stage's name and result. The pipeline goes on with what it returns.
Tap = Callable[[Stage, Any], Any]


def identity_tap(stage: Stage, value: Any) -> Any:
    """The tap that changes nothing."""
    return value
