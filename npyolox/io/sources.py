"""This module turns the sources that a user gives into a list of photo and video paths.

A source is a file, a folder, a glob pattern, or a list of paths on standard input. The commands
and `Detector.stream` call this module before they read any file. This module decides which files
count as input, while `npyolox.io.file_search` does the searching.
"""

from __future__ import annotations

import codecs
import functools
import os
from collections import Counter
from collections.abc import Iterable
from typing import IO

from npyolox._base.urls import is_mistyped_url, is_url, refuse_url
from npyolox.errors import InputError
from npyolox.io.file_search import CandidateFile, FileSearch, has_wildcard, split_glob
from npyolox.io.results.run_pictures import RunPictureFilter

# fmt: off
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff",
    ".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif", ".hif",
)
VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts",
    ".wmv", ".asf", ".flv", ".3gp", ".3g2", ".ogv", ".vob", ".mxf", ".dav",
    ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".m2v", ".y4m", ".ivf",
)
# fmt: on

# The key under which `expand_source` counts the videos that it skips in a folder.
SKIPPED_VIDEOS = "video(s), which are read only if given by path or glob"

# ``npyolox detect`` keeps bookkeeping files with this prefix in its output folder. A search skips
# them without reporting them.
_INTERNAL_FILE_PREFIX = ".npyolox-"

# This many bytes of standard input are inspected to decide whether it is a list of paths. The
# value is chosen, not measured.
_PATH_LIST_PREVIEW_BYTES = 64 * 1024


def is_video(path: str) -> bool:
    """Return whether a path has the suffix of a video file."""
    return path.lower().endswith(VIDEO_SUFFIXES)


def is_matching_glob(source: str) -> bool:
    """Return whether a source is a glob that matches at least one file, of any kind."""
    if not has_wildcard(source) or "\0" in source:  # A search raises ValueError for a NUL.
        return False
    search = FileSearch(is_excluded=lambda file: False, skipped_counts=Counter())
    return bool(search.list_glob(source))


def expand_source(source: str, skipped_counts: Counter[str] | None = None) -> list[str]:
    """Return the paths that a file, a folder or a glob stands for, without duplicates.

    A folder gives the photos in it and in its subfolders. A glob gives the photos and videos that
    match, and the photos in the folders that match. A single file is returned whatever its suffix.
    The paths are in natural order, in which ``2.jpg`` comes before ``10.jpg``.

    Args:
        skipped_counts: The files and folders that were left out are counted in this counter. Each
            key is a description for the user, such as ``hidden file(s)``.

    Raises:
        InputError: The source is a URL, does not exist, or gives no files.
    """
    if skipped_counts is None:
        skipped_counts = Counter()
    only_resembles_url = is_mistyped_url(source) and is_matching_glob(source)
    if not only_resembles_url:
        refuse_url(source)
    if os.path.isdir(source):
        return _expand_folder(source, skipped_counts)
    if os.path.lexists(source):
        return [source]
    if has_wildcard(source):
        return _expand_pattern(source, skipped_counts)
    raise InputError(f"{source}: no such file or folder; check the path")


def _expand_folder(folder: str, skipped_counts: Counter[str]) -> list[str]:
    search = _make_media_search(RunPictureFilter(folder), skipped_counts)
    paths = search.list_folder(folder)
    if not paths:
        raise InputError(
            f"{folder}: no images in this folder; to read videos, give their paths or a glob"
        )
    return paths


def _expand_pattern(pattern: str, skipped_counts: Counter[str]) -> list[str]:
    search_root, glob_components = split_glob(pattern)
    search = _make_media_search(RunPictureFilter(search_root, glob_components), skipped_counts)
    paths = unique_paths(search.list_glob(pattern))
    if not paths:
        raise InputError(f"{pattern}: no image or video matches this pattern")
    return paths


def _make_media_search(run_pictures: RunPictureFilter, skipped_counts: Counter[str]) -> FileSearch:
    """Return a search that keeps only input photos and videos, and counts the other files.

    ``run_pictures`` recognises the pictures that ``npyolox detect`` wrote, which are not input.
    """

    def is_excluded(file: CandidateFile) -> bool:
        if file.name.startswith(_INTERNAL_FILE_PREFIX):
            return True
        skip_reason = _find_skip_reason(file, run_pictures)
        if skip_reason is None:
            return False
        skipped_counts[skip_reason] += 1
        return True

    return FileSearch(is_excluded, skipped_counts)


def _find_skip_reason(file: CandidateFile, run_pictures: RunPictureFilter) -> str | None:
    """Return the description under which a file is counted as skipped, or None to keep the file."""
    if file.name.startswith("."):
        return "hidden file(s)"
    if run_pictures.should_skip(file.folder, file.name):
        return "picture(s) written by an earlier run"
    if file.name.lower().endswith(IMAGE_SUFFIXES):
        return None
    if is_video(file.name):
        return None if file.is_glob_match else SKIPPED_VIDEOS
    return "file(s) without an image suffix"


def read_path_list(stream: IO[bytes], skipped_counts: Counter[str]) -> list[str]:
    """Read the paths that standard input lists, separated by line breaks or by NUL bytes.

    A listed folder is replaced by its photos, as in `expand_source`. A path that does not exist
    stays in the result, so that the caller reports it like any other unreadable file.
    """
    preview = stream.read(_PATH_LIST_PREVIEW_BYTES)
    _check_is_path_list(_split_path_list(preview))
    paths = []
    for entry in _split_path_list(preview + stream.read()):
        refuse_url(entry)
        if os.path.isdir(entry):
            paths += expand_source(entry, skipped_counts)
        else:
            paths.append(entry)
    return paths


def _split_path_list(content: bytes) -> list[str]:
    """Return the non-blank entries of a list, split at NUL bytes if it has any, or else by line."""
    content = content.removeprefix(codecs.BOM_UTF8)
    entries = content.split(b"\0") if b"\0" in content else content.splitlines()
    return [os.fsdecode(entry) for entry in entries if entry.strip()]


def _check_is_path_list(entries: list[str]) -> None:
    """Raise `InputError` unless more than half of the entries look like paths.

    A photo that is piped in by mistake splits into arbitrary entries. Without this check, an entry
    such as ``/`` would start a search of the entire disk.
    """
    if not entries:
        raise InputError("standard input lists no files; give one path per line")
    path_count = sum(_looks_like_path(entry) for entry in entries)
    if path_count <= len(entries) / 2:
        raise InputError(
            "standard input is not a list of paths in UTF-8, one per line; to read a photo or a "
            "video, give its path as an argument"
        )


def _looks_like_path(entry: str) -> bool:
    has_media_suffix = entry.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
    return has_media_suffix or os.path.lexists(entry) or is_url(entry)


def unique_paths(paths: Iterable[str]) -> list[str]:
    """Return the paths in their order, without those that repeat an earlier path.

    Two paths are the same if their file names are equal and their folders resolve to the same real
    folder. Thus ``a/1.jpg``, ``./a/1.jpg`` and ``link-to-a/1.jpg`` count as one path.
    """
    resolve_folder = functools.cache(os.path.realpath)
    first_path_by_location: dict[tuple[str, str], str] = {}
    for path in paths:
        folder, name = os.path.split(path)
        first_path_by_location.setdefault((resolve_folder(folder), name), path)
    return list(first_path_by_location.values())
