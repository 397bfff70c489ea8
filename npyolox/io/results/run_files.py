"""The names of the bookkeeping files in a run folder, and functions that read those files.

A run is one execution of ``npyolox detect -o FOLDER``, and that folder is its run folder. A run
may be split into shards, each of which processes some of the sources (the photos and videos) and
has separate files. `deploy.jobs` writes three bookkeeping files, which this module can read:

- The manifest holds the format version of the folder and the settings of the run. In its
  ``format`` setting, several result formats are joined by ``+``, as in ``csv+jsonl``.
- The journal holds the results, with one line of JSON for each image or frame.
- The ledger lists the files that the run read and wrote, with one line of JSON for each. A line
  with ``"wrote"`` identifies an output file. `deploy.jobs.ledger` describes the other lines.

The functions here change nothing, and accept every format version. Version 1 has no ledger.
"""

from __future__ import annotations

import json
import re
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npyolox._base.files import parse_json, read_text
from npyolox.errors import InputError
from npyolox.io.results.formats import OutputFormat, formats_from_text

FORMAT_VERSION = 3

# Matches the tag in the file names of a shard, such as "-0-of-4".
SHARD_TAG = re.compile(r"-(?P<index>\d+)-of-(?P<count>\d+)")

# The subfolders in which a run saves drawn pictures, crops, and the photos of a data set.
PICTURE_FOLDERS = ("drawn", "crops", "images")

_RUN_MANIFEST = ".npyolox-run"
_RUN_LOCK = ".npyolox-lock"
_SHARD_AT_END_OF_STEM = re.compile(rf"{SHARD_TAG.pattern}(\.\w+)?$")


@dataclass(frozen=True)
class RunFiles:
    """The paths of the bookkeeping files of one run, or of one shard of a run.

    Attributes:
        folder: The run folder.
        tag: The text that a shard adds to its file names, such as ``-0-of-4``. The tag is empty
            for a run without shards.
    """

    folder: Path
    tag: str = ""

    @classmethod
    def all_in(cls, folder: Path) -> list[RunFiles]:
        """Return a `RunFiles` for each run or shard that has a manifest in the folder."""
        manifests = sorted(folder.glob(f"{_RUN_MANIFEST}*"))
        return [cls(folder, tag=path.name.removeprefix(_RUN_MANIFEST)) for path in manifests]

    @classmethod
    def all_started_in(cls, folder: Path) -> list[RunFiles]:
        """Like `all_in`, but go by the lock files, which a run creates before its manifest."""
        locks = sorted(folder.glob(f"{_RUN_LOCK}*"))
        return [cls(folder, tag=path.name.removeprefix(_RUN_LOCK)) for path in locks]

    @property
    def manifest(self) -> Path:
        return self.folder / f"{_RUN_MANIFEST}{self.tag}"

    @property
    def ledger(self) -> Path:
        return self.folder / f".npyolox-ledger{self.tag}"

    @property
    def lock(self) -> Path:
        """The file that is locked to keep two processes from writing the same run."""
        return self.folder / f"{_RUN_LOCK}{self.tag}"

    @property
    def journal(self) -> Path:
        """The journal's path while a run on files is in progress. See also `finished_journal`."""
        return self.folder / f"detections{self.tag}.partial.jsonl"

    def finished_journal(self, formats: Iterable[OutputFormat]) -> Path:
        """Return the path of the journal after a run with these result formats has finished.

        The journal is always kept, so that the run can be resumed. It is a hidden file unless the
        user asked for it as a result format. A run on streams uses this path from the start.
        """
        for result_format in formats:
            if result_format.is_journal:
                return self.folder / result_format.tables[0].file_name(self.tag)
        return self.folder / f".npyolox-journal{self.tag}"

    def most_detailed_results(self) -> Path:
        """Return the file or folder from which to read the results of a finished run."""
        formats = self.read_formats()
        best_format = formats[0]
        if best_format.is_dataset:
            return self.finished_journal(formats)
        if best_format.tables:
            return self.folder / best_format.tables[0].file_name(self.tag)
        # Labels lack the sizes of the photos, so they are read only if the run wrote nothing else.
        return self.folder / "labels" if len(formats) == 1 else self.finished_journal(formats)

    def read_formats(self) -> tuple[OutputFormat, ...]:
        """Return the result formats of the run, starting with the most detailed one."""
        return formats_from_text(self.read_manifest()["settings"]["format"])

    def read_manifest(self) -> dict[str, Any]:
        """Return the manifest, which has at least a ``version`` and a dict of ``settings``."""
        manifest = parse_json(read_text(self.manifest), self.manifest)
        if (
            not isinstance(manifest, dict)
            or manifest.get("version") not in range(1, FORMAT_VERSION + 1)
            or not isinstance(manifest.get("settings"), dict)
            or not formats_from_text(str(manifest["settings"].get("format")))
        ):
            raise InputError(
                f"{self.manifest} is from a newer npyolox, or damaged; choose another folder"
            )
        return manifest

    def check_inside_folder(self, name: str) -> str:
        """Check that a name from the ledger or manifest lies inside the run folder, and return it.

        A run may delete the files that it has listed, so a name that points elsewhere is rejected.
        """
        path = Path(name)
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise InputError(
                f"{self.manifest} names files outside its folder; choose another folder"
            )
        return name


def complete_json_lines(path: Path) -> Generator[tuple[bytes, Any], None, None]:
    """Yield the bytes and the parsed object of each line of a journal or ledger.

    A crash can leave a truncated or garbled line, so reading stops at the first line that is not a
    complete JSON object. A missing file yields nothing.
    """
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                value = json.loads(line)
            except ValueError:
                return
            if not line.endswith(b"\n") or not isinstance(value, dict):
                return
            yield line, value


def saved_pictures(folder: Path) -> dict[Path, set[str]]:
    """Return the file names of the pictures that runs saved in a run folder, by subfolder.

    A search for photos skips these pictures, so that a run does not process earlier output.
    """
    names_by_subfolder: dict[Path, set[str]] = {}
    for run in RunFiles.all_in(folder):
        written_names = [event.get("wrote", "") for _, event in complete_json_lines(run.ledger)]
        if not written_names:  # Format version 1 lists the written files in the manifest.
            written_names = run.read_manifest().get("files", [])
        for name in written_names:
            top_folder, _, _ = name.partition("/")
            if top_folder in PICTURE_FOLDERS:
                path = folder / name
                names_by_subfolder.setdefault(path.parent, set()).add(path.name)
    return names_by_subfolder


def check_finished(folder: Path) -> None:
    """Raise `InputError` if the run in a folder is unfinished, or one of its shards is missing."""
    if any(folder.glob("detections*.partial.jsonl")):
        raise InputError(f"{folder}: the run is unfinished; complete it with --resume")

    indices_by_shard_count: dict[int, set[int]] = {}
    for path in folder.iterdir():
        tag = _SHARD_AT_END_OF_STEM.search(path.name)
        if tag and path.name.startswith(("detections", _RUN_MANIFEST)):
            indices_by_shard_count.setdefault(int(tag["count"]), set()).add(int(tag["index"]))

    for shard_count, present_indices in sorted(indices_by_shard_count.items()):
        for index in range(shard_count):
            if index not in present_indices:
                raise InputError(f"{folder}: shard {index}/{shard_count} is missing; run it first")
