"""The options that say what a detection job writes, and the rules for combining them."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from npyolox.errors import InputError
from npyolox.io.results.formats import OutputFormat

# What a job does with an earlier run in its output folder. With "new", it refuses the folder.
Mode = Literal["new", "resume", "overwrite"]

# If the name of the output folder has one of these suffixes, the user probably meant a file.
_FILE_SUFFIXES = (
    *(".json", ".jsonl", ".csv", ".tsv", ".txt", ".xml"),
    *(".jpg", ".jpeg", ".png", ".webp"),
    *(".mp4", ".avi", ".mkv", ".mov"),
)


@dataclass(frozen=True)
class OutputOptions:
    """What to write, and where.

    Attributes:
        folder: The output folder, or ``None`` to print the results.
        formats: The result formats that the user named, if any.
        draw: Whether to save a copy of each photo or video with the boxes drawn on it.
        crops: Whether to save each detection as a picture of its own.
        style: Keyword arguments for `draw_boxes`.
        annotations: A COCO annotations file that supplies the image and category ids for COCO
            results.
        resume: Whether to continue the job whose results are in the folder.
        overwrite: Whether to replace the results of an earlier job in the folder.
        segment_seconds: How often a job on streams starts new result and video files, if at all.
    """

    folder: str | None
    formats: Sequence[OutputFormat]
    draw: bool
    crops: bool
    style: dict[str, Any]
    annotations: str | None
    resume: bool
    overwrite: bool
    segment_seconds: float | None

    @property
    def mode(self) -> Mode:
        """What to do with the results of an earlier job in the folder."""
        if self.resume:
            return "resume"
        return "overwrite" if self.overwrite else "new"

    @property
    def font(self) -> str | None:
        return self.style.get("font")

    def check(self, has_several_images: bool, reads_streams: bool) -> None:
        """Raise an error if the options contradict each other, or one would have no effect."""
        if self.resume and self.overwrite:
            raise InputError("--resume and --overwrite exclude each other; choose one")
        if not self.draw and any(name != "font" for name in self.style):
            raise InputError("the drawing options need --draw")
        if self.segment_seconds is not None:
            self._check_segment_seconds(self.segment_seconds, reads_streams)
        if self.annotations and not any(entry.uses_coco_ids for entry in self.formats):
            raise InputError("--annotations gives ids to COCO results; add --format coco")
        if not self.folder:
            self._check_results_can_be_printed(has_several_images)
        elif self.folder.lower().endswith(_FILE_SUFFIXES) and not os.path.exists(self.folder):
            raise InputError(
                f"-o takes a folder, and {self.folder} looks like a file; end it with / if you "
                "mean a folder, or redirect standard output: --format jsonl > FILE"
            )

    def _check_segment_seconds(self, seconds: float, reads_streams: bool) -> None:
        # The name of a segment has the time in whole seconds.
        if not (math.isfinite(seconds) and seconds >= 1):
            raise InputError(f"--segment must be at least 1 second, got {seconds:g}")
        if not reads_streams:
            raise InputError("--segment applies only to cameras and other streams; leave it out")
        if not self.folder:
            raise InputError("--segment needs a folder to write to; add -o DIR")

    def _check_results_can_be_printed(self, has_several_images: bool) -> None:
        for name in ("draw", "crops", "resume", "overwrite"):
            if getattr(self, name):
                raise InputError(f"--{name} needs a folder to write to; add -o DIR")
        writes_data_set = any(entry.is_dataset for entry in self.formats)
        if writes_data_set or len(self.formats) > 1:
            raise InputError("a data set, or several formats, need a folder; add -o DIR")
        for entry in self.formats:
            if entry.render_label and has_several_images:
                raise InputError(f"the {entry.name} format has one file for each image; add -o DIR")
