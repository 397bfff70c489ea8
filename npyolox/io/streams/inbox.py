"""`Inbox`, the queue through which the readers' threads hand their frames to the detector."""

from __future__ import annotations

import threading
from collections import deque

from npyolox.errors import ImageError
from npyolox.io.stream_item import StreamItem
from npyolox.io.streams.options import STOP_CHECK_INTERVAL, StopFlag
from npyolox.io.streams.status import SourceStatus


class FileTurn:
    """Marks the place in the queue at which the stream's ordinary files get their next turn."""


Message = StreamItem | SourceStatus | ImageError | FileTurn


class Inbox:
    """A first-in, first-out queue that holds at most one frame of each source.

    That limit makes the turns fair. Once a source's frame has been taken, its next frame joins the
    end of the queue, however fast the source is. A source that is down has no frame in the queue,
    so it delays no other.
    """

    def __init__(self) -> None:
        self._messages: deque[Message] = deque()
        self._changed = threading.Condition()

    def put(self, message: Message) -> None:
        """Add a message to the end of the queue, without waiting."""
        with self._changed:
            self._messages.append(message)
            self._changed.notify_all()

    def put_or_replace(self, item: StreamItem) -> None:
        """Add a frame. If an older frame of its source is waiting, drop that and take its place."""
        with self._changed:
            waiting_frame = self._find_waiting_frame(item.source)
            if waiting_frame is None:
                self.put(item)
            else:
                position, older_item = waiting_frame
                self._messages[position] = item._replace(dropped=older_item.dropped + 1)

    def wait_and_put(self, item: StreamItem, stop: StopFlag) -> None:
        """Add a frame as soon as the previous frame of its source has been taken."""
        with self._changed:
            while self._find_waiting_frame(item.source) is not None:
                if stop.is_set():
                    return
                self._changed.wait(STOP_CHECK_INTERVAL)
            self.put(item)

    def take(self, timeout: float) -> Message | None:
        """Remove and return the oldest message, or None if none arrives in ``timeout`` seconds."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._messages, timeout):
                return None
            self._changed.notify_all()
            return self._messages.popleft()

    def _find_waiting_frame(self, source_name: str | None) -> tuple[int, StreamItem] | None:
        for position, message in enumerate(self._messages):
            if isinstance(message, StreamItem) and message.source == source_name:
                return position, message
        return None
