"""What happened in a detection job. The job fills it in, and the command line prints it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

# If a photo is scaled down by more than this factor, most objects in it are too small to detect.
# The value was chosen, not measured.
MAX_USEFUL_DOWNSCALE = 6


@dataclass
class JobSummary:
    """The counts of a job.

    Attributes:
        num_sources: The input files. If the job is split into shards that run separately, this
            counts the files of all shards.
        num_results: The images and frames that have a result, including results from before the job
            was resumed.
        num_errors: The files that could not be read, or whose outputs could not be written.
        num_empty_large_images: The images in which nothing was found, and which were scaled down
            by more than `MAX_USEFUL_DOWNSCALE`.
        passed_over: How many files or pages were found but not read, by a description of their
            kind.
        kept_earlier_run: Whether an earlier job's results were to be overwritten, but were left in
            place because no input file could be read.
    """

    num_sources: int = 0
    num_results: int = 0
    num_errors: int = 0
    num_empty_large_images: int = 0
    passed_over: Counter[str] = field(default_factory=Counter)
    kept_earlier_run: bool = False

    @property
    def only_source_failed(self) -> bool:
        """Whether the job had a single file, and that file gave no result."""
        return self.num_sources == 1 and self.num_errors > 0 and self.num_results == 0

    def notes(self) -> list[str]:
        """Return the advice that the user should see at the end of the job."""
        notes = []
        if self.num_empty_large_images:
            notes.append(
                f"nothing was found in {self.num_empty_large_images} large image(s), which were "
                f"scaled down more than {MAX_USEFUL_DOWNSCALE} times; for small objects, try --tile"
            )
        if self.passed_over:
            counts = [f"{count} {description}" for description, count in self.passed_over.items()]
            notes.append(f"passed over {'; '.join(counts)}")
        return notes
