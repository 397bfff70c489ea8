"""`SourceStatus`, which tells the user that a source was connected, lost, recovered or ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timezone
from fractions import Fraction
from typing import Literal

StatusEvent = Literal["waiting", "connected", "lost", "recovered", "ended"]


@dataclass(frozen=True)
class SourceStatus:
    """A change in the connection to an address, a camera or a pipe. It contains no secret.

    ``str(status)`` is one line for a log.

    Attributes:
        source: The source's name, as in ``Detections.source``.
        event: ``waiting`` if an attempt failed before the first frame and more will follow;
            ``connected``; ``lost``; ``recovered`` after a loss; or ``ended``. ``waiting`` and
            ``lost`` come again for each new cause that may need a fix, such as a refused login.
        cause: For ``waiting`` and ``lost``, what went wrong.
        is_live: Whether the source is live, or None if an HTTP address has not replied yet.
        frame_rate: The frames per second that the source states, once it is connected.
        may_be_live: For ``ended``, whether a source that was read as a file stated no length. It
            may then have been a camera, which needs ``live=True`` to be reconnected.
        time: When the change happened, in UTC.
    """

    source: str
    event: StatusEvent
    cause: str = ""
    is_live: bool | None = None
    frame_rate: Fraction | None = None
    may_be_live: bool = False
    time: datetime = field(default_factory=lambda: datetime.now(timezone.utc))

    @property
    def message(self) -> str:
        """A sentence that describes the change."""
        if self.event == "waiting":
            return f"{self.source} is not connected yet ({self.cause}); trying again"
        if self.event == "lost":
            return f"{self.source} was lost ({self.cause}); trying again until it is back"
        if self.may_be_live:
            return (
                f"{self.source} ended. It stated no length and was read as a file; if it is a "
                "camera, pass --live (live=True)"
            )
        return f"{self.source} {self.event}"

    def __str__(self) -> str:
        return self.message
