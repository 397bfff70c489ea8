"""This module opens standard input or a FIFO as a file object from which FFmpeg can read."""

from __future__ import annotations

import contextlib
import io
import os
import select
import sys
from collections.abc import Iterator
from typing import IO, Any

from npyolox.io.streams.failures import Retry, SourceFailure
from npyolox.io.streams.options import STOP_CHECK_INTERVAL, StopFlag
from npyolox.io.streams.source import STDIN_ADDRESS, Source


@contextlib.contextmanager
def open_pipe(source: Source, stop: StopFlag) -> Iterator[Any]:
    """Provide a file object for a pipe, whose reads wait for data until ``stop`` is set.

    Pipes are read without Python's buffer. A buffered read would wait until the buffer is full,
    which delays frames, and would hold a lock that stops Python from exiting.
    """
    if source.address != STDIN_ADDRESS:
        try:
            # A normal open would wait for a writer, and could not be stopped.
            fifo = io.FileIO(os.open(source.address, os.O_RDONLY | os.O_NONBLOCK))
        except OSError as error:
            raise SourceFailure(str(error.strerror), Retry.NOT_AT_START) from None
        with fifo:
            os.set_blocking(fifo.fileno(), True)
            yield _PipeReader(b"", fifo, stop)
        return

    buffered_stdin: Any = sys.stdin.buffer
    if buffered_stdin.seekable():
        # This is a redirected file. FFmpeg needs to seek if an MP4's index is at its end.
        buffered_stdin.seek(-len(source.bytes_already_read), io.SEEK_CUR)
        yield buffered_stdin
    else:
        yield _PipeReader(source.bytes_already_read, buffered_stdin.raw, stop)


class _PipeReader:
    """Reads the bytes that were already taken from a pipe, and then the rest of the pipe."""

    def __init__(self, bytes_already_read: bytes, pipe: IO[bytes], stop: StopFlag) -> None:
        self._start = io.BytesIO(bytes_already_read)
        self._pipe = pipe
        self._stop = stop

    def read(self, max_bytes: int) -> bytes:
        if chunk := self._start.read(max_bytes):
            return chunk
        # A stopped reader must not stay in a read, where it would take the data of a later stream.
        while not self._stop.is_set():
            if self._wait_for_data():
                return self._pipe.read(max_bytes)
        return b""

    def _wait_for_data(self) -> bool:
        """Wait briefly, and return whether the pipe has data or has been closed by its writer."""
        if sys.platform == "win32":  # There, `select` accepts only sockets, so the read must wait.
            return True
        readable_files, _, _ = select.select([self._pipe], [], [], STOP_CHECK_INTERVAL)
        return bool(readable_files)

    def seekable(self) -> bool:
        return False
