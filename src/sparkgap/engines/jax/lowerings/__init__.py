"""How XLA computes torch's operators. Each file adds to the tables when it is imported."""

from sparkgap.engines.jax.lowerings import (  # noqa: F401
    convolutions,
    decompositions,
    elementwise,
    indexing,
    normalisation,
    pooling,
    products,
    random,
    reductions,
    resampling,
    shapes,
)
from sparkgap.engines.jax.lowerings.table import DECOMPOSITIONS, RULES

__all__ = ["DECOMPOSITIONS", "RULES"]
