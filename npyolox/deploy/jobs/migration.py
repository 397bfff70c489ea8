"""Bring an output folder of an earlier release to the current format version.

This happens once, when a job resumes or overwrites the folder, so the other modules of this package
know only the current version. The manifest is written last. If the process is killed before that,
the next job repeats the migration.

| Stored by | Difference from the current version |
|---|---|
| Version 1 (release 0.1.0) | There is no ledger. |
| Version 2 (release 0.3.0) | COCO ids may mix numbers and text. Data sets have exact copies only. |
| A live source in release 0.3.0 | One file, ``.npyolox-live``, replaces manifest and ledger. |
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npyolox._base.files import parse_json, read_text
from npyolox.deploy.jobs.fingerprints import (
    UNKNOWN_CONTENT,
    Fingerprint,
    digest_of,
    take_fingerprint,
)
from npyolox.deploy.jobs.ledger import Ledger, SourceEntry
from npyolox.deploy.jobs.manifest import Manifest
from npyolox.deploy.jobs.only_copies import find_original, list_copies
from npyolox.deploy.jobs.plan import OutputNames, OutputPlan
from npyolox.errors import InputError
from npyolox.io.datasets.dataset_photos import needs_conversion, write_copy
from npyolox.io.results import writers
from npyolox.io.results.formats import CSV, RenderContext, Table, formats_from_text
from npyolox.io.results.run_files import FORMAT_VERSION, RunFiles, complete_json_lines
from npyolox.io.results.writers import Record
from npyolox.io.sources import is_video

_LIVE_MANIFEST_NAME = ".npyolox-live"

# Version 1 has no digests, so a drawn photo counts as edited if it is newer than the journal.
# Copying a folder gives its files new times in any order, so this many seconds are tolerated. The
# value is chosen, not measured.
_FILE_TIME_TOLERANCE_SECONDS = 60


def read_manifests(folder: Path) -> dict[RunFiles, Manifest]:
    """Return the manifest of each run or shard in a folder of any version, and change nothing."""
    manifests = {run: Manifest.load(run) for run in RunFiles.all_in(folder)}
    if not manifests and (folder / _LIVE_MANIFEST_NAME).exists():
        manifests[RunFiles(folder)] = _convert_live_manifest(_read_live_manifest(folder))
    return manifests


def migrate(run: RunFiles) -> None:
    """Rewrite the bookkeeping files of a run, if they are old. The caller holds the run's lock."""
    if not run.manifest.exists():
        _migrate_live_recording(run)
    (run.folder / _LIVE_MANIFEST_NAME).unlink(missing_ok=True)

    stored_manifest = run.read_manifest()
    if stored_manifest["version"] == FORMAT_VERSION:
        return
    is_version_1 = stored_manifest["version"] == 1
    ledger = _infer_ledger(run, stored_manifest) if is_version_1 else Ledger.load(run)
    _make_image_ids_uniform(ledger)
    with contextlib.closing(ledger):
        ledger.save()
        _convert_exact_copies(ledger)
    Manifest.load(run).save(run)


# The results of a live source in release 0.3.0


def _read_live_manifest(folder: Path) -> dict[str, Any]:
    path = folder / _LIVE_MANIFEST_NAME
    stored = parse_json(read_text(path), path)
    if (
        not isinstance(stored, dict)
        or stored.get("version") != 1
        or not isinstance(stored.get("settings"), dict)
        or not isinstance(stored.get("files"), dict)
    ):
        raise InputError(f"{path} is damaged; choose another folder")
    return stored


def _convert_live_manifest(stored: dict[str, Any]) -> Manifest:
    # The source is left out, because its address may have a secret in the path.
    settings = {key: value for key, value in stored["settings"].items() if key != "source"}
    return Manifest(settings, reads_streams=True)


def _migrate_live_recording(run: RunFiles) -> None:
    stored = _read_live_manifest(run.folder)
    with contextlib.closing(Ledger(run)) as ledger:
        # A recording that was killed has empty digests. Its files may have been edited since, so
        # they can be extended but are never deleted.
        for name, digest in stored["files"].items():
            ledger.confirm_file(run.check_inside_folder(name), digest)
        ledger.save()
    _convert_live_manifest(stored).save(run)


# Version 2


def _make_image_ids_uniform(ledger: Ledger) -> None:
    """Turn all COCO image ids into text if some of them are text."""
    if any(isinstance(entry.names.image_id, str) for entry in ledger.sources.values()):
        for source, (fingerprint, names) in ledger.sources.items():
            text_names = names._replace(image_id=str(names.image_id))
            ledger.sources[source] = SourceEntry(fingerprint, text_names)


