"""Failures that are told in one message, each with the exit status it gives."""

import re


class DimredError(Exception):
    """The run failed."""

    exit_status = 1

    def __init__(self, message: object) -> None:
        super().__init__(without_secrets(message) if isinstance(message, str) else message)


class InputError(DimredError, ValueError):
    """The input or the settings cannot be used as they are."""

    exit_status = 2


class TooLittleError(InputError):
    """Too few rows are complete, or nothing varies."""


class BusyError(DimredError):
    """Another run holds the output. The status is EX_TEMPFAIL: trying later may work."""

    exit_status = 75


class ClusterError(DimredError):
    """The workers failed the run, which the same command can resume."""


class TooLargeError(DimredError):
    """A solve would not fit, and was not started. It should have `args[0]` times fewer rows."""


def is_passing(error: BaseException) -> bool:
    """Whether the same command may get past it: a signal, lost workers, a full or failing store."""
    if isinstance(error, FileNotFoundError):  # perhaps of the very files that would be resumed
        return False
    is_fault = isinstance(error, ClusterError | OSError | MemoryError)
    return is_fault or not isinstance(error, Exception)


def without_secrets(text: str) -> str:
    """Addresses lose their login and their query, where tokens go. A Path leaves them one slash."""
    return re.sub(r"(\w+://|https?:/)(?:[^\s/]*@)?([^\s?]*)(?:\?[^\s'\"]*)?", r"\1\2", text)


def size_text(size: float) -> str:
    """Bytes in the decimal units that `--memory-limit` takes."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9)):
        if size >= factor:
            return f"{size / factor:,.1f} {unit}"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else noun + 's'}"
