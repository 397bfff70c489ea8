"""This module sorts the ``sources`` argument of `Detector.stream` by how each source is read."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from npyolox._base.files import PathLike
from npyolox.errors import InputError
from npyolox.io.stream_item import StreamItem
from npyolox.io.streams.source import Source, check_sources, parse_source
from npyolox.photos.images import ImageLike

FileInput = ImageLike | StreamItem | Source
Sources = Iterable[FileInput] | Mapping[str, PathLike] | ImageLike | Source


class StreamInputs(NamedTuple):
    """The sources of one stream.

    Attributes:
        files: Images, files and folders. They are read one after the other.
        connections: Addresses, cameras and pipes. They are all read at the same time.
    """

    files: Iterable[FileInput]
    connections: list[Source]


def sort_inputs(sources: Sources, live: bool) -> StreamInputs:
    """Check the sources, and separate those that need a connection from the others."""
    entries: Any = sources
    if isinstance(sources, Mapping):
        entries = [parse_source(address, name or "", live) for name, address in sources.items()]
    elif _is_single_source(sources):
        entries = [sources]
    elif not isinstance(sources, list | tuple | set | frozenset):
        # Any other iterable may be endless or may load its images lazily, so it is not inspected.
        if live:
            raise InputError("live and drop need an address, or a list or a dict of addresses")
        return StreamInputs(entries, [])

    files: list[FileInput] = []
    connections = []
    for entry in entries:
        if isinstance(entry, str | os.PathLike):
            entry = parse_source(entry, live=live)
        elif isinstance(entry, Source) and live:
            entry = replace(entry, is_live=True)
        if isinstance(entry, Source) and not entry.is_plain_path:
            connections.append(entry)
        else:
            files.append(entry)
    check_sources([*connections, *(file for file in files if isinstance(file, Source))])
    return StreamInputs(files, connections)


def _is_single_source(sources: Sources) -> bool:
    """Return whether this is one image, path or address, and not an iterable of them."""
    if isinstance(sources, np.ndarray):
        return sources.dtype == np.uint8 and sources.ndim < 4
    is_open_file = hasattr(sources, "read")
    return is_open_file or isinstance(
        sources, str | os.PathLike | Source | bytes | bytearray | memoryview | Image.Image
    )
