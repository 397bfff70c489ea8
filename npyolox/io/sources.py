"""From what a user names to the files behind it."""

from __future__ import annotations

import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from npyolox.errors import ImageError, InputError, without_passwords
from npyolox.io.results.run_files import PICTURE_FOLDERS, drawn_pictures

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif", ".hif"),
)
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
    *(".wmv", ".asf", ".flv", ".3gp", ".3g2", ".ogv", ".vob", ".mxf", ".dav"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".m2v", ".y4m", ".ivf"),
)
SKIPPED_VIDEOS = "video(s), which are read only if named"
_WILDCARD = re.compile(r"[*?[]")
_LIST_SAMPLE = 1 << 16  # bytes


def is_video(path: str) -> bool:
    """Whether a path names a video, by its suffix."""
    return path.lower().endswith(VIDEO_SUFFIXES)


def is_address(source: str) -> bool:
    """Whether a source is a URL, such as ``rtsp://camera/1``."""
    return bool(re.match(r"[A-Za-z][\w+]+://", source))


def address_not_allowed_error(source: str) -> ImageError:
    """Return the error for an address among other sources. Nothing is ever opened for one."""
    return ImageError(
        f"{without_passwords(source)}: an address is opened only as the one source of a detection"
    )


def expand_source(source: str, passed_over: Counter[str] | None = None) -> list[str]:
    """Return the files that a file, a folder or a glob stands for, each once, in natural order.

    None is an error. What a search finds and leaves out is counted in ``passed_over``, by kind.
    """
    if is_address(source):
        raise address_not_allowed_error(source)
    search = _Search(source, Counter() if passed_over is None else passed_over)
    if os.path.isdir(source):
        files = search.photos_in(source)
        missing = "no images in this folder (name videos one by one, or with a glob)"
    elif os.path.lexists(source):
        return [source]
    elif _WILDCARD.search(source):
        files, missing = search.matches(source), "no image or video matches this pattern"
    else:
        files, missing = [], "no such file or folder; check the path"
    if not files:
        raise InputError(f"{source}: {missing}")
    return files


