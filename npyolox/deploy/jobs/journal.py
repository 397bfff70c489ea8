"""The interface of a journal, the file in which a run stores its results.

A journal has one line of JSON for each photo or frame, called a record. The other result formats
are rendered from it. There are two implementations, because files can be read again and streams
cannot: `file_journal.FileJournal` and `stream_journal.StreamJournal`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

from npyolox.deploy.jobs.ledger import Ledger
from npyolox.deploy.jobs.manifest import Manifest
from npyolox.deploy.jobs.output_options import Mode
from npyolox.deploy.jobs.pictures import Result
from npyolox.io.results.writers import Record


class Journal(Protocol):
    """The methods are listed in the order in which a job calls them.

    Attributes:
        num_kept_results: How many of the job's results were already in the journal at the start.
    """

    num_kept_results: int

    def refuse_files_in_the_way(self, earlier_ledgers: Sequence[Ledger], mode: Mode) -> None:
        """Raise `InputError` if the job would have to replace a file that no earlier run owns."""

    def open(self, ledger: Ledger, manifest: Manifest, resumed_manifest: Manifest | None) -> None:
        """Take over the results of the resumed run, if any, and save the ledger and manifest."""

    def records_that_may_lack_files(self) -> Iterator[Record]:
        """Yield the earlier records whose labels and copies must be written if they are missing."""

    def begin_result(self, result: Result) -> Record:
        """Log a result's source in the ledger, and return the result's record."""

    def append(self, record: Record) -> None:
        """Store a record. The caller has written the image's own files, such as its crops."""

    def finish(self) -> None:
        """Complete the result files, and wait until they are on disk."""

    def close(self) -> None:
        """Close any open file. This is also called after an error."""
