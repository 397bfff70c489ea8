"""A ledger for a run folder of format version 1, which has none."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from npyolox.deploy.jobs.ledger import Fingerprint, Ledger, digest_of
from npyolox.deploy.jobs.plan import OutputPlan
from npyolox.io.results import writers
from npyolox.io.results.run_files import RunFiles, complete_json_lines
from npyolox.io.sources import is_video

_COPY_SECONDS = 60  # copying a folder gives its files new times, in any order


def infer_ledger(run: RunFiles, manifest: dict[str, Any]) -> Ledger:
    """Work out what the run read and wrote: by content where its journal tells, else by time."""
    ledger, settings = Ledger(run), manifest["settings"]
    journal = run.journal if run.journal.exists() else run.finished_journal(settings["format"])
    if not journal.exists():
        return ledger
    ended = journal.stat().st_mtime
    # The journal may spell a source as an earlier start did.
    stems = {os.path.abspath(source): stem for source, stem in manifest["stems"].items()}
    plan = OutputPlan([], {}, settings["format"], settings["draw"], run.tag)

    def records() -> Iterable[writers.Record]:
        return (record for _, record in complete_json_lines(journal))

    def wrote(name: str, content: bytes | Path) -> None:
        ledger.written[run.check_inside_folder(name)] = (digest_of(content),)

    for record in records():
        if (source := record["source"]) not in plan.stems:
            plan.stems[source] = stems.get(os.path.abspath(source), "")
            ledger.readings[source] = _reading(source, ended)._replace(named=(plan.stems[source],))
            if (name := plan.picture(source)) and (path := run.folder / name).is_file():
                # Videos are drawn after the last result.
                edited = not is_video(source) and path.stat().st_mtime > ended + _COPY_SECONDS
                wrote(name, b"" if edited else path)
        if name := plan.label(record):
            wrote(name, "".join(writers.yolo_lines(record)).encode())

    if journal != run.journal and all(map(_is_ours, complete_json_lines(journal))):
        wrote(journal.name, b"".join(line for line, _ in complete_json_lines(journal)))
    for table in plan.tables.values():
        # While a run is resumed, its table holds only the earlier results.
        whole = journal != run.journal and not settings["annotations"]
        path = run.folder / table
        if path.is_file() and _holds_only(path, records(), any(map(is_video, stems)), whole):
            wrote(table, path)
    return ledger


def _reading(source: str, ended: float) -> Fingerprint:
    """A source that is newer than the last result gets no digest, and so is done again."""
    with contextlib.suppress(OSError):
        status = os.stat(source)
        if max(status.st_mtime, status.st_ctime) <= ended:
            return Fingerprint.of(source)
    return Fingerprint("", "")


def _is_ours(entry: tuple[bytes, Any]) -> bool:
    return writers.jsonl_line(entry[1]).encode() == entry[0]


def _holds_only(table: Path, records: Iterable[writers.Record], frames: bool, whole: bool) -> bool:
    """Whether a table holds nothing but the journal's results: all of them, if ``whole``."""
    text = table.read_bytes().decode(errors="surrogateescape")
    if table.suffix == ".csv":
        expected = "".join(writers.csv_lines(records, frames))
        return expected == text if whole else expected.startswith(text)
    known = {(*row["box"][:2], row["confidence"]) for r in records for row in r["detections"]}
    try:
        listed = {(*row["bbox"][:2], row["score"]) for row in json.loads(text)}
    except (ValueError, KeyError, TypeError):
        return False
    return listed == known if whole else listed <= known
