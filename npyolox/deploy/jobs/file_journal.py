"""The journal of a run on photos and video files, which survives a crash at any moment.

While the run is in progress, each record (the results of one photo or frame) is appended to
``detections.partial.jsonl``. At the end, the records are put into the order of the sources, and the
tables, such as ``detections.csv``, are rendered from them. The partial journal is deleted last,
once all other files are on disk.
"""

from __future__ import annotations

import json
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path

from npyolox._base.outputs import LineAppender, atomic_write, sync_to_disk, write_text
from npyolox.deploy.jobs.ledger import ForeignFileError, Ledger, SourceEntry
from npyolox.deploy.jobs.manifest import Manifest
from npyolox.deploy.jobs.output_options import Mode
from npyolox.deploy.jobs.pictures import Result
from npyolox.deploy.jobs.plan import OutputPlan
from npyolox.deploy.jobs.resuming import EarlierResults
from npyolox.io.results.run_files import RunFiles
from npyolox.io.results.writers import Record, jsonl_line
from npyolox.io.sources import is_video


class FileJournal:
    """Implements `Journal`, which describes the public methods that have no docstring here.

    Args:
        source_paths: The photos and videos of this run or shard, in order.
    """

    def __init__(self, run: RunFiles, plan: OutputPlan, source_paths: Sequence[str]) -> None:
        self.num_kept_results = 0
        self._run = run
        self._plan = plan
        self._source_paths = source_paths
        self._finished_name = run.finished_journal(plan.formats).name
        self._appender: LineAppender | None = None
        # For each source, these are the ranges of bytes in the journal that hold its records.
        self._byte_ranges: dict[str, list[range]] = {}
        self._last_frames: dict[str, int] = {}

    def has_result(self, source: str, frame: int | None = None) -> bool:
        """Return whether the journal has this frame or, without a frame, any result of a source."""
        if frame is None:
            return source in self._byte_ranges
        return frame <= self._last_frames.get(source, -1)  # A video's frames arrive in order.

    def refuse_files_in_the_way(self, earlier_ledgers: Sequence[Ledger], mode: Mode) -> None:
        names = [self._finished_name, *self._plan.tables]
        # In a resumed run, a file in the way of one source is an error for that source only.
        if not (mode == "resume" and earlier_ledgers):
            names += self._list_files_of_sources()
        for name in names:
            path = os.path.join(self._run.folder, name)
            if os.path.lexists(path) and not any(ledger.owns(name) for ledger in earlier_ledgers):
                raise ForeignFileError(path)

        journal = self._run.journal
        belongs_to_earlier_run = any(ledger.run == self._run for ledger in earlier_ledgers)
        if not belongs_to_earlier_run and journal.exists() and journal.stat().st_size > 0:
            raise ForeignFileError(journal)

    def open(self, ledger: Ledger, manifest: Manifest, resumed_manifest: Manifest | None) -> None:
        self._ledger = ledger
        earlier = EarlierResults(ledger, self._plan, self._source_paths)
        kept_records = earlier.valid_records(resumed_manifest, manifest) if resumed_manifest else ()
        kept_names = set(self._plan.tables)
        with atomic_write(self._run.journal) as temporary_path:
            with temporary_path.open("wb") as file:
                for record in kept_records:
                    start = file.tell()
                    length = file.write(jsonl_line(record).encode())
                    self._index(record, range(start, start + length))
                    kept_names.update(self._plan.file_names(record))
                    self.num_kept_results += 1
            sync_to_disk([temporary_path])

        ledger.delete(name for name in ledger.unsynced if ledger.was_blanked(name))
        ledger.delete_all_except(kept_names)
        ledger.cwd = os.getcwd()
        ledger.sources = earlier.valid_sources()
        ledger.save()
        manifest.save(self._run)
        self._appender = LineAppender(self._run.journal)

    def records_that_may_lack_files(self) -> Iterator[Record]:
        return self.read_records(self._source_paths)

    def begin_result(self, result: Result) -> Record:
        record = result.detections.to_dict()
        if result.fingerprint:
            names = self._plan.output_names(record["source"])
            self._ledger.log_source(record["source"], SourceEntry(result.fingerprint, names))
        return record

    def append(self, record: Record) -> None:
        assert self._appender, "the journal must be open"
        start = self._appender.size
        self._appender.append(jsonl_line(record).encode())
        self._index(record, range(start, self._appender.size))

    def read_records(self, sources: Iterable[str]) -> Generator[Record, None, None]:
        """Yield the records of these sources in their order, whenever each was processed."""
        for line in self._read_lines(sources):
            yield json.loads(line)

    def finish(self) -> None:
        for name, table in self._plan.tables.items():
            records = self.read_records(self._source_paths)
            with self._ledger.temporary_file(name) as path:
                write_text(path, table.render(records, self._plan.context))
        with self._ledger.temporary_file(self._finished_name) as path, path.open("wb") as file:
            file.writelines(self._read_lines(self._source_paths))
        self._ledger.sync()
        self._ledger.save()

        self.close()  # Windows cannot delete an open file.
        self._run.journal.unlink()
        sync_to_disk([self._run.ledger])

    def close(self) -> None:
        if self._appender:
            self._appender.close()

    def _list_files_of_sources(self) -> Iterator[str]:
        """Yield the names of the drawn pictures, copies and labels that the run will write."""
        plan = self._plan
        if not plan.draws and plan.label_format is None:
            return
        for source in self._source_paths:
            yield from filter(None, [plan.drawn_name(source), plan.copy_name(source)])
            if not is_video(source):
                yield from filter(None, [plan.label_name({"source": source})])
            elif first_label := plan.label_name({"source": source, "frame": 0}):
                # The number of frames is unknown, so any file with a frame's name is in the way.
                label_folder = Path(first_label).parent
                for path in (self._run.folder / label_folder).glob("[0-9]" * 6 + "*.txt"):
                    yield (label_folder / path.name).as_posix()

    def _index(self, record: Record, byte_range: range) -> None:
        ranges = self._byte_ranges.setdefault(record["source"], [])
        if ranges and ranges[-1].stop == byte_range.start:
            ranges[-1] = range(ranges[-1].start, byte_range.stop)
        else:
            ranges.append(byte_range)
        if "frame" in record:
            self._last_frames[record["source"]] = record["frame"]

    def _read_lines(self, sources: Iterable[str]) -> Iterator[bytes]:
        with self._run.journal.open("rb") as file:
            for source in sources:
                for byte_range in self._byte_ranges.get(source, ()):
                    position = file.seek(byte_range.start)
                    while position < byte_range.stop and (line := file.readline()):
                        position += len(line)
                        yield line
