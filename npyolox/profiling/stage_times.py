"""Time the stages of one detection, for `profile`.

The detection runs through the same pipeline as any other. The times come from a tap, which is a
callback that the pipeline calls with the name and the value of each intermediate result. A tiled
pipeline cuts the photo into tiles, and calls the tap for one tile after another, so the reported
times and counts are sums over the tiles.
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

# These are the stages that a profile reports, in the order in which they run. "load" reads the
# image file, whereas "decode" turns the model's outputs into candidate boxes.
TIMED_STAGES = ("load", "resize", "inference", "decode", "nms", "draw")

# The tap's results have names of their own, which the type `Stage` lists. Four of them mark the end
# of a timed stage. For example, when the tap receives "input", the "resize" stage has just ended.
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
    """Fills in a `TimedDetection` while a detection runs. Creating the timer starts the clock."""

    def __init__(self) -> None:
        self.measurements = TimedDetection()
        self._stage_start = time.perf_counter()

    def end_stage(self, name: str) -> None:
        """Add the time since the end of the previous stage to the stage called ``name``."""
        now = time.perf_counter()
        self.measurements.stage_ms[name] += (now - self._stage_start) * 1000
        self._stage_start = now

    def tap(self, result_name: Stage, value: Any) -> Any:
        """Record an intermediate result of the pipeline, and return it unchanged."""
        if result_name in _ENDED_STAGE_BY_RESULT:
            self.end_stage(_ENDED_STAGE_BY_RESULT[result_name])

        if result_name == "input":
            self.measurements.num_tiles += 1
        elif result_name == "heads":
            # The value holds the predictions of the model's heads, in blocks of anchors.
            for block in value.blocks:
                _batch_size, anchors_in_block = value.view_objectness(block).shape
                self.measurements.num_anchors += anchors_in_block
        elif result_name == "candidates":
            self.measurements.num_candidates += len(value.confidence)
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
    timer.measurements.num_detections = len(detections)
    return timer.measurements
