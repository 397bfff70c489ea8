"""A dask.distributed cluster as `Workers`."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import time
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from npyolox._base.extras import import_optional
from npyolox.deploy.streaming import Workers
from npyolox.errors import InputError
from npyolox.model.tiled_pipeline import AnyPipeline

if TYPE_CHECKING:
    import distributed
else:
    distributed = import_optional("distributed", "cluster")

# All in seconds.
_ANSWER = 10  # the longest that a scheduler may take to answer
_FIRST_WORKER = 600  # a batch system may still be starting them
_NO_WORKER = 30  # long enough for Dask's nanny to restart one
_RECOUNT = 2


class _ModelPlugin(distributed.WorkerPlugin):
    """The scheduler keeps a plugin and gives it once to each worker, even a late one."""

    def __init__(self, pipeline: AnyPipeline) -> None:
        self.pipeline = pipeline

    def setup(self, worker: Any) -> None:
        # The model must be freed when the plugin is removed.
        self.pipeline.model.remove_from_unpickle_cache()


class _Cleaner(distributed.SchedulerPlugin):
    """Takes the model off the cluster when its client leaves, even if that was killed."""

    def __init__(self, name: str, client: str) -> None:
        self.name, self._client = name, client

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client:
            scheduler.loop.add_callback(self._remove, scheduler)

    async def _remove(self, scheduler: Any) -> None:
        scheduler.remove_plugin(self.name)
        if self.name in scheduler.worker_plugins:
            await scheduler.unregister_worker_plugin(None, self.name)


def _pipeline_on_worker(name: str) -> AnyPipeline:
    plugin = distributed.get_worker().plugins[name]
    assert isinstance(plugin, _ModelPlugin)
    return plugin.pipeline


class _Watch:
    """Waits for results, but not for a cluster that is gone."""

    def __init__(self, client: distributed.Client, address: str) -> None:
        self._client, self._address = client, address
        self._counted = self._last_worker = time.monotonic()
        self._threads = self._count_threads()

    def threads(self) -> int:
        """Return the workers' threads, counted a moment ago."""
        if (now := time.monotonic()) > self._counted + _RECOUNT:
            self._threads, self._counted = self._count_threads(), now
            if self._threads:
                self._last_worker = now
            elif now > self._last_worker + _NO_WORKER:
                raise self.lost(f"has had no worker for {_NO_WORKER} s")
        return self._threads

    def wait(self, future: concurrent.futures.Future[list[Any]]) -> list[Any]:
        while not concurrent.futures.wait([future], _RECOUNT).done and not future.cancelled():
            self.threads()
        return future.result()

    def lost(self, what: str = "has lost its scheduler") -> InputError:
        return InputError(f"the cluster at {self._address} {what}; restore it, then use --resume")

    def answers(self) -> bool:
        try:
            self._count_threads()
        except InputError:
            return False
        return True

    def _count_threads(self) -> int:
        client: Any = self._client
        if client.status != "running":
            raise self.lost()
        try:
            counts = client.sync(client.scheduler.ncores, callback_timeout=_ANSWER)
        except (OSError, asyncio.TimeoutError, AttributeError) as error:
            raise self.lost() from error
        return int(sum(counts.values()))


@contextlib.contextmanager
def cluster_workers(pipeline: AnyPipeline, address: str) -> Iterator[Workers]:
    """Connect to a scheduler. Dask itself runs a lost worker's tasks again elsewhere."""
    try:
        client = distributed.Client(address, timeout=_ANSWER, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address}; check the address") from error
    name = f"npyolox-{uuid.uuid4().hex}"
    try:
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER)
            client.register_plugin(_Cleaner(name, client.id))
            client.register_plugin(_ModelPlugin(pipeline), name=name)
        except (OSError, asyncio.TimeoutError, ImportError) as error:
            raise InputError(
                f"the cluster at {address} is not ready ({error}); it needs a worker, and "
                "npyolox installed on the scheduler and on every worker"
            ) from error
        watch = _Watch(client, address)
        try:
            yield Workers(
                client.get_executor(pure=False),
                functools.partial(_pipeline_on_worker, name),
                # Doubled, to cover the time that tasks and results spend on the network.
                lambda: 2 * max(watch.threads(), 1),
                shares_files=False,
                wait=watch.wait,
            )
        except distributed.KilledWorker as error:
            raise InputError(
                "one image was in flight on several workers as they died; check their memory "
                "limit, then resume"
            ) from error
        except (Exception, asyncio.CancelledError) as error:
            # Dask tells of a lost scheduler by many kinds of error, from any call.
            if isinstance(error, InputError) or watch.answers():
                raise
            raise watch.lost() from error
    finally:
        with contextlib.suppress(Exception):  # the cluster may be gone
            client.close(timeout=_ANSWER)
