"""Decide which results of an earlier run on files are still valid when that run is resumed.

A resumed run must end with the same files as a fresh one. A source is therefore processed again if
it has changed, or if an output is missing that cannot be rendered from the journal.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from npyolox.deploy.jobs.fingerprints import take_fingerprint
from npyolox.deploy.jobs.ledger import Ledger, SourceEntry
from npyolox.deploy.jobs.manifest import Manifest
from npyolox.deploy.jobs.plan import OutputPlan
from npyolox.errors import InputError
from npyolox.io.results.run_files import complete_json_lines
from npyolox.io.results.writers import Record
from npyolox.io.sources import is_video


class EarlierResults:
    """Checks the journal of an earlier run against the sources of the job that resumes it.

    Args:
        ledger: The ledger of the earlier run.
        plan: The output files of the new job.
        source_paths: The photos and videos of the new job.
    """

    def __init__(self, ledger: Ledger, plan: OutputPlan, source_paths: Sequence[str]) -> None:
        self._ledger = ledger
        self._plan = plan
        self._source_paths = source_paths
        # A source that must be processed again has the value None.
        self._checked_sources: dict[str, SourceEntry | None] = {}

    def valid_records(self, earlier_manifest: Manifest, manifest: Manifest) -> Iterator[Record]:
        """Yield the records that can be kept, with each path spelled as the new job spells it.

        Raises:
            InputError: Resuming would lose results, or would mix those of different files.
        """
        run = self._ledger.run
        is_finished = not run.journal.exists()
        journal = run.finished_journal(earlier_manifest.formats) if is_finished else run.journal
        has_same_recipe = "recipe" not in manifest.settings_changed_since(earlier_manifest)
        sources_without_crops = self._find_sources_with_missing_crops(journal)

        for _, record in complete_json_lines(journal):
            earlier_path = record["source"]
            path = self._current_path(earlier_path)
            if path not in self._checked_sources:
                entry = self._check_source(earlier_path, path)
                is_complete = path not in sources_without_crops and self._has_drawn_photo(path)
                self._checked_sources[path] = entry if is_complete and has_same_recipe else None
            if self._checked_sources[path]:
                yield {**record, "source": path}

    def valid_sources(self) -> dict[str, SourceEntry]:
        """Return the ledger entry of each source whose records `valid_records` has yielded."""
        return {path: entry for path, entry in self._checked_sources.items() if entry}

    @cached_property
    def _paths_by_absolute_path(self) -> dict[str, str]:
        return {os.path.abspath(path): path for path in self._source_paths}

    def _current_path(self, earlier_path: str) -> str:
        """Return the new job's spelling of a path from the journal."""
        same_file = os.path.join(self._ledger.cwd, earlier_path)
        # The second choice is right if the photos and the output folder have been moved together.
        for candidate in (same_file, earlier_path):
            path = self._paths_by_absolute_path.get(os.path.abspath(candidate))
            if path:
                return path
        raise InputError(
            f"cannot resume: {earlier_path} is in the earlier results but not among the sources; "
            "give the same sources, or pass --overwrite"
        )

    def _check_source(self, earlier_path: str, path: str) -> SourceEntry | None:
        """Return a source's new ledger entry, or None if its content may have changed."""
        earlier = self._ledger.sources.get(earlier_path)
        if earlier is None:
            return None
        names = self._plan.output_names(path)
        if names.conflicts_with(earlier.names):
            raise InputError(
                "cannot resume: other sources have come or gone, so the file name or image id of "
                f"{path}'s results would change; restore them, or pass --overwrite"
            )
        try:
            fingerprint = take_fingerprint(path, earlier.fingerprint)
        except OSError as error:
            raise InputError(f"cannot resume: {path}: {error.strerror}; restore it") from None
        if fingerprint.has_same_content(earlier.fingerprint):
            return SourceEntry(fingerprint, names)

        original = os.path.join(self._ledger.cwd, earlier_path)
        if os.path.exists(original) and not os.path.samefile(original, path):
            raise InputError(
                f"cannot resume: the earlier results are of {original}, and {path} is another "
                "file; choose another folder"
            )
        return None

    # Crops and drawn photos are made during detection, so a missing one needs a new detection.

    def _find_sources_with_missing_crops(self, journal: Path) -> set[str]:
        paths = set()
        if self._plan.saves_crops:
            for _, record in complete_json_lines(journal):
                path = self._current_path(record["source"])
                crop_names = self._plan.crop_names({**record, "source": path})
                if not all(map(self._ledger.is_present, crop_names)):
                    paths.add(path)
        return paths

    def _has_drawn_photo(self, path: str) -> bool:
        """Return false only if the source is a photo whose drawn version is wanted but missing."""
        drawn_name = self._plan.drawn_name(path)
        return drawn_name is None or is_video(path) or self._ledger.is_present(drawn_name)
