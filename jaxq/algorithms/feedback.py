"""Rounding for the least error in a layer's output: `importance`, and GPTQ on top of it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxq.algorithms import hessians
from jaxq.algorithms.arrangement import Arrangement
from jaxq.codes import checks
from jaxq.codes.formats import Format, FormatLike
from jaxq.codes.packing import resize
from jaxq.quantization.from_floats import on_same_grid, quantize
from jaxq.quantization.planning import grouped_axis
from jaxq.support.precision import exact_matmul
from jaxq.tensors.grid import Grid, apply_grid, nearest_values
from jaxq.tensors.tensor import QuantizedTensor, grid_of_each_value

_BLOCK = 32


def importance(
    w: ArrayLike,
    hessian: ArrayLike,
    format: FormatLike,
    *,
    arrangement: Arrangement | None = None,
    **options: Any,
) -> QuantizedTensor:
    """Search for the scales that keep the weights of large inputs best, as llama.cpp does."""
    w, hessian, arrangement = _operands(w, hessian, arrangement, options)
    return _fitted(w, hessians.diagonal(hessian), arrangement, format, options)


def gptq(
    w: ArrayLike,
    hessian: ArrayLike,
    format: FormatLike,
    *,
    damping: float = hessians.DAMPING,
    refinements: int = 1,
    arrangement: Arrangement | None = None,
    **options: Any,
) -> QuantizedTensor:
    """Round one input's weights at a time, and let the rest make up for it (Frantar et al., 2022).

    The largest inputs go first. Scales are fitted beforehand, so groups stay where they are, and
    that order costs nothing at run time.

    Args:
        hessian: `[K, K]`, or a stack of them for the leading axes of `w`.
        damping: The share by which the diagonal is raised, by default 0.3. More is added if that
            is not enough.
        refinements: Further passes, which round each weight again given all the others.
        arrangement: How `w` becomes `[stack, K, N]`, if more than `axis` is contracted.
            `quantize_model` finds this; leave it out for a matrix.

    >>> gptq(jnp.full((2, 1), 0.4), jnp.ones((2, 2)), "int4", scale=1.0).codes.sum().item()
    1
    """
    if not 0 <= damping < float("inf") or checks.integer(refinements, "refinements") < 0:
        raise ValueError(f"damping={damping} and refinements={refinements} must both be 0 or more")
    w, hessian, arrangement = _operands(w, hessian, arrangement, options)
    factors = _factor(hessians.damped(hessian, damping))
    q = _fitted(w, factors.pivots, arrangement, format, options)
    return _round(w, q, factors, arrangement, refinements) if q.size else q


def _operands(
    w: ArrayLike, hessian: ArrayLike, arrangement: Arrangement | None, options: dict[str, Any]
) -> tuple[jax.Array, jax.Array, Arrangement]:
    w, hessian = checks.real_array(w, "w"), checks.as_array(hessian)
    if arrangement is None:
        axis = w.ndim + grouped_axis(w.shape, options.get("axis"), options.get("group_size"))
        arrangement = Arrangement(w.shape).matrices(range(min(hessian.ndim - 2, axis)), [axis])
    return w, hessians.checked(hessian, *arrangement.shape[:2]), arrangement


def _fitted(
    w: jax.Array, costs: jax.Array, arrangement: Arrangement, format: FormatLike, options: Any
) -> QuantizedTensor:
    """`quantize`, where `costs` is `[stack, K]`."""
    if options.get("scale") is not None or options.get("fit", "mse") != "mse":
        return quantize(w, format, **options)
    each = arrangement.undo(jnp.broadcast_to(costs[..., None], arrangement.shape))
    return quantize(w, format, **{**options, "fit": "mse"}, importance=each)


class _Factors(NamedTuple):
    """A Hessian, made ready for `_sweep`. The two matrices are in `order`.

    Attributes:
        pivots: What the rounding error of each input costs, once later ones have made up for it.
        earlier: How far each input's weights move for the errors of those before it.
        others: The same for the errors of all the others.
    """

    order: jax.Array
    pivots: jax.Array
    earlier: jax.Array
    others: jax.Array


@jax.jit
@jax.vmap
def _factor(hessian: jax.Array) -> _Factors:
    order = jnp.argsort(-hessians.diagonal(hessian))
    ordered, identity = hessian[order][:, order], jnp.eye(len(order), dtype=hessian.dtype)
    # With `ordered = upper @ upper.T`, the loss is a sum of squares, and term k is fixed by the
    # errors up to k. No inverse is needed.
    upper = hessians.cholesky(ordered[::-1, ::-1])[::-1, ::-1]
    roots = jnp.diagonal(upper)
    pivots = jnp.zeros_like(roots).at[order].set(roots * roots)
    others = ordered / jnp.square(upper).sum(1, keepdims=True)  # With any added damping.
    return _Factors(order, pivots, jnp.tril((upper / roots).T, -1), others * (1 - identity))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _round(
    w: jax.Array, q: QuantizedTensor, factors: _Factors, arrangement: Arrangement, refinements: int
) -> QuantizedTensor:
    length = arrangement.shape[1]
    padded = -(-length // _BLOCK) * _BLOCK

    def one(weight: jax.Array, grid: Grid, factors: _Factors) -> jax.Array:
        ordered, grid = jax.tree.map(lambda a: resize(a[factors.order], padded, 0), (weight, grid))

        def sweep(index: jax.Array, errors: jax.Array) -> jax.Array:
            feedback = jnp.where(index == 0, factors.earlier, factors.others)
            feedback = resize(resize(feedback, padded, 0), padded, 1)
            return _sweep(ordered, errors, grid, feedback, q.layout.format)

        errors = lax.fori_loop(0, 1 + refinements, sweep, jnp.zeros_like(ordered))
        return (ordered - errors)[jnp.argsort(factors.order)]

    parts = w.astype(jnp.float32), grid_of_each_value(q)
    matrices = jax.tree.map(lambda a: arrangement.apply(jnp.broadcast_to(a, w.shape)), parts)
    values = lax.map(lambda operands: one(*operands), (*matrices, factors))
    return on_same_grid(lax.optimization_barrier(arrangement.undo(values)), q)


def _sweep(
    weight: jax.Array, errors: jax.Array, grid: Grid, feedback: jax.Array, format: Format
) -> jax.Array:
    """Round `weight + feedback @ errors` a row at a time, and keep `errors` up to date."""

    def block(index: jax.Array, errors: jax.Array) -> jax.Array:
        start = index * _BLOCK
        own, old, own_grid, rows = jax.tree.map(
            lambda a: lax.dynamic_slice_in_dim(a, start, _BLOCK), (weight, errors, grid, feedback)
        )
        inside = lax.dynamic_slice_in_dim(rows, start, _BLOCK, 1)
        targets = own + exact_matmul(rows, errors)

        def row(i: jax.Array, changes: jax.Array) -> jax.Array:
            line = jax.tree.map(lambda part: part[i], own_grid)
            target = targets[i] + exact_matmul(inside[i], changes)
            value = apply_grid(nearest_values(target, line, format), line)
            return changes.at[i].set(own[i] - value - old[i])

        changes = lax.fori_loop(0, _BLOCK, row, jnp.zeros_like(old))
        return lax.dynamic_update_slice_in_dim(errors, old + changes, start, 0)

    return lax.fori_loop(0, len(weight) // _BLOCK, block, errors)
