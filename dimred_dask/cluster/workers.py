"""The runner for Dask's distributed workers, on a cluster that we start or one that we join."""

import asyncio
import concurrent.futures
import os
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import distributed
from dask.delayed import Delayed
from distributed import Client, KilledWorker, Worker, futures_of

from dimred_dask.cluster.resources import Capacity, own_peak_memory, release_freed_memory
from dimred_dask.cluster.runner import (
    WORKER_WAIT_SECONDS,
    Progress,
    Runner,
    Station,
    Tick,
    task_name,
)
from dimred_dask.cluster.seats import RESOURCE, Seat, WorkerLostError, host_gpus
from dimred_dask.errors import ClusterError, DimredError, InputError

WATCH_SECONDS = 0.5  # between looks at whether a task still has workers
REMINDER_SECONDS = 30  # between lines that say what is being waited for
LOST = "The connection to the scheduler was lost."
_hosts: list[Worker] = []  # in a worker's process, that worker


class ClusterRunner(Runner):
    patience = timedelta(seconds=WORKER_WAIT_SECONDS)  # for a worker, when there is none

    def __init__(self, progress: Progress, client: Client, *, is_own: bool) -> None:
        super().__init__(progress, 1)
        self.client: Any = client
        self.is_own = is_own
        self._gpus: dict[str, tuple[str, ...]] = {}

    def capacity(self) -> Capacity:
        """That of the least of the workers, since a task may land on any."""
        workers, installed = self._workers(), self._answers(_installed_memory)
        shapes = [
            (worker["nthreads"], worker["memory_limit"] or installed[address])
            for address, worker in workers.items()
            if address in installed
        ]
        if not shapes:
            raise ClusterError("The cluster's workers have left.")
        threads, memory = min(shapes, key=lambda shape: shape[1] / shape[0])
        used = sum(worker["metrics"]["memory"] for worker in workers.values())
        least = min(memory for _, memory in shapes)
        return Capacity(len(shapes), threads, memory, len(shapes) * least - used)

    def require_visible(self, paths: Sequence[Any]) -> None:
        """A worker that lacks the files would write to its own disk, or read fill values."""
        for address, answer in self._answers(unseen, paths).items():
            if answer:
                raise InputError(f"The worker {address} {answer}")

    def wait_for_workers(self) -> None:
        """Dask would wait for ever."""
        start, reminders = time.monotonic(), 0
        while lacking := self._lacking():
            waited = timedelta(seconds=int(time.monotonic() - start))
            if waited >= self.patience:
                raise ClusterError(
                    f"Gave up after waiting {waited} for {lacking}. {self._advice()}"
                )
            if waited.total_seconds() >= reminders * REMINDER_SECONDS:
                self.progress.note(f"waiting for {lacking}: {waited} of at most {self.patience}")
                reminders += 1
            time.sleep(0.1)

    def seats(self, with_gpus: bool) -> list[Seat]:
        workers = self._workers()
        if with_gpus and (unasked := list(workers.keys() - self._gpus.keys())):
            with self._reaching():
                self._gpus |= self.client.run(_host_gpus, workers=unasked, on_error="ignore")
        return [
            Seat(
                address,
                worker["nthreads"],
                self._gpus.get(address, ()),
                worker["resources"].get(RESOURCE, 0),
            )
            for address, worker in sorted(workers.items())
        ]

    def start(
        self,
        function: Callable[..., Any],
        *inputs: Any,
        on: Sequence[Seat],
        is_tied: bool = True,
        takes_gpu: bool = False,
    ) -> Any:
        taken = min(1, *(seat.declared for seat in on)) if takes_gpu else 0
        values = (futures_of(value)[0] if isinstance(value, Delayed) else value for value in inputs)
        with self._explained():
            return self.client.submit(
                function,
                *values,
                key=task_name(function),
                workers=[seat.address for seat in on],
                allow_other_workers=not is_tied,
                resources={RESOURCE: taken} if taken else None,
            )

    def finish(self, task: Any, seats: Sequence[Seat]) -> Any:
        """Dask would wait for ever for a worker that has left, also if it had the value."""
        with self._explained():
            fetching = self.client.gather(task, asynchronous=True)
            value = asyncio.run_coroutine_threadsafe(fetching, self.client.loop.asyncio_loop)
            while not concurrent.futures.wait([value], WATCH_SECONDS).done:
                if lost := {seat.address for seat in seats} - self._addresses():
                    task.cancel()
                    raise WorkerLostError(min(lost))
            return value.result()

    def peak_memory(self) -> int | None:
        with suppress(OSError):  # a worker may be starting again
            if self.is_own:
                return max(
                    self.client.run(own_peak_memory, on_error="ignore").values(), default=None
                )
        return None

    def _persist(self, collection: Any, resources: dict[str, int] | None = None) -> Any:
        with self._explained(), warnings.catch_warnings():
            # Graphs hold no rows; one of many blocks is large all the same.
            warnings.filterwarnings("ignore", "Sending large graph")
            held = self.client.persist(collection, resources=resources)
            self._wait(futures_of(held))
        return held

    def _compute(self, task: Delayed) -> Any:
        with self._explained():
            future = self.client.compute(task)
            self._wait([future])
            return future.result()

    def _wait(self, futures: list[Any]) -> None:
        for future in futures:
            while not _ends_soon(future):
                _raise_failure(futures)
                self.wait_for_workers()
            _raise_failure([future])

    def _lacking(self) -> str:
        """What the tasks must wait for, if anything."""
        return "" if self._addresses() else "a worker to join the cluster"

    def _advice(self) -> str:
        return "Check that its workers are running."

    def _alone(self, function: Callable[..., Any], *arguments: Any) -> Delayed:
        return super()._alone(partial(with_whole_worker, function), *arguments)

    def _relay(self, tick: Tick) -> Tick:
        topic = f"dimred-{uuid.uuid4().hex}"
        with self._explained():
            self.client.subscribe_topic(topic, lambda event: tick(event[1]))
        return partial(_report, topic)

    def _everywhere(self, function: Callable[..., None], *arguments: Any) -> None:
        with suppress(ClusterError):  # whatever needs the cluster next will tell
            self._answers(_on_worker, function, *arguments)

    def _addresses(self) -> set[str]:
        with self._reaching():
            return set(self.client.nthreads())

    def _workers(self) -> dict[str, Any]:
        # Unlike `scheduler_info`, this does not answer from a cache when the scheduler is gone.
        with self._reaching():
            return self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]

    def _answers(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """Each worker's value or exception, without those of workers that left meanwhile."""
        with self._reaching():
            answers = self.client.run(function, *arguments, on_error="return")
        return {
            address: answer
            for address, answer in sorted(answers.items())
            if not isinstance(answer, OSError)
        }

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        """For calls that run no task, where an OSError can only be the connection's."""
        try:
            with self._explained():
                yield
        except OSError as error:
            raise ClusterError(LOST) from error

    @contextmanager
    def _explained(self) -> Iterator[None]:
        if self.client.status != "running":
            raise ClusterError(LOST)
        try:
            yield
        except KilledWorker as error:
            raise ClusterError(
                "Workers died several times on the same task, most likely for lack of memory. "
                "Give each more memory, or fewer threads."
            ) from error
        except (distributed.CancelledError, distributed.comm.CommClosedError) as error:
            raise ClusterError(f"The connection to the cluster was lost: {error}") from error
        except Exception as error:
            # A client that has lost its scheduler fails in many ways.
            if self.client.status == "running" or isinstance(error, DimredError):
                raise
            raise ClusterError(LOST) from error


def _ends_soon(future: Any) -> bool:
    if not future.done():
        with suppress(TimeoutError):
            future.exception(timeout=WATCH_SECONDS)
    return future.done()


def _raise_failure(futures: list[Any]) -> None:
    for future in futures:
        if future.status in ("error", "cancelled"):
            future.result()


def report_through(worker: Worker) -> None:
    _hosts[:] = [worker]


def _on_worker(function: Callable[..., None], *arguments: Any, dask_worker: Worker) -> None:
    report_through(dask_worker)
    function(*arguments)


def _report(topic: str, detail: str = "") -> None:
    # Dask finds the worker only from a task's own thread, and a task may have started others.
    (_hosts[0] if _hosts else distributed.get_worker()).log_event(topic, detail)


def with_whole_worker(function: Callable[..., Any], station: Station, *arguments: Any) -> Any:
    release_freed_memory()
    return function(station._replace(threads=distributed.get_worker().state.nthreads), *arguments)


async def _host_gpus() -> tuple[str, ...]:
    # It takes seconds, and the worker must go on answering.
    return await asyncio.to_thread(host_gpus)


def unseen(paths: Sequence[Any]) -> str:
    """The complaint of a worker that lacks any of these."""
    for path in paths:
        try:
            if os.access(path, os.R_OK) if isinstance(path, Path) else path.exists():
                continue
            reason = ""
        except (OSError, DimredError) as error:
            reason = f" ({error})"
        return (
            f"cannot see {path}{reason}. Workers need the input and the output at the same paths "
            "as this command, and credentials of their own for a bucket."
        )
    return ""


def _installed_memory() -> int:
    return distributed.system.MEMORY_LIMIT
