"""The output folder of a run, which survives a crash at any moment.

Every result is appended to a journal, one whole line at a time, after its own files. All other
files get their final names only when complete, and the journal goes only once they are on disk.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from npyolox._base.files import PathLike
from npyolox._base.outputs import (
    atomic_write,
    refuse_to_overwrite_inputs,
    sync_to_disk,
    temporary_path_for,
)
from npyolox.deploy.jobs.ledger import Appender, Fingerprint, ForeignFileError, Ledger
from npyolox.deploy.jobs.plan import OutputPlan
from npyolox.deploy.jobs.version_1 import infer_ledger
from npyolox.errors import InputError
from npyolox.io.results.run_files import (
    FORMAT_VERSION,
    LIVE_MANIFEST,
    RunFiles,
    complete_json_lines,
)
from npyolox.io.results.writers import Record, jsonl_line
from npyolox.io.sources import is_video

Mode = Literal["new", "resume", "overwrite"]


class RunFolder:
    """One run's, or one shard's, claim on a folder.

    Args:
        path: The folder.
        settings: All that decides the results. Shards of one job have equal settings.
        plan: Its sources and the names of its outputs.

    Attributes:
        ledger: Writes the run's files.
        count: The results in the journal.
    """

    def __init__(self, path: Path, settings: dict[str, Any], plan: OutputPlan) -> None:
        self._run, self._plan = RunFiles(path, plan.tag), plan
        self._settings = json.loads(json.dumps(settings))
        self._finished = self._run.finished_journal(plan.format)
        self.ledger, self.count = Ledger(self._run), 0
        self._spans: dict[str, list[int]] = {}  # start, stop, start...: each source's bytes
        self._last_frames: dict[str, int] = {}

    @contextlib.contextmanager
    def claim(self, inputs: list[PathLike], mode: Mode) -> Iterator[None]:
        """Hold the folder while results are appended. Leaving without an error finishes the run."""
        import filelock

        folder = self._run.folder
        if os.path.lexists(folder) and not folder.is_dir():
            raise InputError(f"{folder} is a file; -o takes a folder")
        if (folder / LIVE_MANIFEST).exists():
            raise InputError(f"{folder} holds a live recording; choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            # Shards that start together take turns, and each sees what the last one left.
            with filelock.FileLock(folder / ".npyolox-starting"):
                held.enter_context(locked(self._run))
                self._make_room(inputs, mode)
                held.callback(self.ledger.close)
                self._begin()
            self._journal = held.enter_context(contextlib.closing(Appender(self._run.journal)))
            yield
            self._finish()

    def is_done(self, source: str, frame: int | None = None) -> bool:
        """Whether the journal has this photo or frame. A video's frames come in order."""
        if frame is None:
            return source in self._spans
        return frame <= self._last_frames.get(source, -1)

    def append(self, record: Record) -> None:
        """Add a result, once its own files are written."""
        start = self._journal.size
        self._journal.append(jsonl_line(record).encode())
        self._index(record, start, self._journal.size)

    def records(self, sources: Iterable[str] | None = None) -> Iterator[Record]:
        """Yield the results in the order of the sources, whenever each was done."""
        return map(json.loads, self._lines(self._plan.sources if sources is None else sources))

    def _make_room(self, inputs: list[PathLike], mode: Mode) -> None:
        """Refuse the folder, or take over this run's ledger, or clear away what is replaced."""
        with contextlib.ExitStack() as others:
            replaced, resumed = [], False
            for run in RunFiles.all_in(self._run.folder):
                manifest = run.read_manifest()
                old = manifest["settings"]
                changed = [key for key, value in self._settings.items() if old.get(key) != value]
                if run != self._run and not changed:
                    continue  # another shard of the same job
                if mode == "new":
                    raise InputError(
                        f"{run.folder} holds an earlier run; pass --resume to finish it, "
                        "--overwrite to replace it, or choose another folder"
                    )
                if mode == "resume" and changed:
                    raise cannot_resume(changed[0], old, self._settings)
                if run != self._run:
                    others.enter_context(locked(run))
                ledger = (
                    infer_ledger(run, manifest) if manifest["version"] == 1 else Ledger(run).load()
                )
                if mode == "resume":
                    self.ledger, resumed = ledger, True
                else:
                    replaced.append(ledger)

            ledgers = [self.ledger, *replaced]
            own = (self._run.folder / name for ledger in ledgers for name in ledger.written)
            refuse_to_overwrite_inputs(own, inputs, "{} is an input; choose another folder")
            # A resumed run goes on around a file that is in the way of one source.
            for name in self._targets(each_source=not resumed):
                path = os.path.join(self._run.folder, name)
                if os.path.lexists(path) and not any(ledger.owns(name) for ledger in ledgers):
                    raise ForeignFileError(path)
            journal = self._run.journal
            known = resumed or any(ledger.run == self._run for ledger in replaced)
            if not known and journal.exists() and journal.stat().st_size:
                raise ForeignFileError(journal)
            for ledger in replaced:
                _remove(ledger)

    def _targets(self, each_source: bool) -> Iterator[str]:
        plan = self._plan
        yield from (self._finished.name, *plan.tables.values())
        for source in plan.sources if each_source and (plan.draw or plan.has_labels) else ():
            yield from filter(None, [plan.picture(source), plan.copy(source)])
            if not is_video(source):
                yield from filter(None, [plan.label({"source": source})])
            elif first := plan.label({"source": source, "frame": 0}):
                frames = (self._run.folder / first).parent.glob("[0-9]" * 6 + "*.txt")
                yield from (f"{Path(first).parent.as_posix()}/{path.name}" for path in frames)

    def _begin(self) -> None:
        """Start a journal with the earlier results that still hold."""
        run, ledger, plan = self._run, self.ledger, self._plan
        earlier = run.journal if run.journal.exists() else self._finished
        spell, kept = self._speller(), set[str | None](plan.tables.values())
        # Crops are cut as a source is detected in, so one that lacks any is done again.
        readings: dict[str, Fingerprint | None] = {}
        for _, record in complete_json_lines(earlier) if plan.class_folders is not None else ():
            record["source"] = source = spell(record["source"])
            if source in plan.stems and not all(map(self._is_whole, plan.crops(record))):
                readings[source] = None
        _unmix_ids(ledger)
        with atomic_write(run.journal) as draft:
            with draft.open("wb") as file:
                for _, record in complete_json_lines(earlier):
                    old = record["source"]
                    record["source"] = source = spell(old)
                    if source not in readings:
                        readings[source] = self._still_holds(old, source)
                    if readings[source]:
                        start = file.tell()
                        self._index(record, start, start + file.write(jsonl_line(record).encode()))
                        kept.update([plan.label(record), plan.picture(source), plan.copy(source)])
                        kept.update(plan.crops(record))
            sync_to_disk([draft])
        ledger.delete([name for name in ledger.unsynced if ledger.was_lost(name)])
        ledger.delete_all_but(kept)
        ledger.cwd = os.getcwd()
        ledger.readings = {source: own for source, own in readings.items() if own}
        ledger.save(plan.sources)
        with atomic_write(run.manifest) as draft:
            draft.write_text(json.dumps({"version": FORMAT_VERSION, "settings": self._settings}))
            sync_to_disk([draft])
        sync_to_disk([run.manifest])

    def _speller(self) -> Callable[[str], str]:
        """Return a function from the earlier spelling of a source to this run's."""

        @functools.cache
        def by_place() -> dict[str, str]:
            return {os.path.abspath(source): source for source in self._plan.sources}

        def spell(old: str) -> str:
            # The same file from another folder, or else the same name in a tree that has moved.
            for place in os.path.join(self.ledger.cwd, old), old:
                if source := by_place().get(os.path.abspath(place)):
                    return source
            raise InputError(
                f"cannot resume: {old} is in the earlier results but not among the sources; give "
                "the same sources, or pass --overwrite"
            )

        return spell

    def _still_holds(self, old: str, source: str) -> Fingerprint | None:
        """Return a source's reading if its results can stay, and nothing if it is to be redone."""
        if (then := self.ledger.readings.get(old)) is None:
            return None
        named = self._plan.naming(source)
        if then.named != named[: len(then.named)]:
            raise InputError(
                f"cannot resume: other sources have come or gone, so the file name or image id of "
                f"{source}'s results would change; restore them, or pass --overwrite"
            )
        try:
            now = Fingerprint.of(source, then)
        except OSError as error:
            raise InputError(f"cannot resume: {source}: {error.strerror}; restore it") from None
        if not now.digest or now.digest != then.digest:
            original = os.path.join(self.ledger.cwd, old)
            if os.path.exists(original) and not os.path.samefile(original, source):
                raise InputError(
                    f"cannot resume: the earlier results are of {original}, and {source} is "
                    "another file; choose another folder"
                )
            return None
        # A photo's picture is drawn as it is detected in. Other files are made from the journal.
        picture = self._plan.picture(source)
        if picture and not is_video(source):
            return now._replace(named=named) if self._is_whole(picture) else None
        return now._replace(named=named)

    def _is_whole(self, name: str) -> bool:
        return self.ledger.has(name) and not self.ledger.was_lost(name)

    def _finish(self) -> None:
        with self.ledger.drafting(self._finished.name) as draft, draft.open("wb") as file:
            file.writelines(self._lines(self._plan.sources))
        self.ledger.sync()
        self.ledger.save(self._plan.sources)
        self._run.journal.unlink()
        sync_to_disk([self._run.ledger])

    def _index(self, record: Record, start: int, stop: int) -> None:
        spans = self._spans.setdefault(record["source"], [])
        if spans and spans[-1] == start:
            spans[-1] = stop
        else:
            spans += start, stop
        if "frame" in record:
            self._last_frames[record["source"]] = record["frame"]
        self.count += 1

    def _lines(self, sources: Iterable[str]) -> Iterator[bytes]:
        with self._run.journal.open("rb") as file:
            for source in sources:
                spans = self._spans.get(source, [])
                for start, stop in zip(spans[::2], spans[1::2], strict=True):
                    position = file.seek(start)
                    while position < stop and (line := file.readline()):
                        position += len(line)
                        yield line


