"""A detection job: files in, result files out."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import itertools
import os
import shutil
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from npyolox._base.arrays import Array, as_count
from npyolox._base.cpus import usable_cpus
from npyolox._base.extras import import_optional
from npyolox._base.files import common_folder, file_digest
from npyolox.conventions.recipes import RECIPES
from npyolox.deploy import streaming
from npyolox.deploy.detector import Detector, tried_on, with_pipeline
from npyolox.deploy.jobs.ledger import Fingerprint, ForeignFileError, read_source
from npyolox.deploy.jobs.pictures import Pictures, Result
from npyolox.deploy.jobs.plan import OutputPlan, check_video_formats, joined_formats
from npyolox.deploy.jobs.run_folder import Mode, RunFolder
from npyolox.deploy.jobs.settings import detector_settings
from npyolox.detections import Detections
from npyolox.errors import ImageError, InputError
from npyolox.io.annotations import read_coco
from npyolox.io.output_names import output_stems, relative_names
from npyolox.io.results import datasets, writers
from npyolox.io.results.coco import CocoIds
from npyolox.io.results.run_files import RunFiles
from npyolox.io.results.writers import Record
from npyolox.io.sources import is_video
from npyolox.model.trial import TRIED_PARTS

_SHRUNK = 6  # times: beyond this, most objects are too small for the model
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
        formats: As ``--format`` names them.
        style: Options of `draw_boxes`.
        root: The folder that a data set's file names start from.
        shard: (index, count): take every count-th file, starting at that index.
        joins: A folder whose run this one resumes, or is a shard of. Its recipe holds.
        passed_over: Counts what the job does not read, by kind.
    """

    paths: list[str]
    options: dict[str, Any]
    on_error: Callable[[InputError], object]
    on_progress: Callable[[int], object] = lambda count: None
    formats: Sequence[str] = ("jsonl",)
    draw: bool = False
    crops: bool = False
    style: dict[str, Any] = field(default_factory=dict)
    root: str = ""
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
        self.shrunk_in_vain = 0  # large photos in which nothing was found
        if self.videos:
            import_optional("av", "video")
            check_video_formats(self.formats)
        if {"yolo", "yolo-dataset"} <= set(self.formats):
            raise InputError("yolo and yolo-dataset both write labels/; choose one")
        info = self.detector.info
        self._names = info.names or tuple(map(str, range(info.num_classes or 0)))
        if not self._names and any("dataset" in kind for kind in self.formats):
            raise InputError("a data set lists its classes, which this model hides; pass --names")
        self.detector = self._with_earlier_recipe() or tried_on(
            self.detector, self.paths, self._workers, quick=True
        )

    def _with_earlier_recipe(self) -> Detector | None:
        """Take over what the photos settled before, if this job would only assume it."""
        pipeline, info = self.detector.pipeline, self.detector.info
        open_parts = info.assumed.intersection(TRIED_PARTS)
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
            then=Pictures(self.draw, self.crops, self.style) if self.draw or self.crops else None,
        ):
            self.on_progress(1)
            self.count += 1
            result = Result(outcome) if isinstance(outcome, Detections) else outcome
            if result.found.pages > 1:
                self.passed_over["further page(s) of a photo's file"] += result.found.pages - 1
            self.shrunk_in_vain += self._was_shrunk_in_vain(result.found)
            yield result

    def _was_shrunk_in_vain(self, found: Detections) -> bool:
        if len(found) or self.detector.pipeline.tiling or not found.image_shape:
            return False
        return bool(max(np.divide(found.image_shape, self.detector.info.input_shape)) > _SHRUNK)

    def lines(self, kind: str, records: Iterable[Record]) -> Iterator[str]:
        """Return the text of a format's single file."""
        if kind == "coco":
            return writers.coco_lines(records, self._coco_ids)
        if kind == "csv":
            bom = writers.needs_bom((*self.paths, *self._names))
            return writers.csv_lines(records, any(map(is_video, self.paths)), bom)
        if kind == "yolo":
            return (line for record in records for line in writers.yolo_lines(record))
        if kind == "coco-dataset":
            files = relative_names(self.paths, self.root)
            return datasets.annotation_lines(records, files, self._names, self.shard)
        if kind == "yolo-dataset":
            return iter([datasets.data_yaml(self._names)])
        return map(writers.jsonl_line, records)

    def write(self, path: Path, mode: Mode = "new") -> None:
        """Run the job into a folder. After a crash, ``resume`` finishes it."""
        plan = self._plan
        folder, readings = RunFolder(path, self._settings(), plan), dict[str, Fingerprint]()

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
            inputs = [*self.paths, *self.detector.files, self.annotations, self.style.get("font")]
            with folder.claim(list(filter(None, inputs)), mode):
                self.count += folder.count
                self.on_progress(folder.count)
                for record in folder.records() if plan.has_labels else ():
                    self._write_label(folder, record, only_missing=True)
                for result in itertools.chain(first, results):
                    record = result.found.to_dict()
                    if reading := readings.pop(source := record["source"], None):
                        folder.ledger.note_reading(
                            source, reading._replace(named=plan.naming(source))
                        )
                    self._write_own_files(folder, record, result)
                    folder.append(record)
                for kind, table in plan.tables.items():
                    with (
                        folder.ledger.drafting(table) as draft,
                        # A file's name that is not valid text keeps its bytes.
                        draft.open("w", -1, "utf-8", "surrogateescape", newline="") as file,
                    ):
                        file.writelines(self.lines(kind, folder.records()))
                for video in self.videos if self.draw else ():
                    self._draw_video(folder, video)

    def _write_own_files(self, folder: RunFolder, record: Record, result: Result) -> None:
        self._write_label(folder, record)
        if result.error:
            self.on_error(result.error)
            return
        with self._costing_one_source(record["source"]):
            for crop, data in zip(self._plan.crops(record), result.crops, strict=True):
                folder.ledger.write(crop, data)
        if not (name := self._plan.picture(record["source"])):
            return
        if result.picture:
            with self._costing_one_source(record["source"]):
                folder.ledger.write(name, result.picture)
        elif name in folder.ledger.written:  # a video is drawn again, with this frame
            folder.ledger.delete([name])

    def _write_label(self, folder: RunFolder, record: Record, only_missing: bool = False) -> None:
        """Write a YOLO file and, in a data set, the copy of its photo."""
        if not (label := self._plan.label(record)):
            return

        def wanted(name: str) -> bool:
            return not (only_missing and os.path.lexists(folder.ledger.run.folder / name))

        copy = self._plan.copy(source := record["source"])
        with self._costing_one_source(source):
            if wanted(label):
                text = (
                    datasets.label_text(record, len(self._names))
                    if copy
                    else "".join(writers.yolo_lines(record))
                )
                folder.ledger.write(label, text.encode())
            if copy and wanted(copy):
                with folder.ledger.drafting(copy) as draft:
                    shutil.copyfile(source, draft)

    def _draw_video(self, folder: RunFolder, video: str) -> None:
        """Draw from the journal, so that a resumed video is drawn whole."""
        from npyolox.io.video import Frame, read_frames, write_video
        from npyolox.render.boxes import draw_boxes

        def drawn() -> Iterator[tuple[Frame, Array]]:
            records = folder.records([video])
            with contextlib.suppress(ImageError):  # damage was reported when it was detected in
                for frame in read_frames(video):
                    if frame.number % self.vid_stride == 0:  # other frames keep the last boxes
                        found = Detections.from_dict(next(records, {"detections": []}))
                    yield frame, np.asarray(draw_boxes(frame.pixels(), found, **self.style))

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
        needed = self.draw or self.crops or {"yolo", "coco"} & set(self.formats)
        return output_stems(self.paths) if needed else {}

    @functools.cached_property
    def _coco_ids(self) -> CocoIds:
        dataset = read_coco(self.annotations) if self.annotations else None
        info = self.detector.info
        return CocoIds.assign(self._stems, info.num_classes, info.names, dataset)

    @functools.cached_property
    def _plan(self) -> OutputPlan:
        index, count = self.shard
        tag = f"-{index}-of-{count}" if count > 1 else ""
        ids = self._coco_ids.images if "coco" in self.formats else None
        mirror = None
        if "yolo-dataset" in self.formats:
            mirror = datasets.mirrored_stems(relative_names(self.paths, self.root))
        folders = datasets.class_folders(self._names) if self.crops else None
        format = joined_formats(self.formats)
        return OutputPlan(self.own, self._stems, format, self.draw, tag, ids, mirror, folders)

    def _settings(self) -> dict[str, Any]:
        return {
            **detector_settings(self.detector.pipeline),
            "annotations": self.annotations and file_digest(self.annotations),
            "shards": self.shard[1],
            # Shards that saw different files would take some twice and others never.
            "the list of sources": _fingerprint(self.paths) if self.shard[1] > 1 else None,
            "format": self._plan.format,
            "draw": self.draw,
            "vid_stride": self.vid_stride,
            "crops": self.crops or None,
            "font": self.style.get("font"),
            "style": {name: own for name, own in self.style.items() if name != "font"} or None,
        }


def _fingerprint(paths: list[str]) -> str:
    """Sum up a set of files, wherever their common folder is mounted."""
    full = sorted(map(os.path.abspath, paths))
    root = common_folder(full)
    digest = hashlib.sha256(os.fsencode("\0".join(path[len(root) :] for path in full)))
    return f"{len(paths)} files ({digest.hexdigest()[:12]})"
