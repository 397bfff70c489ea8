"""Lock an output folder for one job, and take over or remove the run that it already holds."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from npyolox._base.files import PathLike
from npyolox._base.outputs import refuse_to_overwrite_inputs, temporary_path_for
from npyolox.deploy.jobs.earlier_runs import select_earlier_runs
from npyolox.deploy.jobs.journal import Journal
from npyolox.deploy.jobs.ledger import Ledger
from npyolox.deploy.jobs.manifest import Manifest
from npyolox.deploy.jobs.migration import migrate, read_manifests
from npyolox.deploy.jobs.only_copies import refuse_to_lose_photos
from npyolox.deploy.jobs.output_options import Mode
from npyolox.deploy.jobs.stream_journal import clean_up_after_kill
from npyolox.errors import InputError
from npyolox.io.results.run_files import RunFiles

_START_LOCK_NAME = ".npyolox-starting"


class OpenRun(NamedTuple):
    """A run that is ready for results.

    Attributes:
        ledger: The ledger through which the run's files are written.
        resumed_manifest: The manifest of the run that is being resumed, if there is one.
    """

    ledger: Ledger
    resumed_manifest: Manifest | None


@dataclass(frozen=True)
class RunFolder:
    """The output folder of one job.

    Attributes:
        run: The paths of the job's bookkeeping files.
        manifest: The job's settings.
        mode: What to do with an earlier run.
        source_paths: The job's photos and videos.
        other_inputs: The other files that the job reads, such as its model.
    """

    run: RunFiles
    manifest: Manifest
    mode: Mode
    source_paths: Sequence[str]
    other_inputs: Sequence[PathLike]

    def check(self) -> None:
        """Refuse a folder that `open` would refuse because of its manifests. Nothing is changed."""
        self._refuse_file()
        self._find_earlier_runs()

    @contextlib.contextmanager
    def open(self, journal: Journal) -> Iterator[OpenRun]:
        """Hold the run's lock, with the journal open for results."""
        import filelock

        self._refuse_file()
        self.run.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as cleanup:
            # Shards that start together take turns, so that each sees what the previous one did.
            with filelock.FileLock(self.run.folder / _START_LOCK_NAME):
                cleanup.enter_context(_lock_run(self.run))
                opened = self._take_over(journal)
                _remove_leftovers(self.run.folder)
                cleanup.callback(opened.ledger.close)
                cleanup.callback(journal.close)
                journal.open(opened.ledger, self.manifest, opened.resumed_manifest)
            yield opened

    def _refuse_file(self) -> None:
        folder = self.run.folder
        if os.path.lexists(folder) and not folder.is_dir():
            raise InputError(f"{folder} is a file; -o takes a folder")

    def _find_earlier_runs(self) -> dict[RunFiles, Manifest]:
        """Return the runs to resume or overwrite, with their manifests."""
        manifests = read_manifests(self.run.folder)
        runs = select_earlier_runs(manifests, self.run, self.manifest, self.mode)
        return {run: manifests[run] for run in runs}

    def _take_over(self, journal: Journal) -> OpenRun:
        """Load the run that is resumed, or remove the runs that are overwritten."""
        earlier_runs = self._find_earlier_runs()
        with contextlib.ExitStack() as other_locks:
            ledgers = []
            for run in earlier_runs:
                if run != self.run:
                    other_locks.enter_context(_lock_run(run))
                migrate(run)
                ledger = Ledger.load(run)
                if self.manifest.reads_streams:
                    clean_up_after_kill(ledger)
                ledgers.append(ledger)

            # Every check comes before the first output is deleted, so a refused job loses nothing.
            self._refuse_to_lose_inputs(ledgers)
            journal.refuse_files_in_the_way(ledgers, self.mode)
            if self.mode == "resume" and ledgers:
                return OpenRun(ledgers[0], earlier_runs[self.run])
            for ledger in ledgers:
                _remove_run(ledger, earlier_runs[ledger.run])
        return OpenRun(Ledger(self.run), resumed_manifest=None)

    def _refuse_to_lose_inputs(self, ledgers: list[Ledger]) -> None:
        for ledger in ledgers:
            refuse_to_overwrite_inputs(
                outputs=(self.run.folder / name for name in ledger.digests),
                inputs=[*self.source_paths, *self.other_inputs],
                message="{} is an input; choose another folder",
            )
            refuse_to_lose_photos(ledger, self.source_paths)


@contextlib.contextmanager
def _lock_run(run: RunFiles) -> Iterator[None]:
    """Hold a run's lock, or raise `InputError` if another process holds it."""
    import filelock

    try:
        lock = filelock.FileLock(run.lock).acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"another run is writing to {run.folder}; wait for it") from None
    with lock:
        yield


def _remove_run(ledger: Ledger, manifest: Manifest) -> None:
    """Delete the files that a run owns, and then its bookkeeping files."""
    run = ledger.run
    if not manifest.reads_streams:
        # If the process is killed from here on, what is left is an unfinished run without results.
        run.journal.write_bytes(b"")
    ledger.delete_all_except(())
    _delete_bookkeeping_files(run)


def _remove_leftovers(folder: Path) -> None:
    """Clean up after runs that were killed while they had no manifest and no results.

    That is the case just after a run has started, and just before its removal is complete. An empty
    journal that stayed behind would make the folder look unfinished for ever.
    """
    for run in RunFiles.all_started_in(folder):
        has_results = run.journal.exists() and run.journal.stat().st_size > 0
        if not run.manifest.exists() and not has_results:
            _delete_bookkeeping_files(run)


def _delete_bookkeeping_files(run: RunFiles) -> None:
    for path in (run.ledger, run.manifest, run.journal):
        temporary_path_for(path).unlink(missing_ok=True)
        path.unlink(missing_ok=True)
