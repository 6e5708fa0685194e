"""Folds and samples that follow from a row's number alone, so that chunks do not matter."""

from typing import NamedTuple

import numpy as np

from dimred_dask.numerics.blocks import Array
from dimred_dask.numerics.chance import chances

FOLDS = 5


def folds_of(numbers: Array, count: int, seed: int) -> Array:
    """Each run of `count` rows gives one to every fold, so sorted classes are shared evenly. It
    starts at a random fold, so classes that take turns are too."""
    runs, places = np.divmod(numbers.astype(np.int64), count)
    return (places + (count * chances(runs, seed + 1)).astype(np.int64)) % count


class Curve(NamedTuple):
    """Cross-validated R² of each fold, from the simplest model to the fullest."""

    table: Array

    @classmethod
    def of(cls, scores: list[Array]) -> "Curve":
        length = min(map(len, scores))
        return cls(np.array([fold[:length] for fold in scores]))

    @property
    def means(self) -> Array:
        return self.table.mean(axis=0)

    @property
    def errors(self) -> Array:
        return _errors(self.table)

    def simplest(self) -> int:
        """The first within one standard error of the best, unless the folds agree that it is worse.

        An outlier shifts its fold's whole curve, which widens the error and says nothing of size.
        """
        best = np.argmax(self.means)
        losses = self.table[:, best, None] - self.table
        slack = np.minimum(self.errors[best], 3 * _errors(losses))
        return int(np.argmax(losses.mean(axis=0) <= slack + 1e-10))


def _errors(table: Array) -> Array:
    return table.std(axis=0, ddof=1) / np.sqrt(len(table))


def ranked(scores: Array, is_usable: Array) -> Array:
    """Best first, and unusable columns last. Scores that differ only by rounding are ties."""
    fractions, powers = np.frexp(scores)
    return np.lexsort((-np.ldexp(np.round(fractions, 10), powers), ~is_usable))
