"""Random values that follow from a number alone, so that blocks and workers do not matter."""

import numpy as np

from dimred_dask.numerics.blocks import Array


def chances(numbers: Array, seed: int) -> Array:
    """A fixed random value in [0, 1) for each number, from SplitMix64's finaliser."""
    (salt,) = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    bits = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + salt
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return (bits >> np.uint64(11)) / 2.0**53
