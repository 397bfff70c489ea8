"""This module chooses the names under which the results of each input file are written.

The outputs of a photo are named after its stem (its file name without the suffix): ``a/cat.jpg``
gives ``labels/cat.txt`` and ``drawn/cat.jpg``. Photos with equal stems need longer names, or
their outputs would overwrite each other. The code that reads results back calls the same
functions, in order to match each output with its photo.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from npyolox._base.files import common_folder


def output_stems(paths: list[str]) -> dict[str, str]:
    """Return an output stem for each path. The stems are unique even if letter case is ignored.

    The output stem is the name of a file's outputs without their suffix, such as ``.txt``. It is
    normally the file's stem. Equal stems are extended in these steps, until they differ:

    1. Add the folder: ``a/cat.jpg`` and ``b/cat.jpg`` get ``a/cat`` and ``b/cat``.
    2. Keep the input's suffix: ``cat.jpg`` and ``cat.png`` get ``cat.jpg`` and ``cat.png``.
    3. Add a number: ``cat.jpg`` and ``CAT.jpg`` get ``cat.jpg`` and ``CAT.jpg-2``.
    """
    paths_by_stem: dict[str, list[str]] = {}
    for path in paths:
        file_stem = _remove_suffix(os.path.basename(path))
        paths_by_stem.setdefault(file_stem.casefold(), []).append(path)

    stem_by_path = {}
    used_stems: set[str] = set()
    # A group is the files that share a stem. Groups of one are named first, so that a file with a
    # unique stem keeps it, even if the extended stem of another file turns out to be the same.
    for group in sorted(paths_by_stem.values(), key=len):
        for path, proposed_stem in zip(group, _propose_stems(group), strict=True):
            stem = _append_number_if_used(proposed_stem, used_stems)
            used_stems.add(stem.casefold())
            stem_by_path[path] = stem
    return stem_by_path


def _propose_stems(group: list[str]) -> list[str]:
    """Return output stems for files that share a stem, by steps 1 and 2 of `output_stems`."""
    if len(group) == 1:
        return [_remove_suffix(os.path.basename(group[0]))]
    root = common_folder(os.path.dirname(os.path.abspath(path)) for path in group)
    name_by_path = relative_names(group, root)
    with_suffixes = [name_by_path[path] for path in group]
    without_suffixes = [_remove_suffix(name) for name in with_suffixes]
    folders_are_enough = len({name.casefold() for name in without_suffixes}) == len(group)
    return without_suffixes if folders_are_enough else with_suffixes


def _append_number_if_used(stem: str, used_stems: set[str]) -> str:
    """Return the first of ``stem``, ``stem-2``, ``stem-3`` and so on that is not yet in use.

    The entries of ``used_stems`` must be case-folded.
    """
    numbered_stem = stem
    number = 1
    while numbered_stem.casefold() in used_stems:
        number += 1
        numbered_stem = f"{stem}-{number}"
    return numbered_stem


def _remove_suffix(name: str) -> str:
    return os.path.splitext(name)[0]


def source_root(sources: Iterable[str], paths: Iterable[str]) -> str:
    """Return the deepest folder that contains every input file and every source folder.

    The result is an absolute path, or empty if the files are on different Windows drives.

    Args:
        sources: The files, folders and globs that the user gave.
        paths: The files that the sources expanded to.
    """
    source_folders = {source for source in sources if os.path.isdir(source)}
    file_folders = {os.path.dirname(path) for path in paths}
    return common_folder(os.path.abspath(folder) for folder in source_folders | file_folders)


def relative_names(paths: Iterable[str], root: str) -> dict[str, str]:
    """Map each path to the same path relative to ``root``, written with forward slashes.

    An empty root means that the files are on different Windows drives. Each name then starts with
    its drive letter. The drive's colon is dropped, because a file name cannot contain a colon.
    """
    name_by_path = {}
    for path in paths:
        absolute_path = os.path.abspath(path)
        name = absolute_path[len(root) :] if root else absolute_path.replace(":", "")
        name_by_path[path] = name.lstrip(os.sep).replace(os.sep, "/")
    return name_by_path
