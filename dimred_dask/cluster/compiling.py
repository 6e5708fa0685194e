"""Tells when Numba starts to compile, which would otherwise look like a hang."""

from collections.abc import Callable
from typing import Any

from numba.core import event

EVENT = "numba:compile"  # not raised for a kernel that is loaded from the cache
_listeners: dict[str, Any] = {}


class _Listener(event.Listener):  # type: ignore[misc]
    def __init__(self, tell: Callable[[], None]) -> None:
        self.tell = tell

    def on_start(self, _: Any) -> None:
        tell, self.tell = self.tell, lambda: None
        tell()

    def on_end(self, _: Any) -> None:
        pass


def watch(name: str, tell: Callable[[], None]) -> None:
    _listeners[name] = _Listener(tell)
    event.register(EVENT, _listeners[name])


def unwatch(name: str) -> None:
    if name in _listeners:
        event.unregister(EVENT, _listeners.pop(name))
