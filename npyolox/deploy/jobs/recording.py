"""The output folder of a live source. Each file grows as results come, and is whole at any moment.

A run folder makes its files at the end, from a journal, and keeps a digest of each. A camera has no
end, and its frames cannot be read again.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npyolox._base.arrays import Array
from npyolox._base.files import parse_json, read_text
from npyolox._base.outputs import OutputFile, atomic_write
from npyolox.deploy.jobs.ledger import Appender, ForeignFileError, digest_of
from npyolox.deploy.jobs.pictures import Pictures
from npyolox.deploy.jobs.plan import OutputPlan, joined_formats
from npyolox.deploy.jobs.run_folder import Mode, cannot_resume, locked
from npyolox.deploy.jobs.settings import detector_settings
from npyolox.deploy.live import LiveResult
from npyolox.errors import InputError
from npyolox.io.live_sources import LiveSource
from npyolox.io.results import writers
from npyolox.io.results.datasets import class_folders
from npyolox.io.results.run_files import LIVE_MANIFEST, RunFiles
from npyolox.io.video import Frame, write_video
from npyolox.model.tiled_pipeline import AnyPipeline

FORMAT_VERSION = 1
_TAIL = 1 << 22  # bytes: more than any one line


class Recording:
    """Checks a folder at once, and touches it only when the first frame has come.

    Attributes:
        first_number: The number at which a resumed recording's frames go on.
    """

    def __init__(
        self,
        folder: Path,
        mode: Mode,
        source: LiveSource,
        formats: Sequence[str],
        pictures: Pictures,
        pipeline: AnyPipeline,
    ) -> None:
        names = pipeline.info.names or ()
        self._folder, self._mode, self._source, self._pictures = folder, mode, source, pictures
        self._bom = writers.needs_bom((source.name, *names))
        folders = class_folders(names) if pictures.crops else None
        stems = {source.name: source.stem}
        self._plan = OutputPlan([], stems, joined_formats(formats), False, class_folders=folders)
        own = {"source": source.name, "format": self._plan.format}
        self._settings = {**own, **detector_settings(pipeline)}
        # The journal is written in any format, so that frames can be numbered on.
        self._journal = RunFiles(folder).finished_journal(self._plan.format)
        self._table = folder / "detections.csv" if "csv" in formats else None
        self._earlier_files()  # for its refusals, before a source is opened
        last = _last_line(self._journal) if mode == "resume" else b""
        self.first_number = parse_json(last.decode(), self._journal)["frame"] + 1 if last else 0

    def write(self, results: Iterator[LiveResult]) -> None:
        """Write results until they end."""
        if (first := next(results, None)) is None:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with locked(RunFiles(self._folder)), contextlib.ExitStack() as stack:
            earlier = self._earlier_files()  # again, now that no other can start
            for name in earlier if self._mode == "overwrite" else ():
                (self._folder / name).unlink(missing_ok=True)
            video = self._unused_video() if self._pictures.draw else None
            own = [own for own in (self._journal, self._table, video) if own]
            files = earlier if self._mode == "resume" else {}
            files.update((path.relative_to(self._folder).as_posix(), "") for path in own)
            self._save_manifest(files)

            journal = stack.enter_context(contextlib.closing(_appender(self._journal)))
            table = None
            if self._table:
                table = stack.enter_context(contextlib.closing(_appender(self._table)))
            written = self._written(itertools.chain([first], results), journal, table)
            if video:
                video.parent.mkdir(exist_ok=True)
                write_video(video, self._drawn(written), live=True)
            for _ in written:
                pass
            self._save_manifest(
                {
                    name: old or digest_of(self._folder / name)
                    for name, old in files.items()
                    if (self._folder / name).exists()
                }
            )

    def _written(
        self, results: Iterable[LiveResult], journal: Appender, table: Appender | None
    ) -> Iterator[LiveResult]:
        for frame, pixels, found in results:
            record = found.to_dict()
            journal.append(writers.jsonl_line(record).encode())
            if table:
                header, rows = writers.csv_lines([record], True, self._bom, live=True)
                table.append(
                    (rows if table.size else header + rows).encode(errors="surrogateescape")
                )
            files = {}
            if label := self._plan.label(record):
                files[label] = "".join(writers.yolo_lines(record)).encode()
            if self._pictures.crops:
                files.update(
                    zip(self._plan.crops(record), self._pictures(pixels, found).crops, strict=False)
                )
            for name, data in files.items():
                if os.path.lexists(self._folder / name):
                    raise ForeignFileError(self._folder / name)
                with atomic_write(self._folder / name) as draft:
                    draft.write_bytes(data)
            yield frame, pixels, found

    def _drawn(self, results: Iterable[LiveResult]) -> Iterator[tuple[Frame, Array]]:
        from npyolox.render.boxes import draw_boxes

        for frame, pixels, found in results:
            yield frame, np.asarray(draw_boxes(pixels, found, **self._pictures.style))

    def _earlier_files(self) -> dict[str, str]:
        """Return an earlier recording's files with their digests, or refuse the folder."""
        folder, manifest, files = self._folder, self._folder / LIVE_MANIFEST, {}
        if os.path.lexists(folder) and not folder.is_dir():
            raise InputError(f"{folder} is a file; -o takes a folder")
        if RunFiles.all_in(folder):
            raise InputError(f"{folder} holds a run on files; choose another folder")
        if manifest.exists():
            stored: Any = parse_json(read_text(manifest), manifest)
            if not isinstance(stored, dict) or stored.get("version") != FORMAT_VERSION:
                raise InputError(
                    f"{manifest} is from a newer npyolox, or damaged; choose another folder"
                )
            if self._mode == "new":
                raise InputError(
                    f"{folder} holds an earlier recording; pass --resume to add to it, --overwrite "
                    "to replace it, or choose another folder"
                )
            for name, own in self._settings.items() if self._mode == "resume" else ():
                if stored["settings"].get(name) != own:
                    raise cannot_resume(name, stored["settings"], self._settings)
            files = {
                RunFiles(folder).check_inside_folder(name): own
                for name, own in stored["files"].items()
            }
        for path in filter(None, (self._journal, self._table)):
            if os.path.lexists(path) and path.name not in files:
                raise ForeignFileError(path)
        for name, digest in files.items() if self._mode == "overwrite" else ():
            if digest and (folder / name).exists() and digest_of(folder / name) != digest:
                raise ForeignFileError(folder / name)
        # Files for each frame are too many to keep track of, so they are never deleted.
        wanted = {"labels": self._plan.has_labels, "crops": self._pictures.crops}
        for name in (name for name, used in wanted.items() if used and self._mode != "resume"):
            if os.path.lexists(folder / name):
                raise InputError(f"{folder / name} exists; remove it, or choose another folder")
        return files

    def _unused_video(self) -> Path:
        stem = self._source.stem
        names = (f"{stem}.mp4" if n == 1 else f"{stem}-{n}.mp4" for n in itertools.count(1))
        paths = (self._folder / "drawn" / name for name in names)
        return next(path for path in paths if not os.path.lexists(path))

    def _save_manifest(self, files: dict[str, str]) -> None:
        manifest = {"version": FORMAT_VERSION, "settings": self._settings, "files": files}
        OutputFile(self._folder / LIVE_MANIFEST, overwrite=True).write(
            json.dumps(manifest).encode()
        )


def _tail(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL, 0))
        return file.read()


def _last_line(path: Path) -> bytes:
    return _tail(path).rpartition(b"\n")[0].rpartition(b"\n")[2]


def _appender(path: Path) -> Appender:
    """Open a file to add lines to, without the part of one that a power cut may have left."""
    if cut := _tail(path).rpartition(b"\n")[2]:
        os.truncate(path, path.stat().st_size - len(cut))
    return Appender(path)
