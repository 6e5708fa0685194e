"""Runs Dask graphs in stages, on a cluster or on this process's threads."""

import copy
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, Protocol, Self

import dask
import dask.array as da
import dask.threaded
import numpy as np
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef
from threadpoolctl import ThreadpoolController

from dimred_dask.cluster.seats import Seat, host_gpus

WORKER_WAIT_SECONDS = 120
MOST_SERIAL_TASKS = 16  # their values are all held until the last has run
Tick = Callable[..., None]  # may be given a few words on how the work stands
Keeper = Callable[[Callable[..., Any]], Callable[..., Any]]  # wraps the last task of a stage
COMPILING = "compiling kernels, for 10 to 20 s; later runs reuse them"


class Station(NamedTuple):
    """What a task gets that has a worker to itself."""

    tick: Tick
    threads: int
    journal: "Journal | None" = None  # for its checkpoints


class Progress(Protocol):
    def note(self, message: str) -> None: ...

    def resumed(self, stage: str) -> None: ...

    def stage(self, name: str, total: int) -> AbstractContextManager[Tick]: ...


class Journal(Protocol):
    """Holds the values of finished stages. Tasks carry it."""

    def has(self, name: str) -> bool: ...

    def write(self, name: str, value: Any) -> None: ...

    def read(self, name: str) -> Any: ...


