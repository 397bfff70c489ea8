"""This module recognises the pictures that an earlier run of ``npyolox detect`` wrote.

A run writes its results into a run folder (the folder given to ``-o``), and can put annotated
photos, crops and dataset images into subfolders, called picture folders here. If the run folder
lies inside a folder of photos, a later search for photos must not take the run's pictures for
input. `npyolox.io.sources` uses `RunPictureFilter` to exclude them.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Collection
from pathlib import Path

from npyolox.io.drawn_pictures import read_drawn_names
from npyolox.io.results.run_files import PICTURE_FOLDERS, saved_pictures


class RunPictureFilter:
    """Decides, for one search, which files to skip because a run wrote them.

    Only the files that a run has recorded as its output are skipped, so a user's photo in a folder
    that happens to be called ``drawn`` is kept. Nothing is skipped in a picture folder that the
    user asked for explicitly, as in ``out/drawn`` or ``*/drawn/*.jpg``.

    Args:
        search_root: The folder in which the search starts.
        glob_components: The path components of the search's glob pattern below that folder.
    """

    def __init__(self, search_root: str, glob_components: Collection[str] = ()) -> None:
        self._search_root = Path(os.path.realpath(search_root))
        self._glob_components = glob_components
        # The caches last for one search only, because a later run may write more pictures.
        self._cached_names_to_skip = functools.cache(self._find_names_to_skip)
        self._cached_saved_pictures = functools.cache(saved_pictures)

    def should_skip(self, folder: str, name: str) -> bool:
        """Return whether a run wrote this file, into a folder that the user did not ask for."""
        return name in self._cached_names_to_skip(folder)

    def _find_names_to_skip(self, folder: str) -> set[str]:
        real_folder = Path(os.path.realpath(folder))
        # `npyolox eval --draw` can write into any folder, and lists its pictures there.
        names = set() if self._was_requested(real_folder) else read_drawn_names(real_folder)
        # Pictures can be nested, as in crops/CLASS/, so any ancestor may be the picture folder.
        for ancestor in (real_folder, *real_folder.parents):
            if ancestor.name in PICTURE_FOLDERS and not self._was_requested(ancestor):
                run_folder = ancestor.parent
                names_by_folder = self._cached_saved_pictures(run_folder)
                names |= names_by_folder.get(real_folder, set())
        return names

    def _was_requested(self, picture_folder: Path) -> bool:
        """Return whether the search starts in the picture folder, or the glob names that folder."""
        starts_inside = self._search_root.is_relative_to(picture_folder)
        return starts_inside or picture_folder.name in self._glob_components
