"""Choose the names that the output files of each source get."""

from __future__ import annotations

import os
from collections.abc import Iterable

from npyolox._base.files import common_folder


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
        full = _within_common_folder(group) if len(group) > 1 else [os.path.basename(group[0])]
        short = [os.path.splitext(name)[0] for name in full]
        enough = len({name.casefold() for name in short}) == len(group)
        for path, name in zip(group, short if enough else full, strict=True):
            stem, number = name, 1
            while stem.casefold() in taken:
                number += 1
                stem = f"{name}-{number}"
            taken.add(stem.casefold())
            stems[path] = stem
    return stems


def source_root(sources: Iterable[str], paths: Iterable[str]) -> str:
    """Return the folder that holds every file, and every folder that was named as a source."""
    named = (source for source in sources if os.path.isdir(source))
    return common_folder(map(os.path.abspath, {*named, *map(os.path.dirname, paths)}))


def relative_names(paths: Iterable[str], root: str) -> dict[str, str]:
    """Return each file's path below the root, with forward slashes."""
    full = {path: os.path.abspath(path) for path in paths}
    # Without a common folder they start with a drive, whose colon no name may hold.
    inner = {path: own[len(root) :] if root else own.replace(":", "") for path, own in full.items()}
    return {path: own.lstrip(os.sep).replace(os.sep, "/") for path, own in inner.items()}


def _within_common_folder(paths: list[str]) -> list[str]:
    root = common_folder(os.path.dirname(os.path.abspath(path)) for path in paths)
    names = relative_names(paths, root)
    return [names[path] for path in paths]
