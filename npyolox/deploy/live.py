"""Detect in a live source: one frame at a time, on all CPUs, for the least delay."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

from npyolox._base.arrays import Array
from npyolox.detections import Detections
from npyolox.io.live import LiveReader
from npyolox.io.video import Frame
from npyolox.model.tiled_pipeline import AnyPipeline

LiveResult = tuple[Frame, Array, Detections]


def watch(pipeline: AnyPipeline, reader: LiveReader) -> Generator[LiveResult, None, None]:
    """Yield each frame that is taken, with its ``[H, W, 3]`` pixels and its detections."""
    with contextlib.closing(iter(reader)) as arrivals:
        for frame, time, _, dropped in arrivals:
            pixels = frame.pixels()
            (found,) = pipeline.detect([pixels])
            found.source, found.frame = reader.source.name, frame.number
            found.timestamp, found.time, found.dropped = float(frame.time), time, dropped
            yield frame, pixels, found