@contextlib.contextmanager
def locked(run: RunFiles) -> Iterator[None]:
    """Hold a run's lock, or refuse if another process does."""
    import filelock

    try:
        lock = filelock.FileLock(run.lock).acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"another run is writing to {run.folder}; wait for it") from None
    with lock:
        yield


def cannot_resume(setting: str, old: dict[str, Any], new: dict[str, Any]) -> InputError:
    """Return the error for a setting that has changed."""
    flag = f" with --{setting} {old[setting]}" if setting in ("preset", "recipe", "layout") else ""
    return InputError(
        f"cannot resume: {setting} was {old.get(setting)} and is now {new[setting]}; restore it"
        f"{flag}, or pass --overwrite"
    )


def _unmix_ids(ledger: Ledger) -> None:
    """Turn a run's image ids into text if some are; earlier versions let the two kinds mix."""
    if any(
        isinstance(own, str) for reading in ledger.readings.values() for own in reading.named[1:2]
    ):
        for source, reading in ledger.readings.items():
            stem, image_id, *rest = reading.named
            ledger.readings[source] = reading._replace(named=(stem, str(image_id), *rest))


def _remove(ledger: Ledger) -> None:
    """Delete a run. If this is cut short, what is left is an unfinished run that has no results."""
    run = ledger.run
    run.journal.write_bytes(b"")
    ledger.delete_all_but(())
    for path in run.ledger, run.manifest, run.journal:
        temporary_path_for(path).unlink(missing_ok=True)
        path.unlink(missing_ok=True)
