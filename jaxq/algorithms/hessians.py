"""Checking, damping and factoring the Hessian `x.T @ x` of a layer's inputs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.codes import checks
from jaxq.support.precision import exact_matmul

# Far more than stability needs. It costs little on inputs like the calibration's, and keeps the
# gain on unlike ones, where the inputs are correlated in other ways.
DAMPING = 0.3
# An input that was never seen to vary counts for this share of a typical one's damping.
_FLOOR = 0.1
_LEAST_DAMPING = 1e-6


def checked(hessian: Any, stack: int, length: int) -> jax.Array:
    """`hessian` as float32 `[stack, length, length]`."""
    array = checks.real_array(hessian, "hessian").astype(jnp.float32)
    if array.shape[-2:] != (length, length) or array.size != stack * length**2:
        raise ValueError(
            f"hessian has shape {array.shape}, but the weight's contracted axis has length "
            f"{length}; pass x.T @ x for inputs x of shape [rows, {length}], and check axis"
        )
    checks.finite(array, "hessian")
    return array.reshape(stack, length, length)


def diagonal(hessian: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.diagonal(hessian, 0, -2, -1), 0)


@jax.jit
def damped(hessian: jax.Array, damping: float) -> jax.Array:
    """Raise each input's entry by a share of itself.

    A share of the mean would let one huge input, as language models have, drown all the others.
    """
    own = diagonal(hessian)
    seen = own > 0
    logs = jnp.log(jnp.where(seen, own, 1)).sum(-1, keepdims=True)
    typical = jnp.exp(logs / jnp.maximum(seen.sum(-1, keepdims=True), 1))
    extra = jnp.maximum(damping, _LEAST_DAMPING) * (own + _FLOOR * typical)
    return hessian + extra[..., None] * jnp.eye(own.shape[-1], dtype=hessian.dtype)


def cholesky(hessian: jax.Array) -> jax.Array:
    """The lower factor of one damped Hessian, which is damped further for as long as that fails."""
    size = len(hessian)
    root = jnp.sqrt(diagonal(hessian))
    correlation = jnp.clip(hessian / root / root[:, None], -1, 1)

    def attempt(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        shifted = correlation + state[0] * jnp.eye(size, dtype=hessian.dtype)
        return jnp.maximum(10 * state[0], 1e-4), jnp.linalg.cholesky(shifted)

    def failed(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        return ~jnp.isfinite(state[1]).all() & (state[0] < 100 * size)

    start = jnp.float32(0), jnp.full_like(hessian, jnp.nan)
    return lax.while_loop(failed, attempt, start)[1] * root[:, None]


@jax.jit
@jax.vmap
def corrected(weight: jax.Array, hessian: jax.Array, drift: jax.Array) -> jax.Array:
    """The stack of `[K, N]` that takes disturbed inputs `x` nearest to `clean @ weight`.

    `drift` is `x.T @ (clean - x)`, and `hessian` is damped.
    """
    return weight + jax.scipy.linalg.cho_solve(
        (cholesky(hessian), True), exact_matmul(drift, weight)
    )
