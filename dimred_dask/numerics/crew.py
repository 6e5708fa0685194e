"""Threads for the steps of one large task. No step's result depends on how many there are."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class Crew:
    def __init__(self, threads: int) -> None:
        self.threads, self.pool = threads, ThreadPoolExecutor(max(1, threads - 1))

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: Any) -> None:
        self.pool.shutdown()

    def each(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """The results in order. The caller works too, which hides the others' time to wake."""
        results: list[Any] = list(items)
        waiting = iter(range(len(results)))

        def work() -> None:
            for number in waiting:
                results[number] = function(results[number])

        helpers = [self.pool.submit(work) for _ in range(min(self.threads, len(results)) - 1)]
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        return results
