"""Where a job runs."""

import re
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any

from dimred_dask.errors import InputError
from dimred_dask.settings.declaring import (
    FLAG,
    SIZE,
    Kind,
    Settings,
    choice,
    expanded,
    option_name,
    require,
    setting,
    text,
    whole,
)

LOCAL = "local"
BATCH_SYSTEMS = ("slurm", "pbs", "sge", "lsf")
_SIZING = ("workers", "threads", "memory_limit", "dashboard")
_CREDENTIALS = ("tls_ca", "tls_cert", "tls_key")
_JOINING = ("scheduler", "scheduler_file", *_CREDENTIALS)


def _duration(value: Any) -> timedelta:
    """Bare numbers and `10:30` are refused: batch systems disagree on what they mean."""
    if not isinstance(value, timedelta):
        parts = re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", str(value)) or re.fullmatch(
            r"(?:(\d+)d)?(?:(\d+)h)?(?:(\d+)m(?:in)?)?(?:(\d+)s)?", str(value)
        )
        days, hours, minutes, seconds = map(int, require(parts is not None, parts).groups("0"))
        value = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    return require(value > timedelta(0), value)


def _lines(value: Any) -> tuple[str, ...]:
    texts = [value] if isinstance(value, str) else list(value)
    require(all(isinstance(each, str) and "\0" not in each for each in texts), value)
    return tuple(line for each in texts for line in each.splitlines() if line.strip())


def _path(value: Any) -> str:
    return str(expanded(require(str(value) != "", str(value))))


FILE, FOLDER = Kind("FILE", "a path", _path), Kind("FOLDER", "a path", _path)
DURATION = Kind("TIME", "a time such as 90s, 30m, 2h or 02:00:00", _duration)
LINES = Kind("LINES", "text of one or more lines", _lines)
# It goes into a script's header, which each batch system unquotes in its own way.
WORD = Kind(
    "NAME",
    "a name of letters, digits and _ . , : @ + / -",
    lambda value: require(bool(re.fullmatch(r"[\w@][\w.,:@+/-]*", str(value))), str(value)),
)


@dataclass(frozen=True)
class ClusterSettings(Settings):
    workers: int | None = setting(None, whole(1), "Workers; with --max-workers, the fewest.")
    threads: int | None = setting(None, whole(1), "Cores of each worker.")
    memory_limit: int | None = setting(None, SIZE, "Memory of each worker, such as 4GB.")
    dashboard: bool = setting(False, FLAG, "Serve Dask's dashboard on loopback during the run.")
    cluster: str = setting(LOCAL, choice(LOCAL, *BATCH_SYSTEMS), "Where to start workers.")
    max_workers: int | None = setting(None, whole(1), "Add batch workers up to this, as needed.")
    queue: str | None = setting(None, WORD, "Queue or partition of the batch workers.")
    account: str | None = setting(None, WORD, "Account or project that pays for them.")
    walltime: timedelta | None = setting(None, DURATION, "Replace each after this. Default: 1h.")
    queue_wait: timedelta | None = setting(
        None, DURATION, "Give up after this long without a batch worker. Default: 1h."
    )
    interface: str | None = setting(None, WORD, "Network of the batch workers, such as ib0.")
    gpu_workers: int | None = setting(None, whole(1), "Further batch workers with a GPU each.")
    gpu_queue: str | None = setting(None, WORD, "Their queue, if it is another.")
    gpu_directives: tuple[str, ...] | None = setting(
        None, LINES, "How this site asks for one GPU, such as --gres=gpu:a100:1."
    )
    large_memory: int | None = setting(
        None, SIZE, "Memory of one further batch worker, for a layout or a factorisation."
    )
    large_threads: int | None = setting(None, whole(1), "Its cores. Default: --threads.")
    large_queue: str | None = setting(None, WORD, "Its queue, if it is another.")
    directives: tuple[str, ...] | None = setting(
        None, LINES, "Further options for the batch system, such as --qos=long."
    )
    setup: tuple[str, ...] | None = setting(None, LINES, "Shell lines that start each batch job.")
    shared_folder: str | None = setting(
        None, FOLDER, "For temporary files that other machines must see. Default: here."
    )
    scheduler: str | None = setting(None, text("ADDRESS"), "Join a running Dask cluster.")
    scheduler_file: str | None = setting(None, FILE, "Join the cluster that wrote this file.")
    tls_ca: str | None = setting(None, FILE, "Certificate of that cluster's authority.")
    tls_cert: str | None = setting(None, FILE, "Certificate to join it with.")
    tls_key: str | None = setting(None, FILE, "Its key, if that is in another file.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_together("scheduler", "scheduler_file", *_SIZING)
        self._refuse_together("scheduler_file", *_SIZING)
        for name in (part.name for part in fields(self) if part.name != "cluster"):
            if getattr(self, name):
                self._refuse_misplaced(name)
        self._require("gpu_queue", "gpu_workers")
        self._require("gpu_directives", "gpu_workers")
        self._require("large_threads", "large_memory")
        self._require("large_queue", "large_memory")
        for name in _CREDENTIALS:
            self._require(name, "tls_ca", "tls_cert")
        if self.workers and self.max_workers and self.max_workers < self.workers:
            raise InputError(
                f"--max-workers is {self.max_workers}, which is below --workers {self.workers}."
            )

    @property
    def joins(self) -> bool:
        return bool(self.scheduler or self.scheduler_file)

    @property
    def is_batch(self) -> bool:
        return self.cluster != LOCAL

    @property
    def is_local(self) -> bool:
        return not (self.joins or self.is_batch)

    def _refuse_misplaced(self, name: str) -> None:
        option = option_name(name)
        if name in _JOINING:
            if self.is_batch:
                raise InputError(f"Give --cluster {self.cluster} or {option}, not both.")
            if not self.joins:
                raise InputError(f"{option} needs --scheduler or --scheduler-file.")
        elif not (self.is_batch or name in _SIZING or (name == "shared_folder" and self.joins)):
            raise InputError(f"{option} needs a batch system: --cluster {'|'.join(BATCH_SYSTEMS)}.")

    def _require(self, name: str, *others: str) -> None:
        for other in others:
            if getattr(self, name) and not getattr(self, other):
                raise InputError(f"{option_name(name)} needs {option_name(other)}.")


@dataclass(frozen=True)
class SubmitSettings(Settings):
    """Of the batch job that runs a job file and holds its workers' scheduler."""

    driver_threads: int = setting(2, whole(1), "Cores of the driver.")
    driver_memory: int = setting("4GB", SIZE, "Memory of the driver.")
    driver_walltime: timedelta = setting("12h", DURATION, "Time for the whole job file.")
    driver_queue: str | None = setting(None, WORD, "Its queue, if not that of the workers.")
    log_folder: str | None = setting(
        None, FOLDER, "Where its log goes. Default: beside the job file."
    )
