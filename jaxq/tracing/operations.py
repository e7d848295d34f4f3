"""The JAX operations that take a quantized operand by way of the interpreter."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.codes import checks
from jaxq.kernels.strategy import Activations
from jaxq.tracing.policy import Policy
from jaxq.tracing.wrapping import interpreted


class _OperationPolicy(Policy):
    def remedy(self, path: str) -> str:
        return "Pass jaxq.dequantize(q) in its place"


@functools.cache
def _operation(function: Callable[..., Any], activations: Activations) -> Callable[..., Any]:
    checks.choice(activations, "activations", (None, "int8"))
    return interpreted(function, _OperationPolicy(activations))


def _static(options: Any) -> Any:
    """`options` with Python values for its arrays, such as strides, which must not be traced."""
    return jax.tree.map(
        lambda x: x.tolist() if isinstance(x, jax.Array | np.ndarray | np.number) else x, options
    )


def dot_general(
    lhs: Any,
    rhs: Any,
    dimension_numbers: Any,
    *args: Any,
    activations: Activations = None,
    **kwargs: Any,
) -> jax.Array:
    """`lax.dot_general`, where an operand may be quantized. `activations` is as in `dot`."""
    product = _operation(lax.dot_general, activations)
    return product(lhs, rhs, *_static((dimension_numbers, *args)), **_static(kwargs))


def einsum(
    subscripts: Any, /, *operands: Any, activations: Activations = None, **kwargs: Any
) -> jax.Array:
    """`jnp.einsum`, where an operand may be quantized. `activations` is as in `dot`.

    >>> from jaxq import quantize
    >>> einsum("d,dhk->hk", jnp.ones(4), quantize(jnp.ones((4, 1, 2)), "int4", axis=0)).tolist()
    [[4.0, 4.0]]
    """
    return _operation(jnp.einsum, activations)(subscripts, *operands, **kwargs)


def conv_general_dilated(
    lhs: Any,
    rhs: Any,
    window_strides: Any,
    padding: Any,
    *args: Any,
    activations: Activations = None,
    **kwargs: Any,
) -> jax.Array:
    """`lax.conv_general_dilated` with a kernel that is quantized along its input features."""
    convolve = _operation(lax.conv_general_dilated, activations)
    return convolve(lhs, rhs, *_static((window_strides, padding, *args)), **_static(kwargs))


def ragged_dot(
    lhs: Any, rhs: Any, group_sizes: Any, *args: Any, activations: Activations = None, **kwargs: Any
) -> jax.Array:
    """`lax.ragged_dot` with quantized experts. Only those that have rows are read."""
    return _operation(lax.ragged_dot, activations)(lhs, rhs, group_sizes, *args, **kwargs)
