"""Products in full float32. GPUs and TPUs round a product's operands by default."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def exact(product: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """`product(*args)`. A CPU is exact by default, and slow in JAX 0.12 when asked for more."""
    plain = functools.partial(product, *args)
    highest = functools.partial(plain, precision=lax.Precision.HIGHEST)
    return lax.platform_dependent(cpu=plain, default=highest)


def exact_matmul(a: jax.Array, b: Any) -> jax.Array:
    return exact(jnp.matmul, a, b)
