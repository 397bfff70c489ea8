"""The one runner for photos, video files and streams: it detects, and writes each result."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from npyolox._base.files import file_digest
from npyolox.deploy.detector import Detector, detection_pipeline
from npyolox.deploy.jobs.file_journal import FileJournal
from npyolox.deploy.jobs.manifest import Manifest, detector_settings
from npyolox.deploy.jobs.output_options import OutputOptions
from npyolox.deploy.jobs.pictures import PictureMaker, Result
from npyolox.deploy.jobs.plan import OutputPlan
from npyolox.deploy.jobs.run_folder import RunFolder
from npyolox.deploy.jobs.segments import Segments
from npyolox.deploy.jobs.sources import FileSources, StreamSources
from npyolox.deploy.jobs.stream_journal import StreamJournal
from npyolox.deploy.jobs.summary import JobSummary
from npyolox.deploy.jobs.videos import check_recording, draw_video_file
from npyolox.deploy.jobs.writer import ResultWriter
from npyolox.deploy.streaming import SkipPredicate
from npyolox.errors import ImageError, InputError
from npyolox.io.results.formats import formats_to_text
from npyolox.io.results.run_files import RunFiles
from npyolox.model.facts import Origin


@dataclass
class Job:
    """What to detect in, and what to write. Making a job does no work.

    Attributes:
        output: The options that say what to write, and where.
        plan: The names of the output files.
        vid_stride: Only every n-th frame of a video or stream is used.
        on_error: Receives each error that affects only one source, unless it repeats that source's
            previous error. The job then continues.
        on_note: Receives each sentence that tells the user how an earlier run is resumed.
        on_progress: Receives the number of images that have been dealt with since its last call.
        summary: The counts so far.
    """

    sources: FileSources | StreamSources
    detector: Detector
    output: OutputOptions
    plan: OutputPlan
    vid_stride: int
    on_error: Callable[[InputError], object]
    on_note: Callable[[str], object]
    on_progress: Callable[[int], object] = lambda count: None
    summary: JobSummary = field(default_factory=JobSummary)

    def detect(self, is_done: SkipPredicate | None = None) -> Generator[Result, None, None]:
        """Yield the result of each photo and frame, except those for which ``is_done`` is true."""
        picture_maker = None
        if self.output.draw or self.output.crops:
            picture_maker = PictureMaker(
                draws_photos=self.output.draw,
                draws_frames=self.output.draw and self.reads_streams,
                saves_crops=self.output.crops,
                style=self.output.style,
            )
        results = self.sources.detect(
            self.detector,
            is_done,
            vid_stride=self.vid_stride,
            on_error=self._report_unreadable_source,
            then=picture_maker,
        )
        with contextlib.closing(results):
            for result in results:
                self.on_progress(1)
                self.summary.count_result(result.detections, self.detector)
                yield result

    def write(self) -> None:
        """Run the job, and write its results into the output folder."""
        assert self.output.folder is not None
        run = RunFiles(Path(self.output.folder), self.plan.shard_tag)
        folder = self._make_run_folder(run)
        journal: FileJournal | StreamJournal
        if isinstance(self.sources, FileSources):
            journal = FileJournal(run, self.plan, self.sources.shard_paths)
            results = self.detect(is_done=journal.has_result)
        else:
            folder.check()  # The first frame may be hours away, so a mistake is reported now.
            journal = StreamJournal(run, self.plan)
            results = self.detect()

        with contextlib.closing(results):
            # The folder is changed only once the job has shown that it works. But a new or resumed
            # job on files must open its journal first, to learn which sources are left to do.
            waits_for_result = self.reads_streams or self.output.overwrite
            first_results = []
            if waits_for_result:
                # `results` is a generator, so this first request is what opens the sources and
                # connects to the cameras. It returns nothing if they all fail or are stopped.
                first_results = list(itertools.islice(results, 1))
            if first_results and self.reads_streams and self.output.overwrite:
                _refuse_to_overwrite_without_pictures(first_results[0])
            # A shard goes on even without results, because the other shards need it to be complete.
            if waits_for_result and not first_results and not self.plan.shard_tag:
                self.summary.left_folder_unchanged = True
            else:
                self._write_all(itertools.chain(first_results, results), folder, journal)

    def _write_all(
        self, results: Iterable[Result], folder: RunFolder, journal: FileJournal | StreamJournal
    ) -> None:
        segments = None
        if isinstance(journal, StreamJournal) and self.output.segment_seconds:
            segments = Segments(self.output.segment_seconds, journal.path)

        with folder.open(journal) as (ledger, resumed_manifest):
            self._report_resumed_run(journal.num_kept_results, folder.manifest, resumed_manifest)
            writer = ResultWriter(self.plan, ledger, journal, segments, self._report_error)
            with contextlib.closing(writer):
                writer.restore_missing_files()
                for result in results:
                    writer.write(result)
                if isinstance(journal, FileJournal):
                    self._draw_video_files(journal, writer)
                writer.finish()

    @property
    def reads_streams(self) -> bool:
        return isinstance(self.sources, StreamSources)

    def _make_run_folder(self, run: RunFiles) -> RunFolder:
        other_inputs = [*self.detector.files, self.output.annotations, self.output.font]
        return RunFolder(
            run,
            self._make_manifest(),
            self.output.mode,
            self.sources.paths,
            [path for path in other_inputs if path],
        )

    def _make_manifest(self) -> Manifest:
        output = self.output
        _, num_shards = self.sources.shard
        source_list = None
        if isinstance(self.sources, FileSources) and num_shards > 1:
            # Shards that saw different files would process some twice and others never.
            source_list = self.sources.describe_list()
        style_without_font = {name: value for name, value in output.style.items() if name != "font"}
        settings = {
            **detector_settings(detection_pipeline(self.detector)),
            "annotations": output.annotations and file_digest(output.annotations),
            "shards": num_shards,
            "the list of sources": source_list,
            "format": formats_to_text(self.plan.formats),
            "draw": output.draw,
            "vid_stride": self.vid_stride,
            "crops": output.crops or None,
            "font": output.font,
            "style": style_without_font or None,
        }
        return Manifest(
            # Tuples become lists here, so that the settings can be compared with stored ones.
            settings=json.loads(json.dumps(settings)),
            reads_streams=self.reads_streams,
            recipe_was_given=self.detector.info.provenance["recipe"].origin is Origin.OPTION,
        )

    def _report_resumed_run(
        self, num_kept_results: int, manifest: Manifest, resumed_manifest: Manifest | None
    ) -> None:
        self.summary.num_results += num_kept_results
        self.on_progress(num_kept_results)
        if resumed_manifest is None:
            return
        changed_settings = manifest.settings_changed_since(resumed_manifest)
        if self.reads_streams:
            # A setting that the earlier run did not store is not known to have changed.
            changed_settings = [key for key in changed_settings if key in resumed_manifest.settings]
            if changed_settings:
                self.on_note(
                    "the earlier results are kept, but were made with other settings: "
                    + ", ".join(changed_settings)
                )
        elif "recipe" in changed_settings:
            self.on_note(
                f"the photos now give the recipe {manifest.settings['recipe']} instead of "
                f"{resumed_manifest.settings['recipe']}, so all sources are processed again"
            )

    def _draw_video_files(self, journal: FileJournal, writer: ResultWriter) -> None:
        """Draw each video file from the journal, so that a resumed video is drawn completely."""
        assert isinstance(self.sources, FileSources)
        for video in self.sources.shard_videos:
            if journal.has_result(video):
                with contextlib.closing(journal.read_records([video])) as records:
                    draw = functools.partial(
                        draw_video_file, video, records, self.vid_stride, self.output.style
                    )
                    writer.write_drawn_video(video, draw)

    def _report_unreadable_source(self, error: ImageError) -> None:
        self.on_progress(1)
        self._report_error(error)

    def _report_error(self, error: InputError) -> None:
        """Count the error's source, and pass the error on unless it repeats that source's last."""
        message = str(error)
        source = self._find_source_of(message)
        if self.summary.last_error_by_source.get(source) != message:
            self.summary.last_error_by_source[source] = message
            self.on_error(error)

    def _find_source_of(self, message: str) -> str:
        """Return the name in a message of the form ``NAME: cause``, or else the whole message."""
        # A path may itself contain ": ", so every such position is tried, from the last one on.
        name = message
        while name := name.rpartition(": ")[0]:
            if name in self._source_names:
                return name
        return message

    @functools.cached_property
    def _source_names(self) -> set[str]:
        return set(self.sources.names)


def _refuse_to_overwrite_without_pictures(first_result: Result) -> None:
    """Raise `InputError` if a stream's first frame cannot be drawn, cropped or encoded as video.

    An earlier recording cannot be made again, so it is deleted only if the new one can be written.
    """
    outcome = "the output folder is left as it was"
    if first_result.picture_error:
        raise InputError(f"{first_result.picture_error}; {outcome}")
    if first_result.drawn_frame is not None:
        try:
            check_recording(first_result.drawn_frame, first_result.frame_rate)
        except ImageError as error:
            raise InputError(f"{first_result.detections.source}: {error}; {outcome}") from None
