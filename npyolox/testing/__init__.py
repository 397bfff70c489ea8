"""Test helpers for ports in Python. They need Hypothesis: the ``testing`` extra."""

from npyolox.testing import strategies
from npyolox.testing.assertions import assert_detections_close
from npyolox.testing.nms_check import Departure, check_nms, nms_departures
from npyolox.testing.strategies import boxes, heads, nms_inputs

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
