"""``--segment SECONDS``, which divides the results and videos of an endless run into files.

The files of the current segment have their usual names, such as ``detections.jsonl`` and
``drawn/door.mp4``. When the segment ends, they are moved into the folder ``segments/``. Every file
there is finished and belongs to the user: no job reads, replaces or deletes it.
"""

from __future__ import annotations

import contextlib
import os
from datetime import datetime, timezone
from pathlib import Path

from npyolox._base.outputs import find_unused_path
from npyolox.deploy.jobs.ledger import Ledger
from npyolox.io.results.run_files import complete_json_lines
from npyolox.io.results.writers import Record

SEGMENTS_FOLDER = "segments"

# This is the basic form of ISO 8601, in UTC. It has no colons, which Windows forbids in file names.
_TIME_FORMAT = "%Y%m%dT%H%M%SZ"


class Segments:
    """Divides the clock into periods of equal length, so that hourly segments start on the hour.

    Args:
        seconds: The length of a segment.
        journal_path: The file in which the run stores the results of the current segment.
    """

    def __init__(self, seconds: float, journal_path: Path) -> None:
        self._seconds = seconds
        self._journal_path = journal_path
        self._current_period: int | None = None

    def starts_new_segment(self, time: datetime) -> bool:
        """Return whether the result with this time is the first of a segment.

        This is always true for a job's first result, so that the files which a killed job has left
        are finished too.
        """
        period = int(time.timestamp() // self._seconds)
        # Frames of different cameras can be slightly out of order, so a result from the previous
        # period stays in the current segment. An even earlier time means that the clock was reset.
        current_period = self._current_period
        if current_period is not None and period in (current_period, current_period - 1):
            return False
        self._current_period = period
        return True

    def finish_segment(self, ledger: Ledger) -> None:
        """Move the run's files into ``segments/``. The caller has closed the videos."""
        folder = ledger.run.folder
        start_time = self._read_start_time().astimezone(timezone.utc).strftime(_TIME_FORMAT)
        # The journal supplies the start time, so it goes last in case the process is killed.
        journal_name = self._journal_path.name
        for name in sorted(ledger.digests, key=lambda name: name == journal_name):
            path = folder / name
            is_hidden_journal = path.name.startswith(".")
            if is_hidden_journal:
                path.unlink(missing_ok=True)
            elif path.exists():  # The user may have moved the file already.
                destination = folder / SEGMENTS_FOLDER / f"{start_time}-{path.name}"
                destination.parent.mkdir(exist_ok=True)
                os.replace(path, find_unused_path(destination))
            ledger.forget(name)
        ledger.save()

    def _read_start_time(self) -> datetime:
        """Return the time of the journal's first result, or else the current time."""
        with contextlib.closing(complete_json_lines(self._journal_path)) as lines:
            first_record: Record = next((record for _, record in lines), {})
        try:
            return datetime.fromisoformat(first_record["time"])
        except (KeyError, TypeError, ValueError):
            return datetime.now(timezone.utc)