class _Search:
    """One source's walk. Links to folders are followed, and no folder is entered twice."""

    def __init__(self, source: str, passed_over: Counter[str]) -> None:
        self._passed_over = passed_over
        self._entered: set[str] = set()
        self._drawn = functools.cache(self._drawn_in)
        self._pictures_of = functools.cache(drawn_pictures)
        plain = _WILDCARD.split(source)[0] if not os.path.isdir(source) else source
        self._root = Path(os.path.realpath(plain if plain == source else os.path.dirname(plain)))
        self._named = Path(source[len(plain) :]).parts

    def photos_in(self, folder: str) -> list[str]:
        """Return the photos in a folder and below it: its own first, then each subfolder's."""
        folders = [
            (parent, [name for name in names if self._takes(parent, name, videos=False)])
            for parent, names in self._walk(folder, self._entered, self._passed_over)
        ]
        folders.sort(key=lambda entry: _natural_key(entry[0]))
        return [
            os.path.join(parent, name)
            for parent, names in folders
            for name in sorted(names, key=_natural_key)
        ]

    def matches(self, pattern: str) -> list[str]:
        """Return the photos and videos that a glob names, and the photos in the folders."""
        files = []
        for match in sorted(self._glob(pattern), key=_folder_then_name):
            if os.path.isdir(match):
                files += self.photos_in(match)
            elif self._takes(*os.path.split(match), videos=True):
                files.append(match)
        return unique_paths(files)

    def _glob(self, pattern: str) -> Iterator[str]:
        """Like ``glob`` with ``**``, which itself follows a loop of links without end."""
        parts = pattern.replace(os.sep, "/").split("/")
        if "**" not in parts:
            yield from glob.iglob(pattern)
            return
        at, entered = parts.index("**"), set[str]()
        rest = "/".join(parts[at + 1 :])
        for root in glob.glob("/".join([*parts[:at], ""])) if at else [""]:
            for folder, names in self._walk(root, entered, Counter()):
                if rest:
                    yield from self._glob(os.path.join(glob.escape(folder), rest))
                else:
                    yield from (os.path.join(folder, name) for name in names)

    def _walk(
        self, root: str, entered: set[str], passed_over: Counter[str]
    ) -> Iterator[tuple[str, list[str]]]:
        """Yield each folder with its files' names. Links come last, so that real names win."""
        above = set(map(str, Path(os.path.realpath(root)).parents))  # a link to these is a loop
        folders, links = [root], list[str]()
        while folders or links:
            folder = folders.pop() if folders else links.pop(links.index(min(links)))
            if (real := os.path.realpath(folder)) in entered or real in above:
                continue
            entered.add(real)
            names = []
            try:
                with os.scandir(folder or ".") as entries:
                    for entry in entries:
                        path = os.path.join(folder, entry.name)
                        if not (os.path.isdir(path) if entry.is_symlink() else entry.is_dir()):
                            names.append(entry.name)
                        elif entry.name.startswith("."):
                            passed_over["hidden folder(s)"] += 1
                        else:
                            (links if entry.is_symlink() else folders).append(path)
            except OSError as error:
                if folder == root:
                    raise InputError(f"{folder}: {error.strerror}") from None
                passed_over[f"folder that cannot be read ({folder}: {error.strerror})"] += 1
            yield folder, names

    def _takes(self, folder: str, name: str, videos: bool) -> bool:
        if name.startswith(".npyolox-"):
            return False
        if name.startswith("."):
            reason = "hidden file(s)"
        elif name in self._drawn(folder):
            reason = "picture(s) that a run drew"
        elif name.lower().endswith(IMAGE_SUFFIXES) or (videos and is_video(name)):
            return True
        else:
            reason = SKIPPED_VIDEOS if is_video(name) else "file(s) without a photo's suffix"
        self._passed_over[reason] += 1
        return False

    def _drawn_in(self, folder: str) -> set[str]:
        """Return the names of a run's pictures in a folder, unless the source asks for those."""
        path, names = Path(os.path.realpath(folder)), set[str]()
        for drawn in (own for own in (path, *path.parents) if own.name in PICTURE_FOLDERS):
            if not (drawn.name in self._named or self._root.is_relative_to(drawn)):
                names |= self._pictures_of(drawn.parent).get(path, set())
        return names


def read_path_list(stream: IO[bytes], passed_over: Counter[str]) -> list[str]:
    """Read paths, one a line or parted by NUL. A missing file is left to be reported in turn."""

    def entries(data: bytes) -> list[str]:
        data = data.removeprefix(b"\xef\xbb\xbf")
        lines = data.split(b"\0") if b"\0" in data else data.splitlines()
        return [os.fsdecode(line) for line in lines if line.strip()]

    sample = entries(head := stream.read(_LIST_SAMPLE))
    if not sample:
        raise InputError("standard input lists no files; give one path a line")
    suffixes = IMAGE_SUFFIXES + VIDEO_SUFFIXES
    paths = sum(
        entry.lower().endswith(suffixes) or os.path.lexists(entry) or is_address(entry)
        for entry in sample
    )
    if 2 * paths <= len(sample):
        raise InputError(
            "standard input is not a list of paths in UTF-8, one a line; name a photo or a video "
            "by its file"
        )
    files = []
    for path in entries(head + stream.read()):
        files += (
            expand_source(path, passed_over) if os.path.isdir(path) or is_address(path) else [path]
        )
    return files


def unique_paths(paths: Iterable[str]) -> list[str]:
    """Return each path once, however its folder was spelled or linked, in order."""
    real, first = functools.cache(os.path.realpath), dict[tuple[str, str], str]()
    for path in paths:
        folder, name = os.path.split(path)
        first.setdefault((real(folder), name), path)
    return list(first.values())


def _folder_then_name(path: str) -> Any:
    return [_natural_key(part) for part in os.path.split(path)]


def _natural_key(path: str) -> Any:
    """Sort 2.jpg before 10.jpg, and a folder right before what it holds."""
    return [(_natsort_key()(part), part) for part in path.rstrip(os.sep).split(os.sep)]


@functools.cache
def _natsort_key() -> Any:
    import natsort

    return natsort.natsort_keygen()
