"""The JAX contestants, and the check that every contestant must pass."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import Calls, copies_needed

import jaxq

TOLERANCES = {"float": 1e-5, "int8": 2e-2}
_CHECKED_ROWS, _CHECKED_COLUMNS = 16, 128


def _sample(length: int, count: int) -> np.ndarray:
    """Scattered indices, with both ends, where the remainders of tiles go wrong."""
    return np.unique([0, length - 1, *np.random.default_rng(0).permutation(length)[:count]])


def checked_columns(columns: int) -> np.ndarray:
    return _sample(columns, _CHECKED_COLUMNS)


def relative_error(
    result: Any, x: np.ndarray, weights: Callable[[np.ndarray], np.ndarray]
) -> float:
    """The worst of some rows of `result`, against float64 on the contestant's own `weights`."""
    result = np.asarray(result)
    rows, columns = _sample(len(x), _CHECKED_ROWS), checked_columns(result.shape[1])
    # `einsum` avoids BLAS, whose threads would go on spinning.
    exact = np.einsum("mk,kn", x[rows].astype(np.float64), weights(columns).astype(np.float64))
    errors = np.linalg.norm(result[np.ix_(rows, columns)] - exact, axis=1)
    return float(np.max(errors / np.linalg.norm(exact, axis=1)))


class Weights:
    """Copies of a float or quantized `[K, N]` matrix, which several products can share."""

    def __init__(self, w: jax.Array | jaxq.QuantizedTensor) -> None:
        self.nbytes = w.nbytes
        self.floats = np.asarray(jaxq.dequantize(w) if isinstance(w, jaxq.QuantizedTensor) else w)
        self.copies = [jax.tree.map(jnp.copy, w) for _ in range(copies_needed(w.nbytes))]


class Jitted:
    """A `peers.Product` that runs `jax.jit(function)(x, w)`, dispatch included."""

    def __init__(self, function: Callable[[jax.Array, Any], jax.Array], w: Weights) -> None:
        self._function, self._w, self.nbytes = jax.jit(function), w, w.nbytes
        # Of the latest `calls`.
        self.compile_seconds, self.temporary_bytes = 0.0, 0

    def weights(self, columns: np.ndarray) -> np.ndarray:
        return self._w.floats[:, columns]

    def calls(self, x: np.ndarray) -> Calls:
        on_device, start = jnp.asarray(x), time.perf_counter()
        compiled = self._function.lower(on_device, self._w.copies[0]).compile()
        self.compile_seconds = time.perf_counter() - start
        self.temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
        return [functools.partial(self._function, on_device, copy) for copy in self._w.copies]


def jaxq_dot(w: Weights, activations: str) -> Jitted:
    rounding = None if activations == "float" else activations
    return Jitted(functools.partial(jaxq.dot, activations=rounding), w)
