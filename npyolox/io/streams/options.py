"""The user's settings for reading sources, and the flag that stops the reading."""

from __future__ import annotations

import math
import numbers
import time
from dataclasses import dataclass

from npyolox._base.arrays import Shape
from npyolox.errors import InputError

# The values below are in seconds. They are chosen, not measured.
DEFAULT_CONNECT_TIMEOUT = 15.0
# A live connection that delivers nothing for this long counts as lost.
MAX_SILENCE = 5.0
# A thread that waits checks this often whether it has been asked to stop.
STOP_CHECK_INTERVAL = 0.05


@dataclass(frozen=True)
class ReadOptions:
    """Settings that apply to all sources of a stream. `Detector.stream` describes them.

    Times are in seconds, and ``math.inf`` means that there is no limit.
    """

    vid_stride: int = 1
    duration: float = math.inf
    drop: bool = True
    connect_timeout: float = DEFAULT_CONNECT_TIMEOUT
    insecure: bool = False
    camera_size: Shape | None = None
    camera_rate: float | None = None


def as_time_limit(name: str, seconds: float | None) -> float:
    """Return a positive number of seconds. None, which means no limit, becomes ``math.inf``."""
    if seconds is None:
        return math.inf
    if not isinstance(seconds, numbers.Real) or not seconds > 0:
        raise InputError(f"{name} must be a number of seconds above 0, got {seconds!r}")
    return float(seconds)


def as_frame_rate(name: str, rate: float) -> float:
    """Return a positive, finite number of frames per second."""
    if not isinstance(rate, numbers.Real) or not 0 < float(rate) < math.inf:
        raise InputError(f"{name} must be a number of frames per second above 0, got {rate!r}")
    return float(rate)


class StopFlag:
    """A request to stop, which any thread can make. It also counts as set if its parent is set.

    Unlike ``threading.Event``, it takes no lock, so a signal handler can set it without deadlock.
    """

    def __init__(self, parent: StopFlag | None = None) -> None:
        self._parent = parent
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set or (self._parent is not None and self._parent.is_set())

    def sleep(self, seconds: float) -> None:
        """Wait for this many seconds, or until the flag is set."""
        end_time = time.monotonic() + seconds
        while not self.is_set() and (remaining := end_time - time.monotonic()) > 0:
            time.sleep(min(remaining, STOP_CHECK_INTERVAL))
