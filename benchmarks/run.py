"""Times `dimred` beside its peers, each a whole process from Zarr to Zarr, and prints a table."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from dimred_dask.settings.methods import SELECTORS
from quality import quality_of
from workloads import DATA, LAYOUTS, workload

HERE = Path(__file__).parent
DIMRED = Path(sys.executable).with_name("dimred")
OUTPUT = DATA / "output.zarr"
SLOW_SECONDS = 45  # a contender slower than this runs once
IMPORTS = "import zarr, dask, sklearn"


@dataclass(frozen=True)
class Case:
    method: str
    workload: str
    count: int
    peers: tuple[str, ...] = ()  # "library solver"
    options: tuple[str, ...] = ("",)  # dimred's, one contender each
    is_checked: bool = True
    shared: str = ""  # options of every dimred contender, and of a torch peer


ONE, TWO = "--workers 1 --threads 1", "--workers 2 --threads 1"
LIMITED = "--memory-limit 500MB"
ARPACK = "scikit-learn arpack"
SKLEARN_WIDE = ("scikit-learn randomized", ARPACK)
NN_DESCENT, BRUTE = "pynndescent default", "scikit-learn euclidean"
MANIFOLDS, OPEN_TSNE = "manifolds-rs fft_3k", "openTSNE auto"
EAGER, COMPILED = "torch eager", "torch compile"
CLASSIC = "--hidden none --batch-size 256 --epochs 20 --device"
DEEP = "--hidden 1024,256 --batch-size 1024 --epochs"
CASES = {
    "pca": Case(
        "pca",
        "fashion-1m",
        50,
        ("scikit-learn covariance_eigh", "scanpy covariance_eigh", "dask-ml auto"),
        ("", LIMITED),
    ),
    "pca-small": Case("pca", "fashion", 50, ("scikit-learn covariance_eigh",)),
    "pca-sparse": Case(
        "pca",
        "sparse",
        50,
        ("scanpy covariance_eigh", "scikit-learn covariance_eigh", "scikit-learn arpack"),
    ),
    "pca-tfidf": Case("pca", "tfidf", 50, (ARPACK,)),
    "pca-wide": Case("pca", "wide", 50, SKLEARN_WIDE),
    "pca-square": Case("pca", "square", 50, SKLEARN_WIDE),
    **{f"pca-{name}": Case("pca", name, 20, ("scikit-learn covariance_eigh",)) for name in LAYOUTS},
    "knn-sorted": Case("knn", "sorted", 15, (NN_DESCENT, "pynndescent 30")),
    "knn-repeated": Case("knn", "repeated", 15, (NN_DESCENT,)),
    "lda": Case("lda", "fashion-1m", 9, ("scikit-learn eigen",)),
    "iris-pca": Case("pca", "iris", 2, (IMPORTS,), ("", TWO)),
    "iris-lda": Case("lda", "iris", 2, (IMPORTS,), ("", TWO)),
    "knn-15": Case("knn", "fashion-1m-50", 15, (NN_DESCENT, "faiss HNSW32")),
    "knn-90": Case("knn", "fashion-1m-50", 90, (NN_DESCENT,)),
    "knn-exact": Case(
        "knn", "fashion", 15, ("manifolds-rs exhaustive", "faiss Flat"), ("--exact",)
    ),
    "knn-uniform": Case("knn", "uniform", 15, ("faiss Flat", BRUTE)),
    "knn-clustered": Case("knn", "clustered", 15, (NN_DESCENT,)),
    "knn-embeddings": Case("knn", "embeddings", 15, (NN_DESCENT, "pynndescent 19")),
    "knn-topics": Case("knn", "topics", 15, (NN_DESCENT, "pynndescent 18")),
    "knn-glosses": Case("knn", "glosses", 15, (NN_DESCENT, "pynndescent 30")),
    "knn-tokens": Case("knn", "tokens", 15, (NN_DESCENT, "pynndescent 60")),
    "knn-small-clusters": Case("knn", "small-clusters", 15, (NN_DESCENT,)),
    "knn-cell-types": Case("knn", "cell-types", 15, (NN_DESCENT, "pynndescent 30")),
    "knn-scales": Case("knn", "scales", 15, (NN_DESCENT,)),
    "knn-sparse": Case("knn", "sparse-small", 15, (BRUTE,)),
    "knn-limited": Case("knn", "fashion-1m", 15, options=("--workers 2 --memory-limit 1GB",)),
    "tsne": Case("tsne", "fashion-50", 2, (MANIFOLDS, OPEN_TSNE)),
    "tsne-1m": Case(
        "tsne", "fashion-1m-50", 2, (MANIFOLDS,), ("", "--workers 2 --memory-limit 1GB")
    ),
    "tsne-glosses": Case("tsne", "glosses", 2, (MANIFOLDS,), ("", "--pca 0")),
    "tsne-digits": Case("tsne", "digits", 2, (OPEN_TSNE, MANIFOLDS)),
    "tsne-cell-types": Case("tsne", "cell-types-small", 2, (OPEN_TSNE, MANIFOLDS)),
    "tsne-topics": Case("tsne", "topics-small", 2, (OPEN_TSNE, MANIFOLDS), ("", "--pca 0")),
    "lle-s-curve": Case("lle", "s-curve", 2, (ARPACK,)),
    "lle-fashion-20k": Case("lle", "fashion-20k-50", 2, (ARPACK,)),
    "lle-s-curve-1m": Case("lle", "s-curve-1m", 2, (), ("--memory-limit 4GB",), False),
    "lle-fashion": Case("lle", "fashion-50", 2, (), ("--memory-limit 8GB",), False),
    "lle-glosses": Case("lle", "glosses", 2, is_checked=False),
    "lle-fashion-1m": Case("lle", "fashion-1m-50", 2, (), ("--memory-limit 8GB",), False),
    "autoencoder": Case(
        "autoencoder", "fashion-60k", 64, (EAGER,), ("", "--epochs 1"), shared=f"{CLASSIC} cpu"
    ),
    "autoencoder-deep": Case(
        "autoencoder",
        "fashion-60k",
        32,
        (EAGER,),
        shared="--hidden 512,256 --batch-size 256 --epochs 5 --device cpu",
    ),
    "autoencoder-defaults": Case("autoencoder", "fashion-60k", 64, (), ("", "--hidden none")),
    "autoencoder-workers": Case(
        "autoencoder",
        "fashion-60k",
        64,
        options=(f"{TWO} --train-workers 2 --epochs 11", f"{ONE} --epochs 10"),
        shared="--device cpu",
    ),
    "autoencoder-1m": Case(
        "autoencoder",
        "fashion-1m",
        64,
        (EAGER,),
        ("", LIMITED),
        shared="--hidden none --batch-size 1024 --epochs 3 --device cpu",
    ),
    **{
        f"select-{by}": Case(
            "select", name, count, (f"scikit-learn {by}",), shared=f"--by {by}" + target
        )
        for by, name, count, target in [
            ("rfe", "regression", 20, " --target y"),
            ("forward", "regression-half", 10, " --target y"),
            ("lasso", "regression", 20, " --target y"),
            ("trees", "regression", 20, " --target y"),
            ("mutual-info", "regression-half", 20, " --target y"),
            ("anova", "fashion-1m", 50, ""),
        ]
    },
    "select-1m": Case(
        "select",
        "fashion-1m",
        50,
        options=tuple(f"--by {by}" for by in (*SELECTORS, "correlation --no-target")),
        is_checked=False,
        shared="--memory-limit 1GB",
    ),
    "workers": Case("pca", "fashion-1m", 50, options=(TWO, ONE)),
    "ten-times": Case("pca", "fashion-10m", 50, options=(LIMITED,), is_checked=False),
}
GPU_CASES = {
    "gpu": Case("autoencoder", "fashion-60k", 64, (EAGER, COMPILED), shared=f"{CLASSIC} gpu"),
    "gpu-1m": Case(
        "autoencoder", "fashion-1m", 32, (EAGER, COMPILED), shared=f"{DEEP} 10 --device gpu"
    ),
}


@dataclass
class Contender:
    name: str
    command: list
    cores: int | None = None
    seconds: list[float] = field(default_factory=list)
    training_seconds: list[float] = field(default_factory=list)
    memory: int = 0
    projected_share: float = 0  # a worker's peak over the plan's projection
    error: float | None = None


def contenders(case: Case, peer_python: str) -> list[Contender]:
    source, count = workload(case.workload), str(case.count)
    option = "--neighbors" if case.method == "knn" else "-k"
    arguments = [source, OUTPUT, option, count, *case.shared.split()]
    ours = [DIMRED, case.method, *arguments, "--json", "--quiet"]
    found = [
        # On two cores, one worker would have the second for its scheduler.
        Contender(f"dimred {extra}".strip(), ours + extra.split(), 1 if ONE in extra else None)
        for extra in case.options
    ]
    for peer in case.peers:
        if peer in (EAGER, COMPILED):  # with the torch that dimred has
            script = [sys.executable, HERE / "torch_peer.py", peer.split()[1]]
            found.append(Contender(peer, script + arguments))
            continue
        script = [HERE / "peers.py", case.method, *peer.split(), source, OUTPUT, count]
        found.append(Contender(peer, [peer_python, *(["-c", peer] if peer == IMPORTS else script)]))
    return found


def measure(contender: Contender) -> None:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("OPENBLAS_", "OMP_"))}
    cores = sorted(os.sched_getaffinity(0))[: contender.cores]
    start = time.perf_counter()
    process = subprocess.Popen(
        contender.command,
        stdout=subprocess.PIPE,
        env=environment,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    contender.seconds.append(time.perf_counter() - start)
    if status:
        sys.exit(f"{contender.name} failed")
    memory = usage.ru_maxrss * 1024
    record = json.loads(printed) if printed.startswith(b"{") else {}
    if "train" in record.get("timings", ()):
        contender.training_seconds.append(record["timings"]["train"])
    if plan := record.get("plan"):
        worker = record["peak_worker_memory"] or 0  # none if the command did the work itself
        share = (worker or memory) / plan["projected_memory"]
        contender.projected_share = max(contender.projected_share, share)
        memory += plan["workers"] * worker
    contender.memory = max(contender.memory, memory)


def apart(function, *arguments):
    """In a process of its own: a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def run_case(name: str, case: Case, peer_python: str, repeats: int) -> None:
    apart(workload, case.workload)
    entrants = contenders(case, peer_python)
    # Untimed runs fill the page cache and Numba's.
    for contender in entrants if case.peers else ():
        compiles = contender.name == COMPILED or (contender.name == NN_DESCENT and case.count < 50)
        if contender is entrants[0] or compiles:
            measure(Contender("warm-up", contender.command))
    for repeat in range(repeats):
        for contender in entrants:
            if repeat and contender.seconds[0] > SLOW_SECONDS:
                continue
            measure(contender)
            if repeat == 0 and case.is_checked and OUTPUT.exists():
                contender.error = apart(quality_of, case.method, case.workload, case.count, OUTPUT)
    ours = statistics.median(entrants[0].seconds)
    for contender in entrants:
        seconds = statistics.median(contender.seconds)
        error = "" if contender.error is None else f"{contender.error:.4g}"
        training = contender.training_seconds
        part = f" ({statistics.median(training):.1f} training)" if training else ""
        share = f"{contender.projected_share:.0%}" if contender.projected_share else ""
        print(
            f"| {name} | `{contender.name}` | {seconds:.1f}{part} | {seconds / ours:.2f} "
            f"| {contender.memory / 1e9:.2f} | {share} | {error} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = CASES | GPU_CASES
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(known)}; default: all but gpu*")
    parser.add_argument("--peer-python", default=sys.executable, help="has requirements.txt")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true", help="time dimred alone")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(known):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    print("| Case | Contender | Seconds | Relative | Peak GB | Of projection | Quality |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in arguments.cases or CASES:
        case = replace(known[name], peers=()) if arguments.no_peers else known[name]
        run_case(name, case, arguments.peer_python, arguments.repeats)
    shutil.rmtree(OUTPUT, ignore_errors=True)


if __name__ == "__main__":
    main()
