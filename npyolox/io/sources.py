"""From what a user names to the files behind it."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from operator import eq

from npyolox.errors import InputError

# HEIC is listed although it cannot be read: those photos must be reported, not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif"),
)
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
    *(".wmv", ".flv", ".3gp", ".ogv"),
)


def is_video(path: str) -> bool:
    """Whether a path names a video, by its suffix."""
    return path.lower().endswith(VIDEO_SUFFIXES)


def images_in(folder: str, skip: Callable[[str], bool] = lambda folder: False) -> Iterator[str]:
    """Yield the images in a folder and below it, sorted. Hidden names are passed over."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=refuse):
        visible = (name for name in sorted(folders) if not name.startswith("."))
        folders[:] = [name for name in visible if not skip(os.path.join(parent, name))]
        for name in sorted(files):
            if name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith("."):
                yield os.path.join(parent, name)


def expand(source: str, skip: Callable[[str], bool] = lambda folder: False) -> list[str]:
    """Return the files that a file, a folder or a glob stands for. None is an error."""
    if os.path.isdir(source):
        files = list(images_in(source, skip))
        missing = "no images in this folder (name videos one by one, or with a glob)"
    elif os.path.exists(source):
        return [source]
    elif any(character in source for character in "*?["):
        files, missing = [], "no image or video matches this pattern"
        for match in sorted(glob.glob(source, recursive=True)):
            if os.path.isdir(match):
                files += [] if skip(match) else images_in(match, skip)
            elif match.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES):
                files += [] if skip(os.path.dirname(match)) else [match]
    else:
        files, missing = [], "no such file or folder; check the path"
    if not files:
        raise InputError(f"{source}: {missing}")
    return files


def distinct(paths: Iterable[str]) -> list[str]:
    """Return each path once, however it was spelled, in order."""
    first: dict[str, str] = {}
    for path in paths:
        first.setdefault(os.path.abspath(path), path)
    return list(first.values())


def output_stems(paths: list[str]) -> dict[str, str]:
    """Give each file a name of its own for its results, safe where letter case does not count.

    That is its stem. Files that share one also get their folders, then their suffix, then a
    number, as far as needed.
    """
    sharing: dict[str, list[str]] = {}
    for path in paths:
        sharing.setdefault(os.path.splitext(os.path.basename(path))[0].casefold(), []).append(path)
    stems, taken = {}, set()
    for group in sorted(sharing.values(), key=len):  # lone files keep their stems
        root = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in group])
        full = [
            os.path.abspath(path)[len(root) :].lstrip(os.sep).replace(os.sep, "/") for path in group
        ]
        short = [os.path.splitext(name)[0] for name in full]
        enough = len({name.casefold() for name in short}) == len(group)
        for path, name in zip(group, short if enough else full, strict=True):
            stem, number = name, 1
            while stem.casefold() in taken:
                stem = f"{name}-{(number := number + 1)}"
            taken.add(stem.casefold())
            stems[path] = stem
    return stems


class NameIndex:
    """Finds the name that another file or machine has for a photo: its folders may differ."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_file: dict[str, list[str]] = {}
        for name in names:
            self._by_file.setdefault(_parts(name)[0], []).append(name)

    def find(self, path: str) -> str | None:
        """Return the name with this file name, or else stem, that shares the most folders."""
        file, *folders = _parts(path)
        names = self._by_file.get(file) or self._by_file.get(os.path.splitext(file)[0], [])
        shared = [sum(takewhile(bool, map(eq, _parts(name)[1:], folders))) for name in names]
        best = [name for name, count in zip(names, shared, strict=True) if count == max(shared)]
        if len(best) > 1:
            best = [name for name in best if name.endswith(os.path.basename(path))] or best
        if len(best) > 1:
            raise InputError(f"{path} could be {best[0]} or {best[1]}; keep their folders apart")
        return best[0] if best else None


def _parts(path: str) -> list[str]:
    """Return the file name, then its folders from the innermost, on any system."""
    return path.replace("\\", "/").casefold().split("/")[::-1]
