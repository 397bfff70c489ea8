"""The one writer through which every result reaches the output folder."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path

from npyolox.deploy.jobs.journal import Journal
from npyolox.deploy.jobs.ledger import ForeignFileError, Ledger
from npyolox.deploy.jobs.pictures import Result
from npyolox.deploy.jobs.plan import OutputPlan
from npyolox.deploy.jobs.segments import Segments
from npyolox.deploy.jobs.videos import StreamVideos
from npyolox.errors import ImageError, InputError
from npyolox.io.datasets.dataset_photos import write_copy
from npyolox.io.results.writers import Record

# These errors are caused by the name of one file. Any other failure to write, such as a full disk,
# ends the job.
_FILE_NAME_ERRORS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST, errno.EILSEQ, errno.EINVAL)


class ResultWriter:
    """Writes the results of photos, video frames and live frames into an open output folder.

    Args:
        plan: The names of the output files.
        ledger: Writes the files, and keeps a list of them.
        journal: Stores each result's record, and renders the result formats from the records.
        segments: Says when to start new files, if the job has ``--segment``.
        on_error: Receives each error that affects only one source. The job then continues.
    """

    def __init__(
        self,
        plan: OutputPlan,
        ledger: Ledger,
        journal: Journal,
        segments: Segments | None,
        on_error: Callable[[InputError], object],
    ) -> None:
        self._plan = plan
        self._ledger = ledger
        self._journal = journal
        self._segments = segments
        self._on_error = on_error
        self._videos = StreamVideos(ledger, takes_digests=segments is None)

    def restore_missing_files(self) -> None:
        """Write the labels and data set copies that the results of a resumed run lack."""
        if self._plan.label_format is not None:
            for record in self._journal.records_that_may_lack_files():
                self._write_label_and_copy(record, only_if_missing=True)

    def write(self, result: Result) -> None:
        """Write one result. Its record comes after its files, so a record's files always exist."""
        if self._segments:
            time = result.detections.time or datetime.now(timezone.utc)
            if self._segments.starts_new_segment(time):
                self._finish_segment()

        record = self._journal.begin_result(result)
        self._write_label_and_copy(record)
        if result.picture_error:
            self._on_error(result.picture_error)
        else:
            self._write_pictures(record, result)
        self._journal.append(record)

    def write_drawn_video(self, source: str, draw: Callable[[Path], None]) -> None:
        """Call ``draw(path)`` to write the drawn version of a video file, unless that exists."""
        name = self._plan.drawn_name(source)
        if name and not self._ledger.is_present(name):
            with self._reporting_errors_of(source), self._ledger.temporary_file(name) as path:
                draw(path)

    def finish(self) -> None:
        """Complete all files, after the last result."""
        self._videos.close()
        self._journal.finish()
        if self._segments:
            self._finish_segment()

    def close(self) -> None:
        """Close the videos. This is also called after an error."""
        self._videos.close()

    def _finish_segment(self) -> None:
        assert self._segments is not None
        self._videos.close()
        self._segments.finish_segment(self._ledger)

    def _write_label_and_copy(self, record: Record, only_if_missing: bool = False) -> None:
        label_name = self._plan.label_name(record)
        if label_name is None:
            return

        def is_wanted(name: str) -> bool:
            return not (only_if_missing and os.path.lexists(self._ledger.run.folder / name))

        source = record["source"]
        copy_name = self._plan.copy_name(source)
        if is_wanted(label_name):
            with self._reporting_errors_of(source):
                self._ledger.write(label_name, self._plan.label_text(record).encode())
        if copy_name and is_wanted(copy_name):
            with self._reporting_errors_of(source), self._ledger.temporary_file(copy_name) as path:
                write_copy(source, path)

    def _write_pictures(self, record: Record, result: Result) -> None:
        source = record["source"]
        for name, crop in zip(self._plan.crop_names(record), result.crops, strict=True):
            with self._reporting_errors_of(source):
                self._ledger.write(name, crop)

        drawn_name = self._plan.drawn_name(source)
        if drawn_name is None:
            return
        if result.drawn_photo is not None:
            with self._reporting_errors_of(source):
                self._ledger.write(drawn_name, result.drawn_photo)
        elif result.drawn_frame is not None:
            stem = self._plan.stem_of(source)
            time = record["timestamp"]
            with self._reporting_errors_of(source):
                self._videos.add_frame(stem, result.drawn_frame, time, result.frame_rate)
        elif drawn_name in self._ledger.digests:
            # A video file has gained a result, so its earlier drawn version is outdated.
            self._ledger.delete([drawn_name])

    @contextlib.contextmanager
    def _reporting_errors_of(self, source: str) -> Iterator[None]:
        """Pass an error to ``on_error`` instead of raising it, if it affects only this source."""
        try:
            yield
        except (ForeignFileError, ImageError) as error:
            self._on_error(InputError(f"{source}: {error}"))
        except OSError as error:
            if error.errno not in _FILE_NAME_ERRORS:
                raise
            cause = f"cannot write {error.filename2 or error.filename} ({error.strerror})"
            self._on_error(InputError(f"{source}: {cause}; rename it"))
