"""A detection job: files in, result files out."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from npyolox._base.arrays import Array, as_count
from npyolox._base.cpus import usable_cpus
from npyolox._base.extras import require
from npyolox._base.files import common_folder, file_digest
from npyolox.conventions.layouts import LAYOUTS
from npyolox.conventions.presets import PRESETS
from npyolox.conventions.recipes import RECIPES
from npyolox.deploy import streaming
from npyolox.deploy.detector import Detector, tried_on, with_pipeline
from npyolox.deploy.jobs.ledger import ForeignFileError, Reading, read_source
from npyolox.deploy.jobs.plan import Plan, picture_suffix
from npyolox.deploy.jobs.run_folder import Mode, RunFolder
from npyolox.detections import Detections
from npyolox.errors import ImageError, InputError
from npyolox.io.images import blaming
from npyolox.io.results import writers
from npyolox.io.results.coco import CocoIds, read_annotations
from npyolox.io.results.run_files import RunFiles
from npyolox.io.results.writers import Record
from npyolox.io.sources import is_video, output_stems

# A photo's detections and, if asked for, its picture or the reason why there is none.
Result = tuple[Detections, bytes | ImageError | None]

# These come of one file's name. Any other failure to write, such as a full disk, ends the job.
_NAME_ERRORS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST, errno.EILSEQ, errno.EINVAL)


@dataclass
class Job:
    """What to detect in, and what to make of it.

    Attributes:
        paths: Image and video files: all of them, also for one shard.
        options: Those of `Detector`.
        on_error: Told of each file that cannot be read, or whose own outputs cannot be written.
            The job goes on.
        on_progress: Told of each image or frame that is dealt with, or was before.
        format: ``jsonl``, ``coco``, ``yolo`` or ``csv``.
        shard: (index, count): take every count-th file, starting at that index.
        joins: A folder whose run this one resumes, or is a shard of. Its recipe holds.
        passed_over: Counts what the job does not read, by kind.
    """

    paths: list[str]
    options: dict[str, Any]
    on_error: Callable[[InputError], object]
    on_progress: Callable[[int], object] = lambda count: None
    format: str = "jsonl"
    draw: bool = False
    font: str | None = None
    annotations: str | None = None
    vid_stride: int = 1
    shard: tuple[int, int] = (0, 1)
    scheduler: str | None = None
    joins: Path | None = None
    passed_over: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        cpus = as_count("threads", self.options.get("threads", usable_cpus()))
        self._workers = streaming.count_workers(cpus, self.paths)
        # Loaded for the threads that each worker will have, so that one session serves the job.
        threads = 1 if self._workers == cpus else cpus
        self.detector = Detector(**{**self.options, "threads": threads})
        self.own, (index, count) = self.paths, self.shard
        if count > 1:  # dealt out by name, so that machines which list files in any order agree
            mine = set(sorted(self.paths, key=os.path.abspath)[index::count])
            self.own = [path for path in self.paths if path in mine]
        self.videos = list(filter(is_video, self.own))
        self.count = 0  # results so far, those of a resumed run included
        if self.videos:
            require("av", "video")
            if self.format == "coco":
                raise InputError("the coco format has no place for video frames; use jsonl or csv")
        if self.font:
            from npyolox.render.boxes import load_font

            load_font(self.font, 12)  # a bad font should stop the job before it starts
        self.detector = self._with_earlier_recipe() or tried_on(
            self.detector, self.paths, self._workers, quick=True
        )

    def _with_earlier_recipe(self) -> Detector | None:
        """Take over what the photos settled before, if this job would only assume it."""
        pipeline, info = self.detector.pipeline, self.detector.info
        open_parts = info.assumed & {"channels", "normalization"}
        for run in RunFiles.all_in(self.joins) if self.joins and open_parts else ():
            settings = run.read_manifest()["settings"]
            if settings.get("the model's SHA-256") == pipeline.model.file.digests():
                earlier = RECIPES.resolve(settings["recipe"])
                recipe = replace(
                    info.recipe, **{part: getattr(earlier, part) for part in open_parts}
                )
                info = replace(info, recipe=recipe)
                return with_pipeline(self.detector, replace(pipeline, info=info))
        return None

    def results(
        self, sources: Iterable[str | streaming.Item], skip: streaming.Skip | None = None
    ) -> Generator[Result, None, None]:
        """Detect in some of this shard's files, in order."""

        def failed(error: ImageError) -> None:
            self.on_progress(1)
            self.on_error(error)

        for outcome in self.detector.stream(
            sources,
            vid_stride=self.vid_stride,
            workers=self._workers,
            scheduler=self.scheduler,
            on_error=failed,
            skip=skip,
            then=functools.partial(_with_picture, self.font) if self.draw else None,
        ):
            self.on_progress(1)
            self.count += 1
            result = (outcome, None) if isinstance(outcome, Detections) else outcome
            if result[0].pages > 1:
                self.passed_over["further page(s) of a photo's file"] += result[0].pages - 1
            yield result

    def lines(self, records: Iterable[Record]) -> Iterator[str]:
        """Return the text of a single file in the job's format."""
        if self.format == "coco":
            return writers.coco_lines(records, self._coco_ids)
        if self.format == "csv":
            return writers.csv_lines(records, frames=any(map(is_video, self.paths)))
        if self.format == "yolo":
            return (line for record in records for line in writers.yolo_lines(record))
        return map(writers.jsonl_line, records)

    def write(self, path: Path, mode: Mode = "new") -> None:
        """Run the job into a folder. After a crash, ``resume`` finishes it."""
        plan = self._plan
        folder, readings = RunFolder(path, self._settings(), plan), dict[str, Reading]()

        def fetch(source: str) -> bytes | str:
            image, readings[source] = read_source(source)
            return image

        def unread() -> Iterator[str | streaming.Item]:
            for source in self.own:
                if is_video(source):
                    if not folder.is_done(source):
                        fetch(source)
                    yield source
                elif not folder.is_done(source):
                    yield streaming.Item(functools.partial(fetch, source), source)

        with contextlib.closing(self.results(unread(), folder.is_done)) as results:
            # An earlier run goes only once this one has shown that it works.
            first = list(itertools.islice(results, 1 if mode == "overwrite" else 0))
            if mode == "overwrite" and self.own and not first and self.shard[1] == 1:
                return
            inputs = [*self.paths, *self.detector.files, self.annotations, self.font]
            with folder.claim(list(filter(None, inputs)), mode):
                self.count += folder.count
                self.on_progress(folder.count)
                for record in folder.records() if self.format == "yolo" else ():
                    if not os.path.lexists(path / str(plan.label(record))):
                        self._write_label(folder, record)
                for found, picture in itertools.chain(first, results):
                    record = writers.to_record(found)
                    if reading := readings.pop(source := record["source"], None):
                        folder.ledger.note_reading(
                            source, reading._replace(named=plan.naming(source))
                        )
                    self._write_own_files(folder, record, picture)
                    folder.append(record)
                if plan.table:
                    with (
                        folder.ledger.drafting(plan.table) as draft,
                        # A file's name that is not valid text keeps its bytes.
                        draft.open("w", -1, "utf-8", "surrogateescape", newline="") as file,
                    ):
                        file.writelines(self.lines(folder.records()))
                for video in self.videos if self.draw else ():
                    self._draw_video(folder, video)

    def _write_own_files(
        self, folder: RunFolder, record: Record, picture: bytes | ImageError | None
    ) -> None:
        self._write_label(folder, record)
        if not (name := self._plan.picture(record["source"])):
            return
        if isinstance(picture, ImageError):
            self.on_error(picture)
        elif picture:
            with self._costing_one_source(record["source"]):
                folder.ledger.write(name, picture)
        elif name in folder.ledger.written:  # a video is drawn again, with this frame
            folder.ledger.delete([name])

    def _write_label(self, folder: RunFolder, record: Record) -> None:
        if name := self._plan.label(record):
            with self._costing_one_source(record["source"]):
                folder.ledger.write(name, "".join(writers.yolo_lines(record)).encode())

    def _draw_video(self, folder: RunFolder, video: str) -> None:
        """Draw from the journal, so that a resumed video is drawn whole."""
        from npyolox.io.results.readers import from_record
        from npyolox.io.video import Frame, read_frames, write_video
        from npyolox.render.boxes import draw_boxes

        def drawn() -> Iterator[tuple[Frame, Array]]:
            records = folder.records([video])
            with contextlib.suppress(ImageError):  # damage was reported when it was detected in
                for frame in read_frames(video):
                    if frame.number % self.vid_stride == 0:  # other frames keep the last boxes
                        found = from_record(next(records, {"detections": []}))
                        found.names = self.detector.info.names
                    yield frame, np.asarray(draw_boxes(frame.pixels(), found, font=self.font))

        name = str(self._plan.picture(video))
        if folder.is_done(video) and not folder.ledger.has(name):
            with self._costing_one_source(video), folder.ledger.drafting(name) as draft:
                write_video(draft, drawn())

    @contextlib.contextmanager
    def _costing_one_source(self, source: str) -> Iterator[None]:
        try:
            yield
        except (ForeignFileError, ImageError) as error:
            self.on_error(InputError(f"{source}: {error}"))
        except OSError as error:
            if error.errno not in _NAME_ERRORS:
                raise
            cause = f"cannot write {error.filename2 or error.filename} ({error.strerror})"
            self.on_error(InputError(f"{source}: {cause}; rename it"))

    @functools.cached_property
    def _stems(self) -> dict[str, str]:
        needed = self.draw or self.format in ("yolo", "coco")
        return output_stems(self.paths) if needed else {}

    @functools.cached_property
    def _coco_ids(self) -> CocoIds:
        dataset = read_annotations(self.annotations) if self.annotations else None
        info = self.detector.info
        return CocoIds.assign(self._stems, info.num_classes, info.names, dataset)

    @functools.cached_property
    def _plan(self) -> Plan:
        index, count = self.shard
        tag = f"-{index}-of-{count}" if count > 1 else ""
        ids = self._coco_ids.images if self.format == "coco" else None
        return Plan(self.own, self._stems, self.format, self.draw, tag, ids)

    def _settings(self) -> dict[str, Any]:
        pipeline, info = self.detector.pipeline, self.detector.info
        return {
            "the model's SHA-256": pipeline.model.file.digests(),
            "preset": PRESETS.spell(pipeline.preset),
            "recipe": RECIPES.spell(info.recipe),
            "layout": LAYOUTS.spell(info.layout),
            "imgsz": info.input_shape,
            "names": info.names,
            "classes": pipeline.classes and sorted(set(pipeline.classes)),
            "max_det": pipeline.max_det,
            "max_per_class": pipeline.max_per_class,
            "rect": pipeline.rect,
            "annotations": self.annotations and file_digest(self.annotations),
            "shards": self.shard[1],
            # Shards that saw different files would take some twice and others never.
            "the list of sources": _fingerprint(self.paths) if self.shard[1] > 1 else None,
            **{name: getattr(self, name) for name in ("format", "draw", "font", "vid_stride")},
        }


def _fingerprint(paths: list[str]) -> str:
    """Sum up a set of files, wherever their common folder is mounted."""
    full = sorted(map(os.path.abspath, paths))
    root = common_folder(full)
    digest = hashlib.sha256(os.fsencode("\0".join(path[len(root) :] for path in full)))
    return f"{len(paths)} files ({digest.hexdigest()[:12]})"


def _with_picture(font: str | None, pixels: Array, found: Detections) -> Result:
    if found.frame is not None:
        return found, None
    from npyolox.render.boxes import draw_boxes, encode_picture

    source = found.source or ""
    try:
        with blaming(source):
            picture = draw_boxes(pixels, found, font=font)
            return found, encode_picture(picture, "its picture" + picture_suffix(source))
    except ImageError as error:
        return found, ImageError(str(error))  # without the traceback, which holds the photo
