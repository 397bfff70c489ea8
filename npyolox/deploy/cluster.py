"""Use a Dask cluster as the pool of workers for `npyolox.deploy.streaming`.

`Detector.stream` calls `cluster_workers` when it is given the address of a scheduler. The pipeline,
which is the loaded model with its settings, is sent to each worker once. The tasks then carry only
images.

If a worker is lost, Dask runs that worker's tasks again on another worker. If the scheduler or all
the workers are lost, Dask would wait for ever, so this module raises an error that lets the job be
resumed.
"""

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
from npyolox.deploy.streaming import WorkerPool
from npyolox.errors import InputError
from npyolox.model.tiled_pipeline import AnyPipeline

if TYPE_CHECKING:
    import distributed
else:
    distributed = import_optional("distributed", "cluster")

# All the values below are chosen, not measured.

# A scheduler that does not answer within this many seconds counts as lost.
_SCHEDULER_TIMEOUT_SECONDS = 10
# A job waits this long for its first worker, because a batch system may be slow to start workers.
_FIRST_WORKER_TIMEOUT_SECONDS = 600
# A running job ends after this long without any worker. That is enough for Dask to restart one.
_NO_WORKER_TIMEOUT_SECONDS = 30
# The scheduler is asked for the number of worker threads at most once in this interval.
_POLL_INTERVAL_SECONDS = 2
# Each worker thread gets a second task, which travels over the network while the first one runs.
_TASKS_PER_THREAD = 2


@contextlib.contextmanager
def cluster_workers(pipeline: AnyPipeline, address: str) -> Iterator[WorkerPool]:
    """Connect to the scheduler at this address, and send the pipeline to its workers.

    Raises:
        InputError: The cluster cannot be reached, or it fails while the context is open.
    """
    with _connect(address) as client:
        plugin_name = _send_pipeline(client, address, pipeline)
        monitor = _ClusterMonitor(client, address)
        with _explain_cluster_failures(monitor):
            yield WorkerPool(
                # With pure=False, Dask runs every task, even if an equal one has already run.
                executor=client.get_executor(pure=False),
                get_pipeline=functools.partial(_get_pipeline_on_worker, plugin_name),
                get_capacity=monitor.get_capacity,
                can_read_local_files=False,
                wait_for_results=monitor.wait_for_results,
            )


@contextlib.contextmanager
def _connect(address: str) -> Iterator[distributed.Client]:
    try:
        client = distributed.Client(
            address, timeout=_SCHEDULER_TIMEOUT_SECONDS, set_as_default=False
        )
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address}; check the address") from error
    try:
        yield client
    finally:
        with contextlib.suppress(Exception):  # Closing may fail if the scheduler has been lost.
            client.close(timeout=_SCHEDULER_TIMEOUT_SECONDS)


def _send_pipeline(client: distributed.Client, address: str, pipeline: AnyPipeline) -> str:
    """Install the pipeline on the workers as a Dask plugin, and return the plugin's unique name."""
    plugin_name = f"npyolox-{uuid.uuid4().hex}"
    try:
        client.wait_for_workers(1, timeout=_FIRST_WORKER_TIMEOUT_SECONDS)
        client.register_plugin(_CleanupPlugin(plugin_name, client.id))
        client.register_plugin(_PipelinePlugin(pipeline), name=plugin_name)
    except (OSError, asyncio.TimeoutError, ImportError) as error:
        raise InputError(
            f"the cluster at {address} is not ready ({error}); start at least one worker, and "
            "install npyolox on the scheduler and on every worker"
        ) from error
    return plugin_name


class _PipelinePlugin(distributed.WorkerPlugin):
    """Holds the pipeline on a worker.

    The scheduler stores a worker plugin and sends it to every worker, including workers that join
    later.
    """

    def __init__(self, pipeline: AnyPipeline) -> None:
        self.pipeline = pipeline

    def setup(self, worker: Any) -> None:
        # Unpickling a model puts it into a cache in `npyolox.model.session`. That cache would keep
        # the model in the worker's memory after this plugin is removed.
        self.pipeline.model.remove_from_unpickle_cache()


def _get_pipeline_on_worker(plugin_name: str) -> AnyPipeline:
    plugin = distributed.get_worker().plugins[plugin_name]
    assert isinstance(plugin, _PipelinePlugin)
    return plugin.pipeline


