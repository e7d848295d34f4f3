"""The plain product that defines what every kernel must return. It builds the float matrix."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.tensors.dequantization import grouped_values
from jaxq.tensors.tensor import QuantizedTensor


def reference_dot(x: jax.Array, q: QuantizedTensor) -> jax.Array:
    """`x @ q` in float32, for any `q` of rank 2 or more."""
    # Without the barrier, XLA:CPU merges the groups inside the loop and no longer vectorizes it.
    weights = q.layout.swap(q.layout.merge(lax.optimization_barrier(grouped_values(q))))
    return jnp.matmul(x.astype(jnp.float32), weights, precision=lax.Precision.HIGHEST)
