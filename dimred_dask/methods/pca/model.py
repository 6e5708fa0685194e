"""A fitted PCA, and what it does to a block of rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dimred_dask.methods.base import Model, Outputs, stored
from dimred_dask.numerics.blocks import Array, Block, dense, float_type, is_thin, row_tiles
from dimred_dask.numerics.products import Centred


@dataclass(frozen=True, kw_only=True)
class PCAModel(Model):
    actions = ("transform", "reconstruct", "score")

    scale: Array = stored("feature")
    components: Array = stored("component", "feature")
    explained_variance: Array = stored("component")
    explained_variance_ratio: Array = stored("component")
    whiten: bool

    @property
    def width(self) -> int:
        return len(self.components)

    def metrics(self) -> dict[str, Any]:
        return super().metrics() | {
            "explained_variance": float(self.explained_variance_ratio.sum())
        }

    @property
    def gains(self) -> Array:
        """What each coordinate is multiplied by. Whitening leaves an axis with no variance at 0."""
        if not self.whiten:
            return np.ones(self.width)
        spread = np.sqrt(self.explained_variance)
        return np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)

    @cached_property
    def _weights(self) -> Array:
        return np.divide(self.components.T, self.scale[:, None], order="C")

    def transform(self, block: Block) -> Outputs:
        embedding = Centred(block, self.mean, self.precision_for(block)).times(self._weights)
        if self.whiten:
            embedding *= self.gains
        return {"embedding": embedding.astype(float_type(block.dtype), copy=False)}

    def reconstruct(self, block: Block) -> Outputs:
        precision = self.precision_for(block)
        spread = np.sqrt(self.explained_variance) if self.whiten else 1
        rows = (dense(block) * spread).astype(precision) @ self.components.astype(precision)
        if (self.scale != 1).any():
            rows *= self.scale
        rows += self.mean
        return {"X": rows.astype(float_type(block.dtype), copy=False)}

    def score(self, block: Block) -> Outputs:
        """Each row's mean squared reconstruction error, over the scaled columns."""
        errors = self._sparse_errors(block) if is_thin(block) else self._dense_errors(block)
        return {"score": errors / block.shape[1]}

    def _dense_errors(self, block: Block) -> Array:
        errors = np.empty(block.shape[0])
        for rows in row_tiles(*block.shape):
            residuals = np.subtract(dense(block[rows]), self.mean)
            residuals /= self.scale
            residuals -= (residuals @ self.components.T) @ self.components
            errors[rows] = np.einsum("ij,ij->i", residuals, residuals)
        return errors

    def _sparse_errors(self, block: Block) -> Array:
        """By Pythagoras, since the residuals themselves are dense."""
        centred = Centred(block, self.mean, np.float64)
        along = centred.times(self._weights)
        # The components of a wide fit are orthonormal only to float32's precision.
        overlap = 2 * np.eye(self.width) - self.components @ self.components.T
        explained = np.einsum("ij,ij->i", along @ overlap, along)
        return np.maximum(centred.squared_lengths(self.scale) - explained, 0)
