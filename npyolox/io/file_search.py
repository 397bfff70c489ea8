"""This module lists the files in a folder tree, or the files that match a glob pattern.

Files are listed in natural order, in which ``2.jpg`` comes before ``10.jpg``. Symbolic links to
folders are followed, but no folder is listed twice, so a cycle of links does no harm. The caller,
`npyolox.io.sources`, decides which files to exclude.
"""

from __future__ import annotations

import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from npyolox.errors import InputError

_WILDCARD = re.compile(r"[*?[]")


class CandidateFile(NamedTuple):
    """A file that a search has found, and that the caller may still exclude.

    Attributes:
        is_glob_match: Whether a glob pattern matched the file's path. It is false for a file that
            was found by listing a folder.
    """

    folder: str
    name: str
    is_glob_match: bool


class FileSearch:
    """One search for files. It lists each folder at most once, even across several method calls.

    Args:
        is_excluded: Returns true for a file that must be left out of the results.
        skipped_counts: The search counts here the hidden and unreadable subfolders that it skips.
            Each key is a description for the user, such as ``hidden folder(s)``.
    """

    def __init__(
        self, is_excluded: Callable[[CandidateFile], bool], skipped_counts: Counter[str]
    ) -> None:
        self._is_excluded = is_excluded
        self._walker = _FolderWalker(skipped_counts)

    def list_folder(self, root: str) -> list[str]:
        """Return the paths of the files in a folder, followed by the files in each subfolder."""
        names_by_folder = {}
        for folder, names in self._walker.walk(root):
            names_by_folder[folder] = [
                name
                for name in names
                if not self._is_excluded(CandidateFile(folder, name, is_glob_match=False))
            ]
        paths = []
        for folder in sorted(names_by_folder, key=_natural_sort_key):
            for name in sorted(names_by_folder[folder], key=_natural_sort_key):
                paths.append(os.path.join(folder, name))
        return paths

    def list_glob(self, pattern: str) -> list[str]:
        """Return the files that match a pattern, and the files in the folders that match it.

        A file can be listed more than once, for example if the pattern contains ``**`` twice.
        """
        paths = []
        for match in sorted(_expand_glob(pattern), key=_folder_then_name_sort_key):
            folder, name = os.path.split(match)
            if os.path.isdir(match):
                paths += self.list_folder(match)
            elif not self._is_excluded(CandidateFile(folder, name, is_glob_match=True)):
                paths.append(match)
        return paths


def has_wildcard(pattern: str) -> bool:
    """Return whether the text contains one of the glob wildcards ``*``, ``?`` and ``[``."""
    return _WILDCARD.search(pattern) is not None


def split_glob(pattern: str) -> tuple[str, tuple[str, ...]]:
    """Split a glob at its first wildcard, into a start folder and the remaining path components.

    For example, ``a/b/*/c/*.jpg`` gives ``("a/b", ("*", "c", "*.jpg"))``. The text between the
    start folder and the wildcard is dropped, so ``a/img*.jpg`` gives ``("a", ("*.jpg",))``.
    """
    literal_prefix = _WILDCARD.split(pattern)[0]
    return os.path.dirname(literal_prefix), Path(pattern.removeprefix(literal_prefix)).parts


def _expand_glob(pattern: str) -> Iterator[str]:
    """Yield the paths that match a pattern, in which ``**`` stands for any number of folders.

    This function expands ``**`` itself, because the standard library's recursive glob would keep
    following a cycle of symbolic links.
    """
    components = pattern.replace(os.sep, "/").split("/")
    if "**" not in components:
        yield from glob.iglob(pattern)
        return

    double_star_index = components.index("**")
    leading_components = components[:double_star_index]
    remaining_pattern = "/".join(components[double_star_index + 1 :])
    # The final slash makes the glob match only folders. An empty root is the working folder.
    roots = glob.glob("/".join(leading_components) + "/") if leading_components else [""]

    # The count of hidden and unreadable folders is thrown away. The user is not told about these
    # folders, because the pattern may match nothing in them anyway.
    walker = _FolderWalker(skipped_counts=Counter())
    for root in roots:
        for folder, names in walker.walk(root):
            if remaining_pattern:
                yield from _expand_glob(os.path.join(glob.escape(folder), remaining_pattern))
            else:
                for name in names:
                    yield os.path.join(folder, name)


