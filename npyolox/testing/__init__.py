"""Helpers for testing another Python implementation of YOLOX post-processing against npyolox.

`assert_detections_close` needs no extra package. The NMS check and the input generators need
Hypothesis, which is installed with ``npyolox[testing]``.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from npyolox.testing.assertions import assert_detections_close
from npyolox.testing.nms_check import Departure, check_nms, nms_departures

__all__ = [
    "Departure",
    "assert_detections_close",
    "boxes",
    "check_nms",
    "heads",
    "nms_departures",
    "nms_inputs",
    "strategies",
]

if TYPE_CHECKING:
    from npyolox.testing import strategies
    from npyolox.testing.strategies import boxes, heads, nms_inputs
else:

    def __getattr__(name: str) -> object:
        """Import the strategies on first use, so that this package imports without Hypothesis."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        strategies = importlib.import_module(f"{__name__}.strategies")
        return strategies if name == "strategies" else getattr(strategies, name)
