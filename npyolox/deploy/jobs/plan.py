"""Which files a job writes, for each source and for the whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from npyolox.errors import InputError
from npyolox.io.datasets.dataset_photos import copy_suffix
from npyolox.io.results.run_files import EXPORT_FILE_NAMES
from npyolox.io.results.writers import Record
from npyolox.io.sources import is_video


@dataclass(frozen=True)
class OutputPlan:
    """The names of a run's outputs, within its folder.

    Attributes:
        sources: Those of this shard, in order.
        stems: The name that each source's own files take.
        format: One, or several joined by ``+``.
        image_ids: Each source's id, for COCO results.
        tag: What sets this shard's files apart, or nothing.
        mirror: Each source's place in a YOLO data set.
        class_folders: Where each class's crops go, if there are to be any.
    """

    sources: list[str]
    stems: dict[str, str]
    format: str
    draw: bool
    tag: str = ""
    image_ids: dict[str, int | str] | None = None
    mirror: dict[str, str] | None = None
    class_folders: Sequence[str] | None = None

    @property
    def tables(self) -> dict[str, str]:
        """The files that are about all results, by format; but not the journal itself."""
        formats = self.format.split("+")
        tables = {
            kind: name.format(self.tag)
            for kind, name in EXPORT_FILE_NAMES.items()
            if kind in formats
        }
        if self.mirror is not None and self.tag[:3] in ("", "-0-"):  # one shard writes it for all
            tables["yolo-dataset"] = "data.yaml"
            tables["class-list"] = "classes.txt"
        return tables

    @property
    def has_labels(self) -> bool:
        return "yolo" in self.format

    def label(self, record: Record) -> str | None:
        """Return the YOLO file of a photo or a frame."""
        if not self.has_labels:
            return None
        return f"labels/{self._stem(record, self.mirror or self.stems)}.txt"

    def copy(self, source: str) -> str | None:
        """Return a photo's copy in a YOLO data set."""
        if self.mirror is None:
            return None
        return f"images/{self.mirror[source]}{copy_suffix(source)}"

    def picture(self, source: str) -> str | None:
        """Return the drawn copy of a photo or a video."""
        return f"drawn/{self.stems[source]}{picture_suffix(source)}" if self.draw else None

    def crops(self, record: Record) -> list[str]:
        """Return a file for each detection of a photo or a frame."""
        if (folders := self.class_folders) is None:
            return []
        stem, suffix = self._stem(record, self.stems), crop_suffix(record["source"])
        ids = (row["class_id"] for row in record["detections"])
        return [
            f"crops/{folders[own] if own < len(folders) else own}/{stem}_{index}{suffix}"
            for index, own in enumerate(ids)
        ]

    def naming(self, source: str) -> tuple[Any, ...]:
        """Return what a source's results are called, which must not change on resuming."""
        by_stem = self.draw or "yolo" in self.format.split("+") or self.class_folders is not None
        named = self.stems[source] if by_stem else "", (self.image_ids or {}).get(source)
        return (*named, self.mirror[source]) if self.mirror else named

    @staticmethod
    def _stem(record: Record, stems: dict[str, str]) -> str:
        frame = f"/{record['frame']:06d}" if "frame" in record else ""
        return stems[record["source"]] + frame


def joined_formats(formats: Sequence[str]) -> str:
    """Return formats as a plan and a manifest hold them, whatever order they were given in."""
    return "+".join(sorted(set(formats)))


def check_video_formats(formats: Sequence[str]) -> None:
    """Refuse the formats that can hold photos only."""
    if stills := [kind for kind in formats if kind not in ("jsonl", "csv", "yolo")]:
        raise InputError(f"the {stills[0]} format has no place for video frames; use jsonl or csv")


def picture_suffix(source: str) -> str:
    """Return the suffix of a source's drawn copy."""
    return ".mp4" if is_video(source) else crop_suffix(source)


def crop_suffix(source: str) -> str:
    """Return the suffix of a still picture that is made of a source."""
    return ".png" if source.lower().endswith(".png") else ".jpg"
