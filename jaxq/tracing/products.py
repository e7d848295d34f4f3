"""`dot_general` with a view: the weight becomes a stack of matrices, and x is arranged to fit."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.codes.packing import resize
from jaxq.codes.rounding import at_least_float32
from jaxq.support.precision import exact
from jaxq.support.sharding import shard_count, spec_of
from jaxq.tensors.regrouping import join_groups
from jaxq.tensors.tensor import QuantizedTensor
from jaxq.tracing.view import NoRuleError, View

# `x @ q` for the view's weight, with the activations that the caller chose.
Matmul = Callable[[jax.Array, QuantizedTensor], jax.Array]

# More than this are likely to be heads or experts that are split themselves.
_MOST_KEPT_APART = 8


def split_factors(view: View) -> Collection[int] | None:
    """The factors that are split between devices, or None if only the compiler knows."""
    if not view.is_packed:
        return ()
    mesh, spec = jax.typeof(view.source.words).sharding.mesh, spec_of(view.source.words)
    if shard_count(mesh, mesh.auto_axes) > 1:
        return None
    factors = (factor for factor in range(len(view.sizes)) if factor not in view.grouped[1:])
    return [factor for factor in factors if spec[view.stored_axis(factor)]]


def dot_general(
    x: jax.Array, view: View, dimensions: Any, matmul: Matmul, split: Collection[int] | None = ()
) -> jax.Array:
    """`lax.dot_general(x, view, dimensions)`, given the view's `split_factors`."""
    (x_contracted, contracted), (x_batch, batch) = dimensions
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_batch, *x_contracted)]
    free = [axis for axis in range(len(view.axes)) if axis not in (*batch, *contracted)]
    shape, sizes = view.shape, view.sizes
    rows = [x.shape[axis] for axis in x_free]
    result = [*(shape[axis] for axis in batch), *rows, *(shape[axis] for axis in free)]

    def factors(axes: Sequence[int]) -> list[int]:
        return [factor for axis in axes for factor in view.axes[axis]]

    # From here on, an axis is labelled by its factor, or by a number past those if it is x's own.
    own = list(range(len(sizes), len(sizes) + len(rows)))
    size_of = [*sizes, *rows]
    x_labels = [*factors(batch), *own, *factors(contracted)]
    labels = [*factors(batch), *own, *factors(free)]
    x = x.transpose(*x_batch, *x_free, *x_contracted).reshape([size_of[i] for i in x_labels])
    if view.is_packed:
        total = _packed(x, x_labels, labels, view, matmul, split)
    else:
        total = exact(jnp.einsum, x, x_labels, view.source, range(len(sizes)), labels)
    if view.update is not None:
        a, b = (_labelled(part, view, len(size_of)) for part in view.update)
        total += exact(jnp.einsum, x, x_labels, *a, *b, labels).astype(total.dtype)
    return total.reshape(result)


def _labelled(part: jax.Array, view: View, rank_label: int) -> tuple[jax.Array, list[int]]:
    """A part of a low-rank update, with an axis for each factor that it varies along."""
    sizes, grouped = view.sizes, view.grouped
    stored = [[f] for f in range(len(sizes))]
    if grouped:
        stored[grouped[0] : grouped[-1] + 1] = [list(grouped)]
    pairs = zip(stored, part.shape[1:], strict=True)
    labels = [
        f for fs, size in pairs for f in fs if size > 1 or math.prod(sizes[i] for i in fs) == 1
    ]
    return part.reshape(-1, *(sizes[f] for f in labels)), [rank_label, *labels]


