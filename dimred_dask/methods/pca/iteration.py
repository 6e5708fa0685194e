"""Drives block Lanczos on the workers, with one pass over the data for each product."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from dask.delayed import Delayed

from dimred_dask.cluster.runner import Runner
from dimred_dask.errors import DimredError
from dimred_dask.numerics import krylov
from dimred_dask.numerics.spectrum import FLOAT64_RANGE, NULL_RANGE, Spectrum

TOLERANCE = 1e-6  # on residuals; the variances are then good to about its square
MOST_PASSES = 1000
LOCKED_RANGE = 1e-4  # eigenvectors this near the largest are good to float64's last digits
DEFLATION_BLOCKS = 3  # the least basis, since no plan has set memory aside for a larger one

Operator = Callable[[str, Delayed], Delayed]  # from a stage's name and vectors to their product


@dataclass
class Iteration:
    runner: Runner
    seed: int
    basis: int = 0  # most columns; 0 for the least that works
    passes: int = 0

    def converge(self, operator: Operator, state: Delayed, count: int) -> Delayed:
        basis = self.basis or DEFLATION_BLOCKS * krylov.block_width(count)
        while self.passes < MOST_PASSES:
            self.passes += 1
            block = self.runner.call(attrgetter("block"), state)
            product = operator(f"pass {self.passes}", block)
            state = self.runner.call(krylov.step, state, product, basis, self.runner.threads)
            del product
            if self.runner.fetch(krylov.Lanczos.converged, state, count, TOLERANCE):
                return state
        raise DimredError(
            f"The components did not converge in {MOST_PASSES} passes. "
            "More memory allows a larger basis, which converges sooner."
        )

    def deflate(self, operator: Operator, spectrum: Delayed) -> Delayed:
        """Find the small eigenpairs again, away from the large ones whose rounding hid them."""
        settled = 0
        while True:
            squares = self.runner.fetch(attrgetter("squares"), spectrum)
            top = squares[settled]
            if squares[-1] >= FLOAT64_RANGE * top or top <= NULL_RANGE * squares[0]:
                return spectrum
            settled = int(np.count_nonzero(squares >= LOCKED_RANGE * top))
            state = self.runner.call(_start_beyond, spectrum, settled, self.seed)
            state = self.converge(operator, state, len(squares) - settled)
            spectrum = self.runner.call(_joined, spectrum, state)


def _start_beyond(spectrum: Spectrum, settled: int, seed: int) -> krylov.Lanczos:
    width = krylov.block_width(len(spectrum.squares) - settled)
    locked = spectrum.vectors[:, :settled]
    return krylov.start(len(locked), width, seed, locked=locked, ceiling=spectrum.squares[0])


def _joined(spectrum: Spectrum, state: krylov.Lanczos) -> Spectrum:
    settled = state.locked.shape[1]
    count = len(spectrum.squares) - settled
    return spectrum._replace(
        squares=np.concatenate([spectrum.squares[:settled], np.maximum(state.values[:count], 0)]),
        vectors=np.hstack([state.locked, state.vectors(count)]),
    )