def _convert_exact_copies(ledger: Ledger) -> None:
    """Rewrite the copies in a data set that trainers would misread, such as 12-bit PNG files."""
    for copy_name, source in list_copies(ledger):
        is_exact_copy = ledger.sources[source].fingerprint.digest in ledger.digests[copy_name]
        original = find_original(ledger, source, copy_name) if is_exact_copy else None
        if original and needs_conversion(original) and ledger.owns(copy_name):
            with ledger.temporary_file(copy_name) as temporary_path:
                write_copy(original, temporary_path)


# Version 1


def _infer_ledger(run: RunFiles, stored_manifest: dict[str, Any]) -> Ledger:
    """Work out what a run read and wrote: from its journal if possible, or else from file times."""
    ledger = Ledger(run)
    settings = stored_manifest["settings"]
    formats = formats_from_text(settings["format"])
    is_finished = not run.journal.exists()
    journal = run.finished_journal(formats) if is_finished else run.journal
    if not journal.exists():
        return ledger

    # The journal and the manifest may spell the path of one source differently.
    stems = {os.path.abspath(source): stem for source, stem in stored_manifest["stems"].items()}
    index, _, count = run.tag.removeprefix("-").partition("-of-")
    context = RenderContext(
        class_names=(),
        has_frames=any(map(is_video, stems)),
        shard=(int(index), int(count)) if run.tag else (0, 1),
    )
    plan = OutputPlan(
        formats,
        context,
        stem_of=lambda source: stems.get(os.path.abspath(source), ""),
        draws=settings["draw"],
    )
    _infer_sources_and_their_files(ledger, plan, journal)

    if is_finished and _has_only_original_lines(journal):
        complete_lines = b"".join(line for line, _ in complete_json_lines(journal))
        ledger.confirm_file(journal.name, digest_of(complete_lines))
    # The table of a run that was being resumed has only the earlier results, and COCO results with
    # ids from annotations leave out some classes.
    has_all_results = is_finished and not settings["annotations"]
    for name, table in plan.tables.items():
        path = run.folder / name
        if path.is_file() and _matches_journal(path, table, context, journal, has_all_results):
            ledger.confirm_file(name, digest_of(path))
    return ledger


def _infer_sources_and_their_files(ledger: Ledger, plan: OutputPlan, journal: Path) -> None:
    end_time = journal.stat().st_mtime
    for record in _read_records(journal):
        if label_name := plan.label_name(record):
            label_digest = digest_of(plan.label_text(record).encode())
            ledger.confirm_file(ledger.run.check_inside_folder(label_name), label_digest)
        source = record["source"]
        if source in ledger.sources:
            continue
        names = OutputNames(stem=plan.stem_of(source))
        ledger.sources[source] = SourceEntry(_fingerprint_if_older(source, end_time), names)

        drawn_name = plan.drawn_name(source)
        if drawn_name and (path := ledger.run.folder / drawn_name).is_file():
            is_newer = path.stat().st_mtime > end_time + _FILE_TIME_TOLERANCE_SECONDS
            # A video is always newer, because it is drawn after the last result.
            was_edited = is_newer and not is_video(source)
            # An edited picture gets a digest that it does not have, so that it is never replaced.
            drawn_digest = digest_of(b"" if was_edited else path)
            ledger.confirm_file(ledger.run.check_inside_folder(drawn_name), drawn_digest)


def _fingerprint_if_older(source: str, end_time: float) -> Fingerprint:
    """A source that changed after the last result gets no digest, and so is processed again."""
    with contextlib.suppress(OSError):
        status = os.stat(source)
        if max(status.st_mtime, status.st_ctime) <= end_time:
            return take_fingerprint(source)
    return UNKNOWN_CONTENT


def _read_records(journal: Path) -> Iterator[Record]:
    return (record for _, record in complete_json_lines(journal))


def _has_only_original_lines(journal: Path) -> bool:
    """Return whether every line is formatted exactly as npyolox formats it."""
    lines = complete_json_lines(journal)
    return all(writers.jsonl_line(record).encode() == line for line, record in lines)


def _matches_journal(
    path: Path, table: Table, context: RenderContext, journal: Path, has_all_results: bool
) -> bool:
    """Return whether a CSV or COCO file holds nothing but results that the journal also has."""
    text = path.read_bytes().decode(errors="surrogateescape")
    if table in CSV.tables:
        expected_text = "".join(table.render(_read_records(journal), context))
        return expected_text == text if has_all_results else expected_text.startswith(text)

    # The COCO ids are not stored, so detections are compared by their corner and confidence.
    in_journal = set()
    for record in _read_records(journal):
        for detection in record["detections"]:
            left, top, _, _ = detection["box"]
            in_journal.add((left, top, detection["confidence"]))
    in_table = set()
    try:
        for result in json.loads(text):
            left, top, _, _ = result["bbox"]
            in_table.add((left, top, result["score"]))
    except (ValueError, KeyError, TypeError):
        return False
    return in_table == in_journal if has_all_results else in_table <= in_journal
