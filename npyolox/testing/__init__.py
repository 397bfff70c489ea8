"""Helpers for testing another Python implementation of YOLOX post-processing against npyolox.

- `assert_detections_close` compares two sets of detections.
- `check_nms` and `nms_departures` test an NMS function. A `Departure` describes a rule of NMS
  that the tested function breaks.
- `boxes`, `heads` and `nms_inputs`, from the `strategies` module, are Hypothesis strategies that
  generate boxes, raw model outputs and the arguments of NMS.

All of these except `assert_detections_close` need Hypothesis, which is installed with
``npyolox[testing]``.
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