class Runner:
    """Results stay where they were computed; only `fetch` brings one to the caller.

    With a journal, a stage's value is stored, and read back by the tasks that need it. So neither
    a lost worker nor a resumed run repeats a finished stage.
    """

    def __init__(self, progress: Progress, threads: int) -> None:
        self.progress = progress
        self.threads = threads
        self.journal: Journal | None = None
        self._stages = 0

    def for_job(self, progress: Progress, journal: Journal | None = None) -> Self:
        """On the same workers."""
        runner = copy.copy(self)
        runner.progress, runner.journal, runner._stages = progress, journal, 0
        return runner

    @property
    def unjournalled(self) -> Self:
        """For a stage whose value holds the blocks themselves."""
        return self.for_job(self.progress)

    def fold(
        self, stage: str, parts: da.Array, merge: Callable[..., Any], fan_in: int = 64
    ) -> Delayed:
        """Merge the objects that the blocks of `parts` hold, in a tree fixed by their order."""

        def run(tick: Tick, keep: Keeper) -> Delayed:
            if parts.npartitions == 1:
                return self._persist(deferred(keep(merge), parts))
            leaves = self._ticking(parts, tick).to_delayed().ravel()
            name = f"merge-{uuid.uuid4().hex}"
            keys, tasks = [leaf.key for leaf in leaves], dict[Any, Task]()
            while len(keys) > 1:
                groups = [keys[start : start + fan_in] for start in range(0, len(keys), fan_in)]
                keys = [(name, len(tasks) + number) for number in range(len(groups))]
                for key, group in zip(keys, groups, strict=True):
                    function = merge if len(groups) > 1 else keep(merge)
                    tasks[key] = Task(key, function, *map(TaskRef, group))
            graph = HighLevelGraph.from_collections(name, tasks, [leaves[0]])
            return self._persist(Delayed(keys[0], graph, layer=name))

        return self._once(stage, parts.npartitions, run)

    def fold_numbers(
        self, stage: str, function: Callable[..., Any], count: int, *others: Any
    ) -> Delayed:
        """Join the tuples that `function` returns for each number below `count`."""
        return self.fold(stage, map_numbers(function, count, *others), _joined)

    def drain(self, stage: str, parts: da.Array) -> None:
        """Run the blocks' tasks for what they write."""
        self.fold(stage, parts, _nothing)

    def keep(self, stage: str, array: da.Array) -> da.Array:
        """Hold the blocks in the workers' memory."""
        with self.progress.stage(stage, array.npartitions) as tick:
            return self._persist(self._ticking(array, tick))

    def call(self, function: Callable[..., Any], *arguments: Any, stage: str = "") -> Delayed:
        """One task. Arguments that came from this runner are replaced by their values."""
        if not stage:
            return self._persist(deferred(function, *arguments))
        return self._once(
            stage, 1, lambda _, keep: self._persist(deferred(keep(function), *arguments))
        )

    def call_alone(
        self, stage: str, steps: int, function: Callable[..., Any], *arguments: Any
    ) -> Delayed:
        """Like `call`, for a long task. Its first argument is a `Station`."""

        def run(tick: Tick, keep: Keeper) -> Delayed:
            station = Station(self._relay(tick), self.threads, self.journal)
            return self._alone(keep(function), station, *arguments)

        return self._once(stage, steps, run)

    @contextmanager
    def announcing_compiler(self) -> Iterator[None]:
        from dimred_dask.cluster import compiling

        name = uuid.uuid4().hex
        tell = self._relay(cache(lambda *_: self.progress.note(COMPILING)))
        self._everywhere(compiling.watch, name, tell)
        try:
            yield
        finally:
            self._everywhere(compiling.unwatch, name)

    def fetch(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Like `call`, for a small value that the caller needs."""
        return self._compute(deferred(function, *arguments))

    def seats(self, with_gpus: bool) -> list[Seat]:
        """The workers that are there now."""
        return [Seat("this process", self.threads, host_gpus() if with_gpus else ())]

    def start(
        self,
        function: Callable[..., Any],
        *inputs: Any,
        on: Sequence[Seat],
        is_tied: bool = True,
        takes_gpu: bool = False,
    ) -> Any:
        """A task on one of these workers, without waiting for it. `inputs` are other results."""
        return function(*(self._compute(v) if isinstance(v, Delayed) else v for v in inputs))

    def finish(self, task: Any, seats: Sequence[Seat]) -> Any:
        """The value of a started task. Raises WorkerLostError if one of `seats` leaves first."""
        return task

    def peak_memory(self) -> int | None:
        """The most that any worker process has held, where that is this job's alone."""
        return None

    def _persist(self, collection: Any) -> Any:
        keys = list(flatten(collection.__dask_keys__()))
        values = zip(keys, self._values(collection, keys), strict=True)
        rebuild, arguments = collection.__dask_postpersist__()
        return rebuild({key: DataNode(key, value) for key, value in values}, *arguments)

    def _compute(self, task: Delayed) -> Any:
        return self._values(task, [task.key])[0]

    def _values(self, collection: Any, keys: list[Any]) -> Sequence[Any]:
        """For one block, Dask's optimiser and scheduler can take longer than the work."""
        graph = collection.__dask_graph__()
        if (tasks := _serial_tasks(graph)) is not None:
            return [_value(tasks, key) for key in keys]
        graph = collection.__dask_optimize__(graph, keys)
        return dask.threaded.get(graph, keys, num_workers=self.threads)

    def _alone(self, function: Callable[..., Any], *arguments: Any) -> Delayed:
        return self._persist(deferred(function, *arguments))

    def _once(self, stage: str, total: int, run: Callable[[Tick, Keeper], Delayed]) -> Delayed:
        """A job runs its stages in one order, so their numbers name them from run to run."""
        if (journal := self.journal) is None:
            with self.progress.stage(stage, total) as tick:
                return run(tick, lambda function: function)
        self._stages += 1
        name = f"{self._stages}-{stage.replace(' ', '-')}"
        if journal.has(name):
            self.progress.resumed(stage)
        else:
            with self.progress.stage(stage, total) as tick:
                run(tick, lambda function: partial(_journalled, journal, name, function))
        return deferred(journal.read, name)

    def _ticking(self, array: da.Array, tick: Tick) -> da.Array:
        """A lone block has no progress to show."""
        if array.npartitions == 1:
            return array
        return map_blocks(partial(_block, self._relay(tick)), array)

    def _relay(self, tick: Tick) -> Tick:
        """What a task calls, wherever it runs, to have `tick` called here."""
        return tick

    def _everywhere(self, function: Callable[..., None], *arguments: Any) -> None:
        function(*arguments)


def one_blas_thread() -> AbstractContextManager[Any]:
    """As on workers, so that both round alike."""
    return _thread_pools(len(sys.modules)).limit(limits=1)


@lru_cache(1)
def _thread_pools(_: int) -> ThreadpoolController:
    """Finding them takes milliseconds, and only an import adds one."""
    return ThreadpoolController()


@contextmanager
def thread_runner(progress: Progress, threads: int) -> Iterator[Runner]:
    with one_blas_thread():
        yield Runner(progress, threads)


def deferred(function: Callable[..., Any], *arguments: Any) -> Delayed:
    """A lazy call. Unlike `dask.delayed`, it does not take plain arguments apart."""
    name = task_name(function)
    return Delayed(name, _one_task(name, name, function, arguments))


def make_blocks(function: Callable[..., Any], chunks: Any, meta: Any, *inputs: Any) -> da.Array:
    """As Dask's `map_blocks`, which takes a millisecond even where there is only one block."""
    name = task_name(function)
    if any(len(sizes) != 1 for sizes in chunks):
        return da.map_blocks(function, *inputs, meta=meta, chunks=chunks, name=name)
    corner = (0,) * len(chunks)
    if dask.utils.has_keyword(getattr(function, "func", function), "block_info"):
        whole = {"array-location": [(0, size) for (size,) in chunks], "chunk-location": corner}
        function = partial(function, block_info={0: whole, None: whole})
    return da.Array(_one_task(name, (name, *corner), function, inputs), name, chunks, meta=meta)


def map_blocks(function: Callable[..., Any], values: da.Array, *others: Any) -> da.Array:
    """One task for each block of `values`; it may return any object."""
    return make_blocks(function, values.chunks, values._meta, values, *others)


def map_numbers(function: Callable[..., Any], count: int, *others: Any) -> da.Array:
    """One task for each number below `count`, which is its first argument."""
    return map_blocks(function, make_blocks(_number, ((1,) * count,), np.empty(0)), *others)


def _one_task(
    name: str, key: Any, function: Callable[..., Any], arguments: Sequence[Any]
) -> HighLevelGraph:
    """An array among the arguments stands for its only block."""
    layers: dict[str, Any] = {}
    below: dict[str, set[str]] = {name: set()}
    values = list(arguments)
    for place, argument in enumerate(arguments):
        if isinstance(argument, Delayed | da.Array):
            (only,), (top,) = flatten(argument.__dask_keys__()), argument.__dask_layers__()
            values[place], graph = TaskRef(only), argument.dask
            is_layered = isinstance(graph, HighLevelGraph)
            layers |= graph.layers if is_layered else {top: graph}
            below |= graph.dependencies if is_layered else {top: set()}
            below[name].add(top)
    return HighLevelGraph(layers | {name: {key: Task(key, function, *values)}}, below)


def _serial_tasks(graph: Any) -> dict[Any, Any] | None:
    """None unless the graph is a few steps of one task each."""
    layers = graph.layers.values() if isinstance(graph, HighLevelGraph) else [graph]
    if len(layers) > MOST_SERIAL_TASKS or any(len(layer) > 1 for layer in layers):
        return None
    tasks = {key: task for layer in layers for key, task in layer.items()}
    return tasks if all(isinstance(task, Task | DataNode) for task in tasks.values()) else None


def _value(tasks: dict[Any, Any], key: Any) -> Any:
    """The value takes its task's place, so that none runs twice."""
    task = tasks[key]
    value = task({needed: _value(tasks, needed) for needed in task.dependencies})
    tasks[key] = DataNode(key, value)
    return value


def _number(block_info: dict[Any, Any]) -> int:
    return block_info[None]["chunk-location"][0]


def task_name(function: Callable[..., Any]) -> str:
    """Names are never reused, so nothing is hashed and no stale block can be served."""
    return f"{dask.utils.funcname(function).strip('_')}-{uuid.uuid4().hex}"


def _journalled(journal: Journal, name: str, function: Callable[..., Any], *values: Any) -> None:
    journal.write(name, function(*values))


def _block(tick: Tick, block: Any) -> Any:
    tick()
    return block


def _joined(*parts: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(item for part in parts for item in part)


def _nothing(*_: Any) -> None:
    return None
