"""`Stream`, the iterator of results that `Detector.stream` returns."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from npyolox.io.streams.options import StopFlag
from npyolox.io.streams.status import SourceStatus

T = TypeVar("T")
StatusCallback = Callable[[SourceStatus], object]


class StatusLog:
    """Remembers the latest status of each source, and passes every status on to the user."""

    def __init__(self, on_status: StatusCallback | None) -> None:
        self._on_status = on_status
        self.latest_by_source: dict[str, SourceStatus] = {}

    def record(self, status: SourceStatus) -> None:
        self.latest_by_source[status.source] = status
        if self._on_status is not None:
            self._on_status(status)
        elif status.event == "lost" or status.may_be_live:
            warnings.warn(status.message, stacklevel=1)


class Stream(Generator[T, None, None]):
    """The results of `Detector.stream`. It is a generator that another thread can stop.

    Leaving a ``with`` block, or calling ``close()``, closes its connections and ends its workers.
    """

    def __init__(
        self, results: Generator[T, None, None], stop_flag: StopFlag, status_log: StatusLog
    ) -> None:
        self._results = results
        self._stop_flag = stop_flag
        self._status_log = status_log

    def stop(self) -> None:
        """End the iteration after the images that are being worked on, even while disconnected.

        Any thread or signal handler may call this method. It returns at once.
        """
        self._stop_flag.set()

    def status(self, source: str) -> SourceStatus | None:
        """Return the latest status of the address, camera or pipe with this name, if it has one."""
        return self._status_log.latest_by_source.get(source)

    def send(self, value: None) -> T:
        return self._results.send(value)

    def throw(self, *exception: Any) -> T:
        return self._results.throw(*exception)

    def close(self) -> None:
        self._results.close()

    def __enter__(self) -> Stream[T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
