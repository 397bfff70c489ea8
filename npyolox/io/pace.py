"""Tell a file from a camera, where both come through a pipe or over HTTP."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any

from npyolox.io.live_sources import LiveSource

_WATCHED = (0.25, 0.75)  # seconds: the pace is measured after what had piled up
_BURST = 2.0  # seconds of video that a camera may send at once
_FILE_PACE = 1.5  # times real time
_UNTIMED_PACE = 2.5  # raw video at 60 frames a second is taken for 25
_UNTIMED = ("h264", "hevc", "mjpeg", "jpeg_pipe")
_MOST_HELD = 1 << 26  # bytes
_ENDLESS = 2**31 - 1  # cameras claim this length, or a greater one


def tell_file_from_camera(
    source: LiveSource, container: Any, stream: Any, packets: Iterator[Any], period: float
) -> tuple[bool, Iterator[Any]]:
    """Return whether it is a file, and all the packets still. ``period`` is a frame's seconds."""
    is_pipe, kind = source.kind == "pipe", container.format.name
    if not (is_pipe or source.target.startswith("http")) or kind == "mpjpeg":
        return False, packets
    if container.duration or 0 < (container.size or 0) < _ENDLESS:
        return True, packets

    start, held, size, frames, early = time.monotonic(), [], 0, 0, 0
    burst = _BURST + start - source.named_at
    pace = _UNTIMED_PACE if kind in _UNTIMED else _FILE_PACE
    for packet in packets:
        held.append(packet)
        waited = time.monotonic() - start
        size, frames = size + packet.size, frames + (packet.stream is stream)
        early = frames if waited < _WATCHED[0] else early
        if frames * period > burst + waited * pace:
            is_file = True
        elif size > _MOST_HELD:
            is_file = frames * period > pace * waited
        elif waited > _WATCHED[1]:
            is_file = (frames - early) * period > pace * (waited - _WATCHED[0])
        else:
            continue
        return is_file, itertools.chain(held, packets)
    return is_pipe, iter(held)  # a connection that ends this soon may have been dropped