class _CleanupPlugin(distributed.SchedulerPlugin):
    """Removes a client's `_PipelinePlugin`, and itself, when that client disconnects.

    This plugin runs on the scheduler, so it also works if the client's process is killed.
    """

    def __init__(self, plugin_name: str, client_id: str) -> None:
        # Dask registers this plugin under `name`. The `_PipelinePlugin` to remove has the same
        # name, so `_remove_plugins` uses it for both.
        self.name = plugin_name
        self._client_id = client_id

    def remove_client(self, scheduler: Any, client: str) -> None:
        """Dask calls this method with the id of each client that disconnects."""
        if client == self._client_id:
            scheduler.loop.add_callback(self._remove_plugins, scheduler)

    async def _remove_plugins(self, scheduler: Any) -> None:
        scheduler.remove_plugin(self.name)
        if self.name in scheduler.worker_plugins:
            await scheduler.unregister_worker_plugin(comm=None, name=self.name)


class _ClusterMonitor:
    """Polls the scheduler for the number of worker threads, and so notices a lost cluster."""

    def __init__(self, client: distributed.Client, address: str) -> None:
        self._client = client
        self._address = address
        self._last_poll_time = time.monotonic()
        self._last_time_with_workers = self._last_poll_time
        self._num_threads = self._request_thread_count()

    def get_capacity(self) -> int:
        """Return how many tasks the cluster can work on, including tasks that are being sent."""
        self._poll_if_due()
        return _TASKS_PER_THREAD * max(self._num_threads, 1)

    def wait_for_results(self, future: concurrent.futures.Future[list[Any]]) -> list[Any]:
        """Return a task's results, or raise `InputError` if the cluster is lost before then."""
        while True:
            finished, _ = concurrent.futures.wait([future], timeout=_POLL_INTERVAL_SECONDS)
            if finished or future.cancelled():
                return future.result()
            self._poll_if_due()

    def is_scheduler_reachable(self) -> bool:
        try:
            self._request_thread_count()
        except InputError:
            return False
        return True

    def lost_scheduler_error(self) -> InputError:
        return self._cluster_error("has lost its scheduler")

    def _cluster_error(self, problem: str) -> InputError:
        return InputError(
            f"the cluster at {self._address} {problem}; restore the cluster, then use --resume"
        )

    def _poll_if_due(self) -> None:
        """Update the number of threads, and raise `InputError` if the cluster has been lost."""
        now = time.monotonic()
        if now <= self._last_poll_time + _POLL_INTERVAL_SECONDS:
            return
        self._num_threads = self._request_thread_count()
        self._last_poll_time = now
        if self._num_threads > 0:
            self._last_time_with_workers = now
        elif now > self._last_time_with_workers + _NO_WORKER_TIMEOUT_SECONDS:
            raise self._cluster_error(f"has had no worker for {_NO_WORKER_TIMEOUT_SECONDS} s")

    def _request_thread_count(self) -> int:
        """Ask the scheduler for the total number of threads of all the workers."""
        client: Any = self._client
        if client.status != "running":
            raise self.lost_scheduler_error()
        # This is the request that `Client.nthreads` makes, but with a timeout. The AttributeError
        # occurs when Dask has set `client.scheduler` to None after losing the connection.
        try:
            threads_by_worker = client.sync(
                client.scheduler.ncores, callback_timeout=_SCHEDULER_TIMEOUT_SECONDS
            )
        except (OSError, asyncio.TimeoutError, AttributeError) as error:
            raise self.lost_scheduler_error() from error
        return int(sum(threads_by_worker.values()))


@contextlib.contextmanager
def _explain_cluster_failures(monitor: _ClusterMonitor) -> Iterator[None]:
    """Replace Dask's errors for a failed cluster with an `InputError` that says what to do."""
    try:
        yield
    except distributed.KilledWorker as error:
        raise InputError(
            "several workers died while they had the same image; check their memory limit, then "
            "use --resume"
        ) from error
    except InputError:
        raise
    except (Exception, asyncio.CancelledError) as error:
        # After the scheduler is lost, any Dask call may raise one of many types of error. The type
        # therefore does not show the cause, but a request to the scheduler does.
        if monitor.is_scheduler_reachable():
            raise
        raise monitor.lost_scheduler_error() from error
