"""Match local photos to the names that a results file or an annotations file uses for them.

Such a file may have been written on another machine, so the photo ``/srv/left/a.jpg`` may appear
in it as ``C:/data/left/a.JPG``, as ``left/a.jpg`` or as ``a``. Paths are therefore compared by
their last components, with both kinds of slash as separators.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from npyolox.errors import InputError

# The folder names and the file name of a path, such as ("data", "left", "a.jpg").
_Components = tuple[str, ...]


def pair_names(paths: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """Map each photo's path to the name that refers to the photo. Each name is used at most once.

    There are three passes, each over the photos and names that are still unpaired. The first
    compares exactly, the second ignores letter case, and the third also ignores the photo's
    suffix. A photo that matches no name is omitted.

    Raises:
        InputError: If two photos match one name equally well, or two names match one photo.
    """
    name_by_photo: dict[str, str] = {}
    unpaired_photos = list(paths)
    unpaired_names = list(names)
    for comparison in ("exact", "ignore case", "ignore case and suffix"):
        ignore_case = comparison != "exact"
        photo_components = {}
        for photo in unpaired_photos:
            full_path = os.path.abspath(photo)
            if comparison == "ignore case and suffix":
                full_path, _ = os.path.splitext(full_path)
            photo_components[photo] = _split_path(full_path, ignore_case)
        name_components = {name: _split_path(name, ignore_case) for name in unpaired_names}

        name_by_photo.update(_pair_by_longest_ending(photo_components, name_components))
        used_names = set(name_by_photo.values())
        unpaired_photos = [photo for photo in unpaired_photos if photo not in name_by_photo]
        unpaired_names = [name for name in unpaired_names if name not in used_names]
    return name_by_photo


def _split_path(path: str, ignore_case: bool) -> _Components:
    if ignore_case:
        path = path.casefold()
    return tuple(path.replace("\\", "/").split("/"))


def _pair_by_longest_ending(
    photo_components: dict[str, _Components], name_components: dict[str, _Components]
) -> dict[str, str]:
    """Pair the photos and names that end in the same components, trying long endings first."""
    name_by_photo = {}
    unpaired_photos = dict(photo_components)
    unpaired_names = dict(name_components)
    max_length = max((len(components) for components in name_components.values()), default=0)
    for ending_length in range(max_length, 0, -1):
        names_by_ending = _group_by_ending(unpaired_names, ending_length)
        for ending, photos in _group_by_ending(unpaired_photos, ending_length).items():
            names = names_by_ending.get(ending)
            if not names:
                continue
            if len(photos) > 1 or len(names) > 1:
                raise InputError(
                    f"cannot tell which of {', '.join(photos[:2])} goes with which of "
                    f"{', '.join(names[:2])}; give the photos distinct names or folders"
                )
            name_by_photo[photos[0]] = names[0]
            del unpaired_photos[photos[0]]
            del unpaired_names[names[0]]
    return name_by_photo


def _group_by_ending(
    components_by_path: dict[str, _Components], ending_length: int
) -> dict[_Components, list[str]]:
    """Group paths by their last ``ending_length`` components."""
    paths_by_ending: dict[_Components, list[str]] = {}
    for path, components in components_by_path.items():
        paths_by_ending.setdefault(components[-ending_length:], []).append(path)
    return paths_by_ending
