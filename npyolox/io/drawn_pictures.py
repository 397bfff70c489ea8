"""Keep a list of the pictures that ``npyolox eval --draw`` has saved in a folder.

The folder may lie inside a folder of photos. A later search for photos reads the list, so that it
does not take the pictures for input.
"""

from __future__ import annotations

import json
from pathlib import Path

from npyolox._base.files import parse_json, read_text
from npyolox._base.outputs import OutputFile
from npyolox.errors import InputError

_LIST_FILE_NAME = ".npyolox-drawn"
_FORMAT_VERSION = 1


def read_drawn_names(folder: Path) -> set[str]:
    """Return the file names of the pictures that were drawn directly in this folder."""
    list_file = folder / _LIST_FILE_NAME
    if not list_file.is_file():
        return set()
    contents = parse_json(read_text(list_file), list_file)
    if (
        not isinstance(contents, dict)
        or contents.get("version") != _FORMAT_VERSION
        or not isinstance(contents.get("files"), list)
    ):
        raise InputError(f"{list_file} is from a newer npyolox, or damaged; delete the file")
    return {str(name) for name in contents["files"]}


def record_drawn_picture(picture: Path) -> None:
    """Add a picture to the list in its folder."""
    names = read_drawn_names(picture.parent) | {picture.name}
    text = json.dumps({"version": _FORMAT_VERSION, "files": sorted(names)})
    OutputFile(picture.parent / _LIST_FILE_NAME, overwrite=True).write(text.encode())
