"""This module opens standard input or a FIFO as a file object from which FFmpeg can read."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import IO, Any

from npyolox.io.streams.failures import Retry, SourceFailure
from npyolox.io.streams.source import STDIN_ADDRESS, Source


@contextlib.contextmanager
def open_pipe(source: Source) -> Iterator[Any]:
    """Provide a file object for a pipe. Opening a FIFO waits until a program writes to it.

    Pipes are read without Python's buffer. A buffered read would wait until the buffer is full,
    which delays frames, and would hold a lock that stops Python from exiting.
    """
    if source.address != STDIN_ADDRESS:
        try:
            fifo = io.FileIO(source.address)
        except OSError as error:
            raise SourceFailure(str(error.strerror), Retry.NEVER) from None
        with fifo:
            yield _PipeReader(b"", fifo)
        return

    buffered_stdin: Any = sys.stdin.buffer
    if buffered_stdin.seekable():
        # This is a redirected file. FFmpeg needs to seek if an MP4's index is at its end.
        buffered_stdin.seek(-len(source.bytes_already_read), io.SEEK_CUR)
        yield buffered_stdin
    else:
        yield _PipeReader(source.bytes_already_read, buffered_stdin.raw)


class _PipeReader:
    """Reads the bytes that were already taken from a pipe, and then the rest of the pipe."""

    def __init__(self, bytes_already_read: bytes, pipe: IO[bytes]) -> None:
        self._start = io.BytesIO(bytes_already_read)
        self._pipe = pipe

    def read(self, max_bytes: int) -> bytes:
        return self._start.read(max_bytes) or self._pipe.read(max_bytes)

    def seekable(self) -> bool:
        return False
