"""A detection job: files in, result files out."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from npyolox._base.arrays import Array, as_count
from npyolox._base.cpus import usable_cpus
from npyolox._base.extras import import_optional
from npyolox._base.files import common_folder, file_digest
from npyolox.conventions.recipes import RECIPES, Recipe
from npyolox.deploy import streaming
from npyolox.deploy.detector import Detector, detection_pipeline
from npyolox.deploy.jobs.ledger import Fingerprint, ForeignFileError, read_source
from npyolox.deploy.jobs.output_options import OutputOptions
from npyolox.deploy.jobs.pictures import Pictures, Result
from npyolox.deploy.jobs.plan import OutputPlan, check_video_formats, joined_formats
from npyolox.deploy.jobs.run_folder import RunFolder
from npyolox.deploy.jobs.settings import detector_settings
from npyolox.deploy.jobs.summary import MAX_USEFUL_DOWNSCALE, JobSummary
from npyolox.detections import Detections
from npyolox.errors import ImageError, InputError
from npyolox.io.datasets.coco_json import read_coco
from npyolox.io.datasets.dataset_photos import copy_suffix, needs_conversion, write_copy
from npyolox.io.output_names import output_stems, relative_names, source_root
from npyolox.io.results import datasets, writers
from npyolox.io.results.coco import CocoIds
from npyolox.io.results.run_files import RunFiles
from npyolox.io.results.writers import Record
from npyolox.io.sources import expand_source, is_video, read_path_list, unique_paths
from npyolox.model.file import ModelFile
from npyolox.model.recognition.recipe_comparison import RecipeSample

# These come of one file's name. Any other failure to write, such as a full disk, ends the job.
_NAME_ERRORS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST, errno.EILSEQ, errno.EINVAL)


@dataclass
class Job:
    """What to detect in, and what to make of it.

    Attributes:
        paths: Image and video files: all of them, also for one shard.
        options: Those of `Detector`.
        output: What to write, and where.
        on_error: Told of each file that cannot be read, or whose own outputs cannot be written.
            The job goes on.
        on_progress: Told of each image or frame that is dealt with, or was before.
        root: The folder that a data set's file names start from.
        shard: (index, count): take every count-th file, starting at that index.
        summary: The counts so far.
    """

    paths: list[str]
    options: dict[str, Any]
    output: OutputOptions
    on_error: Callable[[InputError], object]
    on_progress: Callable[[int], object] = lambda count: None
    root: str = ""
    vid_stride: int = 1
    shard: tuple[int, int] = (0, 1)
    scheduler: str | None = None
    summary: JobSummary = field(default_factory=JobSummary)

    @classmethod
    def from_sources(
        cls,
        sources: list[str],
        stdin: IO[bytes],
        options: dict[str, Any],
        output: OutputOptions,
        **settings: Any,
    ) -> Job:
        """Make the job for files, folders and globs. ``-`` stands for the paths in ``stdin``."""
        summary = JobSummary()
        paths = []
        for source in sources:
            if source == "-":
                paths += read_path_list(stdin, summary.passed_over)
            else:
                paths += expand_source(source, summary.passed_over)
        paths = unique_paths(paths)
        root = source_root(sources, paths)
        return cls(paths, options, output, root=root, summary=summary, **settings)

    def __post_init__(self) -> None:
        self.summary.num_sources = len(self.paths)
        self.formats = self.output.formats_or_default
        self.shard_paths = self.paths
        index, count = self.shard
        if count > 1:  # dealt out by name, so that machines which list files in any order agree
            mine = set(sorted(self.paths, key=os.path.abspath)[index::count])
            self.shard_paths = [path for path in self.paths if path in mine]
        self.videos = list(filter(is_video, self.shard_paths))
        self._check_options()

        cpus = as_count("threads", self.options.get("threads", usable_cpus()))
        self._workers = streaming.choose_worker_count(cpus, self.paths)
        # Loaded for the threads that each worker will have, so that one session serves the job.
        threads = 1 if self._workers == cpus else cpus
        sample = RecipeSample(
            self.paths, self._workers, stop_early=True, find_earlier_recipe=self._earlier_recipe
        )
        self.detector = Detector(**{**self.options, "threads": threads}, photos=sample)
        info = self.detector.info
        self._names = info.names or tuple(map(str, range(info.num_classes or 0)))
        if not self._names and any("dataset" in kind for kind in self.formats):
            raise InputError("a data set lists its classes, which this model hides; pass --names")

    @property
    def has_several_images(self) -> bool:
        return len(self.paths) > 1 or is_video(self.paths[0])

    def _check_options(self) -> None:
        self.output.check(self.has_several_images)
        as_count("--vid-stride", self.vid_stride)
        if self.videos:
            import_optional("av", "video")
            check_video_formats(self.formats)
        if {"yolo", "yolo-dataset"} <= set(self.formats):
            raise InputError("yolo and yolo-dataset both write labels/; choose one")

    def _earlier_recipe(self, model_file: ModelFile) -> Recipe | None:
        """Return the recipe of the run that this one resumes, or of another shard of it."""
        if not self.output.folder or self.output.overwrite:
            return None
        for run in RunFiles.all_in(Path(self.output.folder)):
            settings = run.read_manifest()["settings"]
            if settings.get("the model's SHA-256") == model_file.digests():
                return RECIPES.resolve(settings["recipe"])
        return None

    def _report_error(self, error: InputError) -> None:
        self.summary.num_errors += 1
        self.on_error(error)

    def results(
        self,
        sources: Iterable[str | streaming.StreamItem],
        skip: streaming.SkipPredicate | None = None,
    ) -> Generator[Result, None, None]:
        """Detect in some of this shard's files, in order."""

        def failed(error: ImageError) -> None:
            self.on_progress(1)
            self._report_error(error)

        for outcome in self.detector.stream(
            sources,
            vid_stride=self.vid_stride,
            workers=self._workers,
            scheduler=self.scheduler,
            on_error=failed,
            skip=skip,
            then=Pictures(self.output.draw, self.output.crops, self.output.style)
            if self.output.draw or self.output.crops
            else None,
        ):
            self.on_progress(1)
            self.summary.num_results += 1
            result = Result(outcome) if isinstance(outcome, Detections) else outcome
            if result.found.pages > 1:
                self.summary.passed_over["further page(s) of a photo's file"] += (
                    result.found.pages - 1
                )
            self.summary.num_empty_large_images += self._is_empty_large_image(result.found)
            yield result

    def _is_empty_large_image(self, found: Detections) -> bool:
        if len(found) or self.detector.tiling or not found.image_shape:
            return False
        return bool(
            max(np.divide(found.image_shape, self.detector.info.input_shape)) > MAX_USEFUL_DOWNSCALE
        )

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
            stems = self._plan.mirror or {}
            copies = {source: stem + copy_suffix(source) for source, stem in stems.items()}
            return datasets.annotation_lines(records, files, self._names, self.shard, copies)
        if kind == "class-list":
            return iter([datasets.classes_text(self._names)])
        if kind == "yolo-dataset":
            return iter([datasets.data_yaml(self._names)])
        return map(writers.jsonl_line, records)

    def write(self) -> None:
        """Run the job into its output folder. After a crash, ``resume`` finishes it."""
        path = Path(self.output.folder or "")
        mode = self.output.mode
        plan = self._plan
        folder, readings = RunFolder(path, self._settings(), plan), dict[str, Fingerprint]()

        def fetch(source: str) -> bytes | str:
            image, readings[source] = read_source(source)
            return image

        def unread() -> Iterator[str | streaming.StreamItem]:
            for source in self.shard_paths:
                if is_video(source):
                    if not folder.is_done(source):
                        fetch(source)
                    yield source
                elif not folder.is_done(source):
                    yield streaming.StreamItem(functools.partial(fetch, source), source)

        with contextlib.closing(self.results(unread(), folder.is_done)) as results:
            # An earlier run goes only once this one has shown that it works.
            first = list(itertools.islice(results, 1 if mode == "overwrite" else 0))
            if mode == "overwrite" and self.shard_paths and not first and self.shard[1] == 1:
                self.summary.kept_earlier_run = True
                return
            inputs = [
                *self.paths,
                *self.detector.files,
                self.output.annotations,
                self.output.style.get("font"),
            ]
            with folder.claim(list(filter(None, inputs)), mode):
                self.summary.num_results += folder.count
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
                for video in self.videos if self.output.draw else ():
                    self._draw_video(folder, video)

    def _write_own_files(self, folder: RunFolder, record: Record, result: Result) -> None:
        self._write_label(folder, record)
        if result.error:
            self._report_error(result.error)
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
            if copy and (wanted(copy) or _is_unconverted_copy(folder, source, copy)):
                with folder.ledger.drafting(copy) as draft:
                    write_copy(source, draft)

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
                    yield frame, np.asarray(draw_boxes(frame.pixels(), found, **self.output.style))

        name = str(self._plan.picture(video))
        if folder.is_done(video) and not folder.ledger.has(name):
            with self._costing_one_source(video), folder.ledger.drafting(name) as draft:
                write_video(draft, drawn())

    @contextlib.contextmanager
    def _costing_one_source(self, source: str) -> Iterator[None]:
        try:
            yield
        except (ForeignFileError, ImageError) as error:
            self._report_error(InputError(f"{source}: {error}"))
        except OSError as error:
            if error.errno not in _NAME_ERRORS:
                raise
            cause = f"cannot write {error.filename2 or error.filename} ({error.strerror})"
            self._report_error(InputError(f"{source}: {cause}; rename it"))

    @functools.cached_property
    def _stems(self) -> dict[str, str]:
        needed = self.output.draw or self.output.crops or {"yolo", "coco"} & set(self.formats)
        return output_stems(self.paths) if needed else {}

    @functools.cached_property
    def _coco_ids(self) -> CocoIds:
        dataset = read_coco(self.output.annotations) if self.output.annotations else None
        info = self.detector.info
        return CocoIds.assign(self._stems, info.num_classes, info.names, dataset)

    @functools.cached_property
    def _plan(self) -> OutputPlan:
        index, count = self.shard
        tag = f"-{index}-of-{count}" if count > 1 else ""
        ids = self._coco_ids.image_ids if "coco" in self.formats else None
        mirror = None
        if "yolo-dataset" in self.formats:
            mirror = datasets.dataset_stems(relative_names(self.paths, self.root))
        folders = datasets.class_folders(self._names) if self.output.crops else None
        format = joined_formats(self.formats)
        return OutputPlan(
            self.shard_paths, self._stems, format, self.output.draw, tag, ids, mirror, folders
        )

    def _settings(self) -> dict[str, Any]:
        return {
            **detector_settings(detection_pipeline(self.detector)),
            "annotations": self.output.annotations and file_digest(self.output.annotations),
            "shards": self.shard[1],
            # Shards that saw different files would take some twice and others never.
            "the list of sources": _fingerprint(self.paths) if self.shard[1] > 1 else None,
            "format": self._plan.format,
            "draw": self.output.draw,
            "vid_stride": self.vid_stride,
            "crops": self.output.crops or None,
            "font": self.output.style.get("font"),
            "style": {name: own for name, own in self.output.style.items() if name != "font"}
            or None,
        }


def _is_unconverted_copy(folder: RunFolder, source: str, copy: str) -> bool:
    """Return whether a copy is one that trainers misread, as in a data set of format version 1."""
    ledger = folder.ledger
    is_exact_copy = ledger.readings[source].digest in ledger.written.get(copy, ())
    return is_exact_copy and needs_conversion(source) and ledger.owns(copy)


def _fingerprint(paths: list[str]) -> str:
    """Sum up a set of files, wherever their common folder is mounted."""
    full = sorted(map(os.path.abspath, paths))
    root = common_folder(full)
    digest = hashlib.sha256(os.fsencode("\0".join(path[len(root) :] for path in full)))
    return f"{len(paths)} files ({digest.hexdigest()[:12]})"
