"""Time the stages of one detection, for `profile`.

The detection runs through the real pipeline. The times come from a tap, which is a callback that
the pipeline calls with the result of each stage. A tiled pipeline calls the tap for one tile after
another, so its times and counts are sums over the tiles.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from npyolox.model.pipeline import apply_photo_metadata
from npyolox.model.tiled_pipeline import AnyPipeline
from npyolox.photos.images import ImageLike
from npyolox.render.boxes import draw_boxes
from npyolox.stages.taps import Stage

# These are the stages that a profile reports, in the order in which they run.
TIMED_STAGES = ("load", "resize", "inference", "decode", "nms", "draw")

# Each key names a result that the tap receives. Its value is the timed stage that has just ended.
_ENDED_STAGE_BY_RESULT: dict[Stage, str] = {
    "input": "resize",
    "outputs": "inference",
    "candidates": "decode",
    "detections": "nms",
}


@dataclass
class TimedDetection:
    """The measurements of one detection in one image.

    Attributes:
        stage_ms: The milliseconds that each of `TIMED_STAGES` took.
        num_tiles: How many times the model ran. This is 1 for a detector without tiles.
        num_anchors: How many anchors the model predicted.
        num_candidates: How many boxes passed the confidence threshold and went into NMS.
        num_detections: How many boxes the final result has.
    """

    stage_ms: dict[str, float] = field(default_factory=lambda: dict.fromkeys(TIMED_STAGES, 0.0))
    num_tiles: int = 0
    num_anchors: int = 0
    num_candidates: int = 0
    num_detections: int = 0

    @property
    def total_ms(self) -> float:
        return sum(self.stage_ms.values())


class _StageTimer:
    """Fills in a `TimedDetection` while a detection runs. The first stage starts on creation."""

    def __init__(self) -> None:
        self.result = TimedDetection()
        self._stage_start = time.perf_counter()

    def end_stage(self, name: str) -> None:
        """Add the time since the end of the previous stage to the stage called ``name``."""
        now = time.perf_counter()
        self.result.stage_ms[name] += (now - self._stage_start) * 1000
        self._stage_start = now

    def tap(self, stage: Stage, value: Any) -> Any:
        """Record an intermediate result of the pipeline, and return it unchanged."""
        if stage in _ENDED_STAGE_BY_RESULT:
            self.end_stage(_ENDED_STAGE_BY_RESULT[stage])

        if stage == "input":
            self.result.num_tiles += 1
        elif stage == "heads":  # The value is a `Heads`, which holds the anchors in blocks.
            for block in value.blocks:
                _, anchors_in_block = value.view_objectness(block).shape
                self.result.num_anchors += anchors_in_block
        elif stage == "candidates":
            self.result.num_candidates += len(value.confidence)
        return value


def time_detection(pipeline: AnyPipeline, image: ImageLike) -> TimedDetection:
    """Load an image, detect objects in it and draw them, and return the times and the counts."""
    timer = _StageTimer()
    photo = pipeline.read(image)
    timer.end_stage("load")

    (detections,) = pipeline.detect([photo.pixels], tap=timer.tap)
    apply_photo_metadata(detections, photo)
    # A tiled pipeline merges the tiles' detections after its last call of the tap. That time is
    # counted as NMS.
    timer.end_stage("nms")

    draw_boxes(photo.pixels, detections)
    timer.end_stage("draw")
    timer.result.num_detections = len(detections)
    return timer.result
