"""Rounding that can be trained through."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq.codes import checks
from jaxq.codes.formats import FormatLike
from jaxq.codes.rounding import Rounding, divide
from jaxq.quantization.from_floats import quantize, values_on_same_grid
from jaxq.tensors.tensor import QuantizedTensor, grid_of_each_value


def fake_quantize(x: ArrayLike, format: FormatLike, **options: Any) -> jax.Array:
    """`dequantize(quantize(x, format, **options))`, with gradients that pass through the rounding.

    With fitted scales, the gradient reaches `x` unchanged. With a given `scale` it stops at values
    that were clipped, and `scale` and a float `zero_point` get gradients of their own, as in
    learned step size quantization (Esser et al., 2020).

    >>> gradient = jax.grad(lambda x: fake_quantize(x, "int4", scale=1.0).sum())
    >>> gradient(jnp.array([0.3, 9.0])).tolist()
    [1.0, 0.0]
    """
    x = checks.as_array(x)
    q = quantize(lax.stop_gradient(x), format, **options)
    rounding, key = options.get("rounding", "even"), options.get("key")
    return _fake_quantize(x, q, key, rounding, options.get("scale") is not None)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _fake_quantize(
    x: jax.Array, q: QuantizedTensor, key: jax.Array | None, rounding: Rounding, is_learned: bool
) -> jax.Array:
    # Rounding again is quicker than packing and unpacking, which a caller's `jit` then drops.
    value = values_on_same_grid(lax.stop_gradient(x), q, rounding, key)
    surrogate = _learned_step(x, q, value) if is_learned else x
    return _with_gradient_of(lax.stop_gradient(value), surrogate)


def _learned_step(x: jax.Array, q: QuantizedTensor, value: jax.Array) -> jax.Array:
    element = q.layout.format
    scale, zero_point = (0.0 if part is None else part for part in grid_of_each_value(q)[:2])
    steps = lax.stop_gradient(divide(jnp.asarray(x, jnp.float32), scale))
    slack = element.ladder[1] / 2 if element.ladder else 2.0**-10 * (element.max - element.min)
    code = steps + zero_point
    inside = (element.min - slack <= code) & (code <= element.max + slack)
    # `value` already has the gradient of `scale * (code - zero_point)`, for a fixed code.
    through = x - scale * steps + lax.stop_gradient(scale) * zero_point
    return value + jnp.where(inside, through, 0)


@jax.custom_jvp
def _with_gradient_of(value: jax.Array, surrogate: ArrayLike) -> jax.Array:
    """`value`, bit for bit. Adding and subtracting `surrogate` would round it."""
    return value


@_with_gradient_of.defjvp
def _take_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _with_gradient_of(*primals), tangents[1].astype(primals[0].dtype)
