"""Read a live source on a thread of its own, and hold only its newest frame."""

from __future__ import annotations

import errno
import itertools
import threading
import time
import warnings
from collections.abc import Generator, Iterator
from datetime import datetime, timezone
from fractions import Fraction
from typing import Any, NamedTuple

from npyolox._base.extras import import_optional
from npyolox.errors import ImageError, InputError
from npyolox.io.frame_pixels import FrameConverter
from npyolox.io.live_sources import LiveSource
from npyolox.io.pace import tell_file_from_camera
from npyolox.io.video import Frame, decode_packets

# All in seconds.
FIRST_FRAME = 15.0  # an address that has given none by then is given up
STALL = 5.0
_PAUSES = (0.1, 5.0)  # between two tries: the first, which is doubled, and the longest
_QUIET = 60.0  # after a loss has been told, further ones are only counted
_FRESH = 0.003
_POLL = 0.05
_NO_FRAMES = (
    "no video frames can be read from it ({}). An MP4 with its index at the end cannot be read as "
    "it comes: give its file"
)


class Arrival(NamedTuple):
    """A frame, and when it was decoded: by the wall clock, and by ``time.monotonic``."""

    frame: Frame
    time: datetime
    decoded: float
    dropped: int = 0  # since the last one that was taken


class LiveReader:
    """Iterate over it for frames. It ends with its source, after ``duration``, or on `stop`.

    Args:
        drop: Whether a frame that waits is replaced by a newer one. By default, unless the source
            turns out to be a file.
        stride: Take only every n-th frame.
        first_number: That of the first frame.

    Attributes:
        dropped, losses: How many frames were passed over, and how often the connection was lost.
        is_file: Whether the source has turned out to be one.
    """

    def __init__(
        self,
        source: LiveSource,
        duration: float | None = None,
        drop: bool | None = None,
        stride: int = 1,
        first_number: int = 0,
    ) -> None:
        self._av = import_optional("av", "video")
        if duration is not None and not duration > 0:
            raise InputError(f"duration must be a number of seconds above 0, got {duration}")
        self.source, self._duration, self._drop, self._stride = source, duration, drop, stride
        self.dropped = self.losses = 0
        self._numbers = itertools.count(first_number)
        self._change = threading.Condition()
        self._newest: Arrival | None = None
        self._started: float | None = None  # when the first frame came
        self._told_to_stop = self._ended = self.is_file = False
        self._failure: BaseException | None = None
        self._cause, self._notice, self._told = "no answer", "", -_QUIET

    def stop(self) -> None:
        """End after the frame in hand. It takes no lock, so a signal handler may call it."""
        self._told_to_stop = True

    @property
    def _stopped(self) -> bool:
        return self._told_to_stop or not threading.main_thread().is_alive()

    def __iter__(self) -> Generator[Arrival, None, None]:
        # Python must not exit under a thread that is in FFmpeg's network code, which has timeouts.
        # A pipe has none, and its thread waits in Python.
        waits_in_python = self.source.kind == "pipe"
        thread = threading.Thread(target=self._run, name="npyolox-live", daemon=waits_in_python)
        thread.start()
        began, busy = time.monotonic(), 0.0
        try:
            while arrival := self._take(began, busy):
                self.dropped += arrival.dropped
                taken = time.monotonic()
                yield arrival
                busy = time.monotonic() - taken
        finally:
            self.stop()
            thread.join(0.5)  # if it waits for a silent source, it ends by itself later

    def _take(self, began: float, busy: float) -> Arrival | None:
        with self._change:
            held = self._newest
            # A reader that cannot keep up has to drop a frame anyway. It drops the stale one.
            if held and self._drop and time.monotonic() - held.decoded > _FRESH:
                period = float(held.frame.duration) * self._stride
                patience = 2 * period if busy > period else 0
                self._change.wait_for(lambda: self._newest is not held or self._ended, patience)
            while not self._stopped:
                if notice := self._notice:
                    self._notice = ""
                    warnings.warn(notice, stacklevel=1)
                if arrival := self._newest:
                    self._newest = None
                    self._change.notify_all()
                    return arrival
                if self._failure:
                    raise self._failure
                if self._ended or self._is_over():
                    return None
                waited = time.monotonic() - began
                if self._started is None and self.source.kind != "pipe" and waited > FIRST_FRAME:
                    raise self._error(f"no video within {FIRST_FRAME:g} s ({self._cause})")
                self._change.wait(_POLL)
        return None

    def _is_over(self) -> bool:
        if self._duration is None or self._started is None or self.is_file:
            return False
        return time.monotonic() - self._started >= self._duration

    def _run(self) -> None:
        try:
            self._read_and_retry()
        except BaseException as error:  # raised in the thread that iterates
            self._failure = error
        with self._change:
            self._ended = True
            self._change.notify_all()

    def _read_and_retry(self) -> None:
        errors, pause = self._av.error, _PAUSES[0]
        final = (
            errors.HTTPClientError,
            ValueError,
        )  # no further try will help; bad data is the latter
        while not self._stopped:
            count, failure, damage = 0, None, list[str]()
            try:
                for arrival in self._arrivals(damage):
                    count += 1
                    if not self._offer(arrival):
                        return
            except (self._av.FFmpegError, OSError) as error:
                # Its text would name the address, password and all.
                self._cause = (
                    "it is silent" if isinstance(error, errors.ExitError) else str(error.strerror)
                )
                failure = error
            else:
                self._cause = damage[0] if damage else "the stream ended"
                self._cause = self._cause.replace("Immediate exit requested", "it is silent")
            if self._stopped:
                return
            if isinstance(failure, errors.ProtocolNotFoundError):
                raise self._error(
                    "this build of PyAV lacks that protocol; pipe it in from a program that has "
                    "it: ffmpeg -i ADDRESS -c copy -f mpegts - | npyolox detect -"
                )
            once = self.source.kind == "pipe" or self.is_file
            if self._started is None:
                if once:
                    raise self._error(_NO_FRAMES.format(self._cause))
                if failure and (self.source.kind == "camera" or isinstance(failure, final)):
                    raise self._error(f"not a video that can be opened ({self._cause})")
            elif once:
                if failure or (damage and self.is_file):
                    raise self._error(f"damaged or truncated ({self._cause})")
                return
            if count:
                self._note_loss()
            pause = _PAUSES[0] if count else min(2 * pause, _PAUSES[1] if self._started else 1)
            for _ in range(round(pause / _POLL)):
                time.sleep(0 if self._stopped else _POLL)

    def _note_loss(self) -> None:
        self.losses += 1
        if (now := time.monotonic()) > self._told + _QUIET or self.losses == 1:
            self._told = now
            self._notice = (
                f"{self.source.name} was lost at {time.strftime('%H:%M:%S')} ({self._cause}); "
                "trying again until it is back"
            )

    def _arrivals(self, damage: list[str]) -> Iterator[Arrival]:
        """Yield the frames of one connection."""
        with self.source.open(self._av, STALL) as container:
            if not container.streams.video:
                return
            stream = container.streams.best("video")
            packets = self._packets(container)
            period = 1 / Fraction(stream.guessed_rate or 25)
            period = period if 1 / 240 <= period <= 1 else Fraction(1, 25)
            if self._started is None:
                self.is_file, packets = tell_file_from_camera(
                    self.source, container, stream, packets, float(period)
                )
            if self._drop is None:
                self._drop = not self.is_file
            converter = FrameConverter(self._av, self.source.name, stream.sample_aspect_ratio)
            first_time = None
            for index, frame in enumerate(
                decode_packets(self._av, container, stream, packets, damage)
            ):
                if not self.is_file:  # usual on joining between two key frames, and without end
                    damage.clear()
                now = time.monotonic()
                self._started = self._started or now
                seconds = now - self._started
                if self.is_file:
                    played = index * period if frame.pts is None else frame.pts * stream.time_base
                    first_time = played if first_time is None else first_time
                    seconds = float(played - first_time)
                own = Frame(
                    next(self._numbers),
                    Fraction(seconds),
                    period,
                    converter.defer_conversion(frame),
                )
                yield Arrival(own, datetime.now(timezone.utc), now)

    def _packets(self, container: Any) -> Iterator[Any]:
        try:
            yield from itertools.takewhile(lambda _: not self._stopped, container.demux())
        except OSError as error:
            # That is how FFmpeg reports the plain end of an HTTP body that had no length.
            if error.errno != errno.EIO or (container.size or 0) > 0:
                raise

    def _offer(self, arrival: Arrival) -> bool:
        """Hand a frame over, and return whether more are wanted."""
        if self._duration is not None and arrival.frame.time >= self._duration:
            return False
        if arrival.frame.number % self._stride == 0:
            with self._change:
                while self._newest and not self._drop and not self._stopped:
                    self._change.wait(_POLL)
                missed = self._newest.dropped + 1 if self._newest else 0
                self._newest = arrival._replace(dropped=missed)
                self._change.notify_all()
        return not self._stopped

    def _error(self, what: str) -> ImageError:
        return ImageError(f"{self.source.name}: {what}")