def _packed(
    x: jax.Array,
    x_labels: list[int],
    labels: list[int],
    view: View,
    matmul: Matmul,
    split: Collection[int] | None,
) -> jax.Array:
    """The einsum of x, with axes `x_labels`, and the view's source, with an axis per factor."""
    sizes = view.sizes
    size_of = dict(enumerate(sizes)) | dict(zip(x_labels, x.shape, strict=True))

    def role(label: int) -> tuple[bool, bool]:
        return label in x_labels, label in labels

    first = view.grouped[-1]
    while first > view.grouped[0] and role(first - 1) == role(first):
        first -= 1
    view = view.regrouped(first)
    if all(role(first)):
        raise NoRuleError("its groups run along a batch axis; quantize it along a contracted one")

    def having(wanted: tuple[bool, bool]) -> list[int]:
        """The factors that have a role, with the grouped ones last."""
        found = [factor for factor in range(len(sizes)) if role(factor) == wanted]
        return sorted(found, key=lambda factor: factor in view.grouped)

    batch, contracted, free = having((True, True)), having((True, False)), having((False, True))
    # Merging a split factor behind another would gather it, so that other one becomes a batch axis.
    if not any(sizes[factor] > 1 for factor in batch):
        if (outer := _in_the_way(view, free, split)) is not None:
            x = jnp.broadcast_to(x, (sizes[outer], *x.shape))
            return _packed(x, [outer, *x_labels], labels, view, matmul, ())
        if (outer := _in_the_way(view, contracted, split)) is not None:
            wide = x.astype(at_least_float32(x.dtype))
            terms = _packed(wide, x_labels, [outer, *labels], view, matmul, ())
            return terms.sum(0).astype(x.dtype)
    own, along = [label for label in labels if label >= len(sizes)], first in contracted
    q = _matrices(view, batch, *((contracted, free) if along else (free, contracted)))
    # Each run of the grouped axis may have been padded to whole groups.
    length = view.source.layout.length
    runs = math.prod(sizes[f] for f in (contracted if along else free)) // length

    stack, rows = [sizes[factor] for factor in batch], [size_of[label] for label in own]
    rows = [math.prod(rows)] if stack else rows
    x = x.transpose([x_labels.index(label) for label in (*batch, *own, *contracted)])
    if along:
        x = resize(x.reshape(*stack, *rows, runs, length), q.shape[-2] // runs, -1)
        product = matmul(x.reshape(*stack, *rows, q.shape[-2]), q)
    else:
        product = matmul(x.reshape(*stack, *rows, q.shape[-1]), q.mT)
        product = product.reshape(*stack, *rows, runs, q.shape[-2] // runs)[..., :length]
    order = [*batch, *own, *free]
    product = product.reshape([size_of[label] for label in order])
    return product.transpose([order.index(label) for label in labels])


def _in_the_way(view: View, merged: list[int], split: Collection[int] | None) -> int | None:
    """The first of the factors to be `merged`, if a later one may be split."""
    wide = [f for f in merged if view.sizes[f] > 1 and f not in view.grouped[1:]]
    if len(wide) < 2 or wide[0] in view.grouped:
        return None
    if split is None:
        return wide[0] if view.sizes[wide[0]] <= _MOST_KEPT_APART else None
    return wide[0] if any(factor in split for factor in wide[1:]) else None


def _matrices(view: View, batch: list[int], first: list[int], second: list[int]) -> QuantizedTensor:
    """The source as `[*batch, first, second]`, where the grouped factors end `first`."""
    q, skipped = view.source, view.grouped[1:]
    factors = [factor for factor in range(len(view.sizes)) if factor not in skipped]
    order = [factors.index(f) for f in (*batch, *first, *second) if f not in skipped]
    words = q.words.transpose(order).shape
    columns = len(order) - len(second)

    def arrange(leaf: jax.Array) -> jax.Array:
        leaf = leaf.transpose(order)
        after = words[columns:] if math.prod(leaf.shape[columns:]) > 1 else leaf.shape[columns:]
        leaf = jnp.broadcast_to(leaf, (*words[: columns - 1], leaf.shape[columns - 1], *after))
        return lax.reshape(leaf, (*leaf.shape[:columns], math.prod(after)))

    arranged = jax.tree.map(arrange, q)
    arranged = dataclasses.replace(arranged, layout=dataclasses.replace(q.layout, axis=-2))
    return join_groups(arranged, len(first) - len(view.grouped))
