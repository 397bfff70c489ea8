"""Match local photos to the names that a results file or an annotations file uses for them.

Paths are compared from their last component backwards, with both kinds of slash as separators.
There are two rules:

- `pair_names` is for results. Results name a photo by its path on the machine that made them, so
  ``/srv/left/a.jpg`` may appear as ``C:/data/left/a.JPG``. The longest shared ending decides.
- `pair_names_strictly` is for ground truth, whose folders say which photo is meant. The entire
  name must be the end of the photo's path, so ``left/a.jpg`` never refers to ``/srv/right/a.jpg``.
"""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable, Iterable

from npyolox.errors import InputError

# The folder names and the file name of a path, such as ("data", "left", "a.jpg").
_Components = tuple[str, ...]

# A function that is given the components of each photo and of each name, and pairs the two.
_PairingRule = Callable[[dict[str, _Components], dict[str, _Components]], dict[str, str]]


def pair_names(paths: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """Map each photo's path to the name that refers to the photo. Each name is used at most once.

    A photo that matches no name is omitted.

    Raises:
        InputError: If two photos match one name equally well, or two names match one photo.
    """
    return _pair_in_passes(paths, names, _pair_by_longest_ending)


def pair_names_strictly(paths: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """Like `pair_names`, but pair a photo only with a name that its full path ends in."""
    return _pair_in_passes(paths, names, _pair_by_entire_name)


def _pair_in_passes(
    paths: Iterable[str], names: Iterable[str], pairing_rule: _PairingRule
) -> dict[str, str]:
    """Apply a rule three times, each time to the photos and names that are still unpaired.

    The first pass compares exactly, the second ignores letter case, and the third also ignores the
    photo's suffix.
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

        name_by_photo.update(pairing_rule(photo_components, name_components))
        used_names = set(name_by_photo.values())
        unpaired_photos = [photo for photo in unpaired_photos if photo not in name_by_photo]
        unpaired_names = [name for name in unpaired_names if name not in used_names]
    return name_by_photo


def _split_path(path: str, ignore_case: bool) -> _Components:
    if ignore_case:
        # macOS may store an accented letter as two characters, which NFC joins into one.
        path = unicodedata.normalize("NFC", path).casefold()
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
                raise _ambiguity_error(photos, names)
            name_by_photo[photos[0]] = names[0]
            del unpaired_photos[photos[0]]
            del unpaired_names[names[0]]
    return name_by_photo


def _pair_by_entire_name(
    photo_components: dict[str, _Components], name_components: dict[str, _Components]
) -> dict[str, str]:
    """Pair each photo with the longest name that the photo's path ends in."""
    names_by_components: dict[_Components, list[str]] = {}
    for name, components in name_components.items():
        real_components = tuple(part for part in components if part not in ("", ".", ".."))
        names_by_components.setdefault(real_components, []).append(name)

    photo_by_name: dict[str, str] = {}
    for photo, components in photo_components.items():
        for start in range(len(components)):
            names = names_by_components.get(components[start:])
            if not names:
                continue
            if len(names) > 1:
                raise _ambiguity_error([photo], names)
            if names[0] in photo_by_name:
                raise _ambiguity_error([photo_by_name[names[0]], photo], names)
            photo_by_name[names[0]] = photo
            break
    return {photo: name for name, photo in photo_by_name.items()}


def _ambiguity_error(photos: list[str], names: list[str]) -> InputError:
    return InputError(
        f"cannot tell which of {', '.join(photos[:2])} goes with which of "
        f"{', '.join(names[:2])}; give the photos distinct names or folders"
    )


def _group_by_ending(
    components_by_path: dict[str, _Components], ending_length: int
) -> dict[_Components, list[str]]:
    """Group paths by their last ``ending_length`` components."""
    paths_by_ending: dict[_Components, list[str]] = {}
    for path, components in components_by_path.items():
        paths_by_ending.setdefault(components[-ending_length:], []).append(path)
    return paths_by_ending
