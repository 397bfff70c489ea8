"""Match photos with the names that another file, or another machine, has for them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from npyolox.errors import InputError

# How to spell (a photo's path, their name) for each attempt, the strictest first.
_SPELLINGS: tuple[tuple[Callable[[str], str], Callable[[str], str]], ...] = (
    (str, str),
    (str.casefold, str.casefold),
    (lambda path: os.path.splitext(path)[0].casefold(), str.casefold),
)


def pair_names(paths: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """Return each photo's name, one to one. The pair that shares the most folders wins.

    A name may differ in letter case, or be a stem. A photo without a name is left out.
    """
    pairs: dict[str, str] = {}
    photos, spare = list(paths), list(names)
    for spell_path, spell_name in _SPELLINGS:
        own = {path: _parts(spell_path(os.path.abspath(path))) for path in photos}
        theirs = {name: _parts(spell_name(name)) for name in spare}
        for depth in range(max(map(len, theirs.values()), default=0), 0, -1):
            named = _by_ending(theirs, depth)
            for ending, rivals in _by_ending(own, depth).items():
                if ending not in named:
                    continue
                if len(rivals) > 1 or len(named[ending]) > 1:
                    raise InputError(
                        f"cannot tell which of {', '.join(rivals[:2])} goes with which of "
                        f"{', '.join(named[ending][:2])}; give them distinct names or folders"
                    )
                pairs[rivals[0]] = named[ending][0]
                del own[rivals[0]], theirs[named[ending][0]]
        photos, spare = list(own), list(theirs)
    return pairs


def _parts(path: str) -> tuple[str, ...]:
    return tuple(path.replace("\\", "/").split("/"))


def _by_ending(parts: dict[str, tuple[str, ...]], depth: int) -> dict[tuple[str, ...], list[str]]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, own in parts.items():
        groups.setdefault(own[-depth:], []).append(name)
    return groups
