"""Taps: callbacks that see, and may replace, the intermediate results of a detection.

The pipeline, which leads from a photo to its detections, calls the tap after every stage.
`profile`, `plot_grid` and `compare` all use taps, so none of them needs a separate copy of the
pipeline.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

# The names of the stages, in pipeline order. docs/detecting.md describes the result of each stage.
Stage = Literal[
    "image", "input", "outputs", "heads", "candidates", "nms-boxes", "leaders", "detections"
]

# A tap receives the name and the result of a stage. The pipeline continues with the value that the
# tap returns.
Tap = Callable[[Stage, Any], Any]


def identity_tap(stage: Stage, value: Any) -> Any:
    """Return ``value`` unchanged. This function is the default tap."""
    return value
