"""The hidden files of a run folder, which say what a run is, what it read and what it wrote.

The manifest holds the settings, with several formats joined by ``+``. The ledger is a line of
JSON for each event, appended before the event's results: ``{"cwd"}``, from which relative sources
are meant; ``{"read", "stamp", "digest", "as"}``; and ``{"wrote", "digest", "synced"}``. Version 1
has no ledger.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npyolox._base.files import parse_json, read_text
from npyolox.errors import InputError

FORMAT_VERSION = 2
SHARD = re.compile(r"-(\d+)-of-(\d+)")
PICTURE_FOLDERS = ("drawn", "crops", "images")
TABLES = {
    "csv": "detections{}.csv",
    "coco": "detections{}.json",
    "coco-dataset": "annotations{}.json",
}
LIVE_MANIFEST = ".npyolox-live"
_MANIFEST = ".npyolox-run"


@dataclass(frozen=True)
class RunFiles:
    """The paths of one run. ``tag`` sets a shard's apart, as in ``-0-of-4``."""

    folder: Path
    tag: str = ""

    @classmethod
    def all_in(cls, folder: Path) -> list[RunFiles]:
        """Return the runs and shards that a folder holds."""
        manifests = sorted(folder.glob(f"{_MANIFEST}*"))
        return [cls(folder, path.name.removeprefix(_MANIFEST)) for path in manifests]

    @property
    def manifest(self) -> Path:
        return self.folder / f"{_MANIFEST}{self.tag}"

    @property
    def ledger(self) -> Path:
        return self.folder / f".npyolox-ledger{self.tag}"

    @property
    def lock(self) -> Path:
        return self.folder / f".npyolox-lock{self.tag}"

    @property
    def journal(self) -> Path:
        """The results so far. It exists for as long as the run is unfinished."""
        return self.folder / f"detections{self.tag}.partial.jsonl"

    def records(self, format: str) -> Path:
        """The results of a finished run, kept in any format so that it can be resumed."""
        visible = "jsonl" in format.split("+")
        name = f"detections{self.tag}.jsonl" if visible else f".npyolox-journal{self.tag}"
        return self.folder / name

    def best_results(self) -> Path:
        """The file or folder of a finished run that says the most, among those that a user sees."""
        format = self.read_manifest()["settings"]["format"]
        formats = format.split("+")
        for kind in ("csv", "coco") if "jsonl" not in formats else ():
            if kind in formats:
                return self.folder / TABLES[kind].format(self.tag)
        return self.folder / "labels" if format == "yolo" else self.records(format)

    def read_manifest(self) -> dict[str, Any]:
        """Return the version and the settings."""
        manifest = parse_json(read_text(self.manifest), self.manifest)
        if (
            not isinstance(manifest, dict)
            or manifest.get("version") not in range(1, FORMAT_VERSION + 1)
            or not isinstance(manifest.get("settings"), dict)
        ):
            raise InputError(
                f"{self.manifest} is from a newer npyolox, or damaged; choose another folder"
            )
        return manifest

    def checked(self, name: str) -> str:
        """Return a listed file's name. It may be deleted, so it must not lead out of the folder."""
        if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts:
            raise InputError(f"{self.manifest} names files outside its folder; choose another")
        return name


def complete_json_lines(path: Path) -> Iterator[tuple[bytes, Any]]:
    """Yield each line of JSON with its value, up to the first that a crash cut or garbled."""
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


def drawn_pictures(folder: Path) -> dict[Path, set[str]]:
    """Return the names of the pictures that the runs in a folder wrote, by their own folder."""
    pictures: dict[Path, set[str]] = {}
    for run in RunFiles.all_in(folder):
        names = [entry.get("wrote", "") for _, entry in complete_json_lines(run.ledger)]
        for name in names or run.read_manifest().get("files", ()):
            if name.partition("/")[0] in PICTURE_FOLDERS:
                pictures.setdefault((folder / name).parent, set()).add(Path(name).name)
    return pictures


def check_finished(folder: Path) -> None:
    """Refuse to read a folder whose run, or one of whose shards, is not done."""
    if any(folder.glob("detections*.partial.jsonl")):
        raise InputError(f"{folder}: its run is unfinished; complete it with --resume")
    tags = (
        re.search(rf"{SHARD.pattern}(\.\w+)?$", path.name)
        for path in folder.iterdir()
        if path.name.startswith(("detections", _MANIFEST))
    )
    shards = {(int(tag[1]), int(tag[2])) for tag in tags if tag}
    for count in {count for _, count in shards}:
        if missing := [index for index in range(count) if (index, count) not in shards]:
            raise InputError(f"{folder}: shard {missing[0]}/{count} is missing; run it first")
