"""Choose the split of a data set to score. A split is a part such as ``train`` or ``val``."""

from __future__ import annotations

import filecmp
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from npyolox._base.files import PathLike, common_folder
from npyolox.errors import InputError

DEFAULT_SPLIT = "val"

# The usual names of splits, in the order in which they are searched for the user's photos.
SPLIT_NAMES = ("val", "valid", "validation", "test", "train")
_VALIDATION_NAMES = ("val", "valid", "validation")

# Matches the year in a name such as val2017.
_YEAR_SUFFIX = re.compile(r"\d{4}$")


class SplitPhotos(NamedTuple):
    """The name of a split, and the paths of those of its photos that are to be scored."""

    split: str
    photos: list[str]


def choose_split(available: Collection[str], requested: str | None, location: PathLike) -> str:
    """Return the requested split. The default is the validation split, or else the only split."""
    name = requested or DEFAULT_SPLIT
    spellings = [name, *_VALIDATION_NAMES] if name in _VALIDATION_NAMES else [name]
    for spelling in spellings:
        if spelling in available:
            return spelling
    if requested is None and len(available) == 1:
        return next(iter(available))
    if not available:
        raise InputError(f"{location} has no splits; leave --split out")
    raise InputError(
        f"{location} has no split {name}; pass --split with one of {', '.join(available)}"
    )


def find_photos_in_splits(
    photos: list[str],
    available: Collection[str],
    list_photos: Callable[[str], list[str]],
    requested: str | None,
    location: PathLike,
) -> SplitPhotos | None:
    """Return the first split that contains some of the user's photos, and those photos.

    Different splits often reuse file names, so an equal name does not show that a photo belongs to
    a split. The photo must be the split's file, or an exact copy of that file.

    Args:
        photos: The photos that the user gave.
        available: The names of the data set's splits.
        list_photos: Returns the paths of a split's photos.
        requested: The only split to search, if the user named one.
        location: The data set's file or folder, for error messages.

    Returns:
        ``None`` if the photos are in no split, and the user did not name a split.
    """
    if requested:
        splits = [choose_split(available, requested, location)]
    else:
        splits = [split for split in SPLIT_NAMES if split in available]

    photos_by_split = {}
    for split in splits:
        photos_by_split[split] = list_photos(split)
        full_paths = {os.path.abspath(photo) for photo in photos_by_split[split]}
        photos_in_split = [photo for photo in photos if os.path.abspath(photo) in full_paths]
        if photos_in_split:
            return SplitPhotos(split, photos_in_split)
    for split in splits:
        originals = _find_originals(photos, photos_by_split[split])
        if originals:
            return SplitPhotos(split, originals)
    if requested:
        raise InputError(
            f"{location}: the split {requested} has none of these photos, such as {photos[0]}; "
            "leave the photos out, or name another split"
        )
    return None


def split_folders_of(photos: list[str]) -> list[str]:
    """Return the folders below the photos' common folder that are named like splits."""
    folders = {os.path.abspath(folder) for folder in {os.path.dirname(photo) for photo in photos}}
    root = common_folder(folders)
    names = {name for folder in folders for name in Path(folder.removeprefix(root)).parts}
    return sorted(name for name in names if _YEAR_SUFFIX.sub("", name.lower()) in SPLIT_NAMES)


def _find_originals(copies: list[str], candidates: list[str]) -> list[str]:
    """Return the candidates that have the same file name and content as one of the copies."""
    copies_by_name: dict[str, list[str]] = {}
    for copy in copies:
        copies_by_name.setdefault(os.path.basename(copy), []).append(copy)
    originals = []
    for candidate in candidates:
        namesakes = copies_by_name.get(os.path.basename(candidate), [])
        if os.path.isfile(candidate) and any(
            filecmp.cmp(copy, candidate, shallow=False) for copy in namesakes
        ):
            originals.append(candidate)
    return originals
