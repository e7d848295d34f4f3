"""Tuning the scales of quantized tensors by gradient descent, with their codes fixed."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.support.progress import progress
from jaxq.tensors.dequantization import dequantize
from jaxq.tensors.tensor import QuantizedTensor, is_tensor

_MOMENTUM, _SLOW_MOMENTUM = 0.9, 0.99


def tune_scales(
    loss: Callable[[Any, Any], jax.Array], tree: Any, batches: Sequence[Any], rate: float = 1e-3
) -> Any:
    """`tree` with scales that lower `loss(dequantized tree, batch)`, by a step of Adam a batch.

    One batch in eight is held out. If their loss does not fall, `tree` comes back as it is.

    Args:
        rate: About the share by which a scale changes in one step. It falls to 0 over the run.
    """
    check_batches(batches)
    structure: Any
    leaves, structure = jax.tree.flatten(tree, is_tensor)
    held_out = range(0, len(batches), 8)
    training = [index for index in range(len(batches)) if index not in held_out]

    def with_factors(logs: list[Any], rounded: bool) -> list[Any]:
        pairs = zip(leaves, logs, strict=True)
        return [leaf if log is None else _rescaled(leaf, log, rounded) for leaf, log in pairs]

    def loss_of(tensors: list[Any], index: int) -> jax.Array:
        floats = [_floats(leaf) if is_tensor(leaf) else leaf for leaf in tensors]
        return loss(structure.unflatten(floats), batches[index])

    logs = [_no_change(leaf) if is_tensor(leaf) else None for leaf in leaves]
    means = squares = logs
    for step, index in enumerate(progress(training, "tuning scales", "steps"), 1):
        gradient = jax.grad(lambda logs, i: loss_of(with_factors(logs, False), i))(logs, index)
        size = rate * (1 - (step - 1) / len(training))
        logs, means, squares = _adam(logs, means, squares, gradient, step, size)
    tuned = with_factors(logs, True)
    before, after = (sum(float(loss_of(each, i)) for i in held_out) for each in (leaves, tuned))
    return structure.unflatten(tuned) if after < before else tree


def check_batches(batches: Sequence[Any]) -> None:
    if len(batches) < 2:
        raise ValueError(f"tuning needs 2 batches or more, and got {len(batches)}; pass more")


# Differentiating keeps the codes, and no unpacked copy of them.
_floats = jax.jit(jax.checkpoint(dequantize))


def _no_change(q: QuantizedTensor) -> jax.Array | None:
    """Logarithms of factors for the level of scales that is in floats, if one is."""
    scale = (q.super_grid or q.grid).scale
    return jnp.zeros_like(scale, jnp.float32) if jnp.issubdtype(scale.dtype, jnp.floating) else None


@functools.partial(jax.jit, static_argnums=2)
def _rescaled(q: QuantizedTensor, log: jax.Array, rounded: bool) -> QuantizedTensor:
    def times(part: jax.Array) -> jax.Array:
        return (part * jnp.exp(log)).astype(part.dtype if rounded else jnp.float32)

    grid = q.super_grid or q.grid
    grid = grid._replace(scale=times(grid.scale), offset=jax.tree.map(times, grid.offset))
    return (
        dataclasses.replace(q, super_grid=grid)
        if q.super_grid
        else dataclasses.replace(q, grid=grid)
    )


@jax.jit
def _adam(logs: Any, means: Any, squares: Any, gradient: Any, step: int, size: float) -> Any:
    means = jax.tree.map(lambda m, g: m + (1 - _MOMENTUM) * (g - m), means, gradient)
    squares = jax.tree.map(lambda s, g: s + (1 - _SLOW_MOMENTUM) * (g * g - s), squares, gradient)
    size *= (1 - _SLOW_MOMENTUM**step) ** 0.5 / (1 - _MOMENTUM**step)
    logs = jax.tree.map(lambda x, m, s: x - size * m / (jnp.sqrt(s) + 1e-30), logs, means, squares)
    return logs, means, squares