@dataclass
class _PendingFolders:
    """The folders that a walk has found but not yet listed: plain ones, and symbolic links."""

    plain_folders: list[str]
    linked_folders: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.plain_folders or self.linked_folders)

    def pop(self) -> str:
        """Remove and return the next folder to list.

        If several paths lead to one folder, the folder is listed only under the path that is popped
        first. Links are popped last, so that a path without a link is preferred. They are popped in
        alphabetical order, so that every run chooses the same link.
        """
        if self.plain_folders:
            return self.plain_folders.pop()
        first_link = min(self.linked_folders)
        self.linked_folders.remove(first_link)
        return first_link


class _FolderWalker:
    """Walks folder trees, and visits each folder at most once, even across several walks."""

    def __init__(self, skipped_counts: Counter[str]) -> None:
        self._skipped_counts = skipped_counts
        self._visited_real_paths: set[str] = set()

    def walk(self, root: str) -> Iterator[tuple[str, list[str]]]:
        """Yield the root and each folder below it, together with the names of the folder's files.

        An unreadable root raises `InputError`. An unreadable subfolder is counted as skipped.
        """
        # A link to a folder above the root is not followed, because the walk would then list
        # everything beside the root too.
        root_ancestors = {str(parent) for parent in Path(os.path.realpath(root)).parents}
        pending = _PendingFolders(plain_folders=[root])
        while pending:
            folder = pending.pop()
            real_path = os.path.realpath(folder)
            if real_path in self._visited_real_paths or real_path in root_ancestors:
                continue
            self._visited_real_paths.add(real_path)

            file_names = []
            try:
                for name in self._scan_folder(folder, pending):
                    file_names.append(name)
            except OSError as error:
                if folder == root:
                    raise InputError(f"{folder}: {error.strerror}") from None
                description = f"folder that cannot be read ({folder}: {error.strerror})"
                self._skipped_counts[description] += 1
            yield folder, file_names

    def _scan_folder(self, folder: str, pending: _PendingFolders) -> Iterator[str]:
        """Yield the names of a folder's files, and add its visible subfolders to ``pending``."""
        with os.scandir(folder or os.curdir) as entries:
            for entry in entries:
                path = os.path.join(folder, entry.name)
                # Links need `isdir`, because `entry.is_dir` raises if a link points to itself.
                is_folder = os.path.isdir(path) if entry.is_symlink() else entry.is_dir()
                if not is_folder:
                    yield entry.name
                elif entry.name.startswith("."):
                    self._skipped_counts["hidden folder(s)"] += 1
                elif entry.is_symlink():
                    pending.linked_folders.append(path)
                else:
                    pending.plain_folders.append(path)


def _folder_then_name_sort_key(path: str) -> tuple[Any, Any]:
    """Return a sort key that puts a folder's files before the files in its subfolders."""
    folder, name = os.path.split(path)
    return _natural_sort_key(folder), _natural_sort_key(name)


def _natural_sort_key(path: str) -> list[tuple[Any, str]]:
    """Return a sort key that puts 2.jpg before 10.jpg, and a folder just before its contents."""
    natsort_key = _load_natsort_key()
    components = path.rstrip(os.sep).split(os.sep)
    # The plain text breaks the tie between names with equal numbers, such as 1.jpg and 01.jpg.
    return [(natsort_key(component), component) for component in components]


@functools.cache
def _load_natsort_key() -> Any:
    """Return natsort's key function. The import is delayed, as a run on one file sorts nothing."""
    import natsort

    return natsort.natsort_keygen()
