"""Handle Ctrl-C (SIGINT) and SIGTERM for the commands. The library itself installs no handlers."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

# A command that has not ended this many seconds after SIGTERM is stuck, for example on a named pipe
# that nobody writes to. The time was chosen, not measured.
_MAX_CLEANUP_SECONDS = 10


class Terminated(KeyboardInterrupt):
    """The process has received SIGTERM. It is handled like Ctrl-C, but with another exit status."""


@contextlib.contextmanager
def clean_up_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise `Terminated`, so that ``with`` blocks delete their temporary files."""
    # The handler restores the default action, so this second signal ends the process at once.
    # The timer is never cancelled, because Python may still wait for a stuck thread as it exits.
    deadline = threading.Timer(_MAX_CLEANUP_SECONDS, os.kill, [os.getpid(), signal.SIGTERM])
    deadline.daemon = True

    def raise_terminated() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        deadline.start()
        raise Terminated

    with _handling(signal.SIGTERM, raise_terminated):
        yield


@contextlib.contextmanager
def stop_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Make the first Ctrl-C or SIGTERM call ``stop``, for work that has no other end.

    Any further signal goes to the previous handler, so that it can interrupt work that is stuck.
    """
    with contextlib.ExitStack() as handlers:

        def restore_handlers_and_stop() -> None:
            handlers.close()
            stop()

        for signal_number in (signal.SIGINT, signal.SIGTERM):
            handlers.enter_context(_handling(signal_number, restore_handlers_and_stop))
        yield


@contextlib.contextmanager
def _handling(signal_number: int, handler: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Python lets only the main thread handle signals.
        return
    previous_handler = signal.signal(signal_number, lambda number, frame: handler())
    try:
        yield
    finally:
        # The previous handler is None if a program that embeds Python installed it.
        signal.signal(signal_number, previous_handler or signal.SIG_DFL)
