"""The registry of the result formats that ``npyolox detect --format`` can write.

A format is rendered from records. A record is the dict that `Detections.to_dict` returns for one
photo or video frame. Each entry of `FORMATS` says which files a format has and how to render them,
so the code that writes an output folder never has to test the name of a format.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from npyolox.io.results import datasets, writers
from npyolox.io.results.writers import Record

if TYPE_CHECKING:
    from npyolox.io.results.coco import CocoIds


@dataclass(frozen=True)
class RenderContext:
    """What the formats need to know about a job, apart from its records.

    Attributes:
        class_names: The model's class names.
        has_frames: Whether any source is a video or a stream.
        has_clock_times: Whether the sources are streams, whose records can have a ``time``.
        needs_bom: Whether a source or a class has a name outside ASCII.
        shard: The index of this part of the job, and the number of parts.
        coco_ids: The image and category ids, if a format has `OutputFormat.uses_coco_ids`.
        dataset_names: Each photo's path relative to the folder that holds all photos, if a format
            has `OutputFormat.is_dataset`.
        copy_names: The name of each photo's copy in ``images/``, if a format has
            `OutputFormat.copies_photos`.
    """

    class_names: Sequence[str]
    has_frames: bool = False
    has_clock_times: bool = False
    needs_bom: bool = False
    shard: tuple[int, int] = (0, 1)
    coco_ids: CocoIds | None = None
    dataset_names: dict[str, str] = field(default_factory=dict)
    copy_names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    """A file that describes all results of a job, as opposed to those of one image.

    Attributes:
        name_pattern: The file's name. A shard's tag, such as ``-0-of-4``, replaces the braces. If
            there are no braces, the file is the same for all shards, and the first shard writes it.
        render: Yields the text of the file in pieces.
    """

    name_pattern: str
    render: Callable[[Iterable[Record], RenderContext], Iterable[str]]

    def file_name(self, shard_tag: str = "") -> str:
        return self.name_pattern.format(shard_tag)

    @property
    def is_shared_by_shards(self) -> bool:
        return "{}" not in self.name_pattern


@dataclass(frozen=True)
class OutputFormat:
    """One value of ``--format``.

    Attributes:
        name: The name on the command line and in an output folder's manifest.
        tables: The format's files that describe all results.
        render_label: Returns the text of an image's file in ``labels/``, if the format has those.
        holds_frames: Whether the format can hold video frames. The table of such a format must be
            a header followed by the lines of each record, so that it can grow while a camera runs.
        is_journal: Whether the format's table is the journal, in which a job stores its records.
        is_dataset: Whether the format is ground truth for training, rather than a model's results.
        uses_coco_ids: Whether the format refers to photos and classes by COCO ids.
        copies_photos: Whether the format has a copy of each photo in ``images/``.
    """

    name: str
    tables: tuple[Table, ...] = ()
    render_label: Callable[[Record, RenderContext], str] | None = None
    holds_frames: bool = False
    is_journal: bool = False
    is_dataset: bool = False
    uses_coco_ids: bool = False
    copies_photos: bool = False

    def render_for_printing(
        self, records: Iterable[Record], context: RenderContext
    ) -> Iterator[str]:
        """Yield the text of the format's first table, or of its labels if it has no table."""
        if self.tables:
            yield from self.tables[0].render(records, context)
        elif self.render_label:
            for record in records:
                yield self.render_label(record, context)


def _render_jsonl(records: Iterable[Record], context: RenderContext) -> Iterable[str]:
    return map(writers.jsonl_line, records)


def _render_csv(records: Iterable[Record], context: RenderContext) -> Iterable[str]:
    return writers.csv_lines(
        records, frames=context.has_frames, bom=context.needs_bom, live=context.has_clock_times
    )


def _render_coco_results(records: Iterable[Record], context: RenderContext) -> Iterable[str]:
    assert context.coco_ids is not None
    return writers.coco_lines(records, context.coco_ids)


def _render_yolo_result(record: Record, context: RenderContext) -> str:
    return "".join(writers.yolo_lines(record))


def _render_coco_annotations(records: Iterable[Record], context: RenderContext) -> Iterable[str]:
    return datasets.annotation_lines(
        records, context.dataset_names, context.class_names, context.shard, context.copy_names
    )


def _render_data_yaml(records: Iterable[Record], context: RenderContext) -> Iterable[str]:
    return [datasets.data_yaml(context.class_names)]


def _render_class_list(records: Iterable[Record], context: RenderContext) -> Iterable[str]:
    return [datasets.classes_text(context.class_names)]


def _render_yolo_label(record: Record, context: RenderContext) -> str:
    return datasets.label_text(record, len(context.class_names))


JSONL = OutputFormat(
    "jsonl", (Table("detections{}.jsonl", _render_jsonl),), holds_frames=True, is_journal=True
)
CSV = OutputFormat("csv", (Table("detections{}.csv", _render_csv),), holds_frames=True)
COCO = OutputFormat("coco", (Table("detections{}.json", _render_coco_results),), uses_coco_ids=True)
YOLO = OutputFormat("yolo", render_label=_render_yolo_result, holds_frames=True)
COCO_DATASET = OutputFormat(
    "coco-dataset", (Table("annotations{}.json", _render_coco_annotations),), is_dataset=True
)
YOLO_DATASET = OutputFormat(
    "yolo-dataset",
    (Table("data.yaml", _render_data_yaml), Table("classes.txt", _render_class_list)),
    render_label=_render_yolo_label,
    is_dataset=True,
    copies_photos=True,
)

# The formats that keep the most information come first. A reader takes the first that a folder has.
FORMATS = {
    result_format.name: result_format
    for result_format in (JSONL, CSV, COCO, YOLO, COCO_DATASET, YOLO_DATASET)
}
DEFAULT_FORMAT = JSONL


def formats_named(names: Iterable[str]) -> tuple[OutputFormat, ...]:
    """Return the formats with these names, each once and in the order of `FORMATS`."""
    wanted_names = set(names)
    return tuple(FORMATS[name] for name in FORMATS if name in wanted_names)


def formats_to_text(formats: Iterable[OutputFormat]) -> str:
    """Return formats as an output folder's manifest stores them, such as ``csv+jsonl``."""
    return "+".join(sorted(result_format.name for result_format in formats))


def formats_from_text(text: str) -> tuple[OutputFormat, ...]:
    """Undo `formats_to_text`."""
    return formats_named(text.split("+"))
