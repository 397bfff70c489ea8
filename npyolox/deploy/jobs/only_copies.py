"""Protect the copies of photos in a data set whose originals no longer exist.

A YOLO data set has a copy of each photo in ``images/``. The run wrote those files, so it could
replace or delete them. But if the user has since wiped the camera's card, they are all that is left
of the photos.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

from npyolox.deploy.jobs.fingerprints import Fingerprint, take_fingerprint
from npyolox.deploy.jobs.ledger import Ledger
from npyolox.deploy.jobs.plan import COPIES_FOLDER
from npyolox.errors import InputError


def refuse_to_lose_photos(ledger: Ledger, current_sources: Sequence[str]) -> None:
    """Raise `InputError` if an earlier run owns a copy whose original cannot be found.

    Args:
        ledger: The ledger of the run that is about to be resumed or overwritten.
        current_sources: The files of the new command. An original may have moved there.
    """
    source_by_copy = {
        copy_name: source
        for copy_name, source in list_copies(ledger)
        if find_original(ledger, source, copy_name) is None and ledger.owns(copy_name)
    }
    if not source_by_copy:
        return

    current_digests = set()
    for path in current_sources:
        with contextlib.suppress(OSError):
            current_digests.add(take_fingerprint(path).digest)
    only_copies = [
        copy_name
        for copy_name, source in source_by_copy.items()
        if ledger.sources[source].fingerprint.digest not in current_digests
    ]
    if only_copies:
        folder = ledger.run.folder
        raise InputError(
            f"{folder / only_copies[0]} may be the only copy of {source_by_copy[only_copies[0]]}, "
            f"which is gone or has changed ({len(only_copies)} such photo(s) in all); move those "
            f"copies out of {folder / COPIES_FOLDER}, or choose another folder"
        )


def list_copies(ledger: Ledger) -> Iterator[tuple[str, str]]:
    """Yield the name of each copy that a run wrote, with the path of its source."""
    source_by_stem = {
        f"{COPIES_FOLDER}/{entry.names.dataset_stem}": source
        for source, entry in ledger.sources.items()
        if entry.names.dataset_stem
    }
    for name in list(ledger.digests):
        stem, _ = os.path.splitext(name)
        if stem in source_by_stem:
            yield name, source_by_stem[stem]


def find_original(ledger: Ledger, source: str, copy_name: str) -> str | None:
    """Return the path of a copy's source, if that file still has the content that was copied."""
    copied: Fingerprint = ledger.sources[source].fingerprint
    # The second path is right if the photos and the output folder have been moved together.
    for path in (os.path.join(ledger.cwd, source), source):
        with contextlib.suppress(OSError):
            is_link_to_copy = os.path.samefile(path, ledger.run.folder / copy_name)
            if not is_link_to_copy and take_fingerprint(path, copied).has_same_content(copied):
                return path
    return None
