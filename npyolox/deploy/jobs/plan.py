"""The plan of a job: which files it writes, and what they are called.

A file's name is its path within the output folder. A record is the dict that `Detections.to_dict`
returns for one photo or frame. A stem is the part of a name that stands for a source, such as
``cat`` in ``labels/cat.txt``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from npyolox.io.results.formats import OutputFormat, RenderContext, Table
from npyolox.io.results.writers import Record
from npyolox.io.sources import is_video

LABELS_FOLDER = "labels"
CROPS_FOLDER = "crops"
DRAWN_FOLDER = "drawn"
COPIES_FOLDER = "images"


class OutputNames(NamedTuple):
    """What the results of one source file are called. A name that the job does not use is empty.

    These names can depend on the other sources, since no two sources may share one.

    Attributes:
        stem: The stem of the source's labels, crops and drawn picture.
        image_id: The source's id in COCO results.
        dataset_stem: The stem of the source's label and copy in a YOLO data set.
    """

    stem: str = ""
    image_id: int | str | None = None
    dataset_stem: str = ""

    def conflicts_with(self, other: OutputNames) -> bool:
        """Return whether a name that both of them use has two different values."""
        unused = ("", None)
        return any(
            name != other_name and name not in unused and other_name not in unused
            for name, other_name in zip(self, other, strict=True)
        )


@dataclass(frozen=True)
class OutputPlan:
    """The output files of one run, or of one shard of a run.

    Attributes:
        formats: The result formats.
        context: What the formats need for rendering.
        stem_of: Returns the stem for a source's path or name.
        dataset_stems: The stem of each photo in a YOLO data set, if the job writes one.
        draws: Whether the job saves each photo or video with its boxes drawn on it.
        crop_folders: The folder of each class within ``crops/``, if the job saves crops.
    """

    formats: Sequence[OutputFormat]
    context: RenderContext
    stem_of: Callable[[str], str]
    dataset_stems: dict[str, str] | None = None
    draws: bool = False
    crop_folders: Sequence[str] | None = None

    @property
    def shard_tag(self) -> str:
        """The text that a shard adds to the names of its tables and its bookkeeping files."""
        index, count = self.context.shard
        return f"-{index}-of-{count}" if count > 1 else ""

    @cached_property
    def tables(self) -> dict[str, Table]:
        """The files that are rendered from the whole journal, by name."""
        shard_index, _ = self.context.shard
        tables = {}
        for result_format in self.formats:
            if result_format.is_journal:
                continue
            for table in result_format.tables:
                if shard_index == 0 or not table.is_shared_by_shards:
                    tables[table.file_name(self.shard_tag)] = table
        return tables

    @cached_property
    def label_format(self) -> OutputFormat | None:
        """The format that writes into ``labels/``. A job has at most one."""
        return next((entry for entry in self.formats if entry.render_label), None)

    @property
    def saves_crops(self) -> bool:
        return self.crop_folders is not None

    def label_name(self, record: Record) -> str | None:
        """Return the name of the label file of a photo or frame, if the job writes labels."""
        if self.label_format is None:
            return None
        if self.dataset_stems is not None:
            return f"{LABELS_FOLDER}/{self.dataset_stems[record['source']]}.txt"
        return f"{LABELS_FOLDER}/{self._image_stem(record)}.txt"

    def label_text(self, record: Record) -> str:
        assert self.label_format is not None
        assert self.label_format.render_label is not None
        return self.label_format.render_label(record, self.context)

    def copy_name(self, source: str) -> str | None:
        """Return the name of a photo's copy, if the job writes a data set with copies."""
        copy_name = self.context.copy_names.get(source)
        return f"{COPIES_FOLDER}/{copy_name}" if copy_name else None

    def drawn_name(self, source: str) -> str | None:
        """Return the name of the drawn version of a photo or a video file, if the job draws."""
        if not self.draws:
            return None
        suffix = ".mp4" if is_video(source) else picture_suffix(source)
        return f"{DRAWN_FOLDER}/{self.stem_of(source)}{suffix}"

    def crop_names(self, record: Record) -> list[str]:
        """Return a name for each detection of a photo or frame, if the job saves crops."""
        if self.crop_folders is None:
            return []
        stem = self._image_stem(record)
        suffix = picture_suffix(record["source"])
        names = []
        for index, detection in enumerate(record["detections"]):
            class_id = detection["class_id"]
            has_name = class_id < len(self.crop_folders)
            class_folder = self.crop_folders[class_id] if has_name else str(class_id)
            names.append(f"{CROPS_FOLDER}/{class_folder}/{stem}_{index}{suffix}")
        return names

    def file_names(self, record: Record) -> list[str]:
        """Return the names of all files that belong to a photo or frame, or to its source file."""
        source = record["source"]
        names = [self.label_name(record), self.copy_name(source), self.drawn_name(source)]
        return [name for name in names if name] + self.crop_names(record)

    def output_names(self, source: str) -> OutputNames:
        has_result_labels = self.label_format is not None and self.dataset_stems is None
        uses_stem = self.draws or self.saves_crops or has_result_labels
        coco_ids = self.context.coco_ids
        return OutputNames(
            stem=self.stem_of(source) if uses_stem else "",
            image_id=coco_ids.image_ids[source] if coco_ids else None,
            dataset_stem=self.dataset_stems[source] if self.dataset_stems else "",
        )

    def _image_stem(self, record: Record) -> str:
        """Return ``cat`` for the photo cat.jpg, and ``clip/000012`` for frame 12 of clip.mp4."""
        stem = self.stem_of(record["source"])
        return f"{stem}/{record['frame']:06d}" if "frame" in record else stem


def picture_suffix(source: str) -> str:
    """Return the suffix of a crop or a drawn photo that is made from this source."""
    return ".png" if source.lower().endswith(".png") else ".jpg"
