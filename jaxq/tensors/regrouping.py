"""Cutting and joining a tensor's grouped axis. No code changes its value or its word."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.codes.packing import repeat, resize
from jaxq.tensors.tensor import QuantizedTensor

_BLOCK = 32


class SplitGroupError(ValueError):
    """A cut would fall inside a group."""


def with_border(q: QuantizedTensor, border: int) -> QuantizedTensor:
    """`q`, with a group and a run of second-level scales starting at each multiple of `border`.

    Long groups are restated as shorter ones with equal scales, which works at whole blocks.
    """
    _refuse_basis(q)
    layout = q.layout
    if border % layout.group_size:
        size = border if layout.groups == 1 else math.gcd(border, layout.group_size)
        if size % _BLOCK or layout.block_size != _BLOCK:
            raise SplitGroupError(
                f"a cut after {border} values would split a group of {layout.group_size}; "
                f"quantize it with a group_size that divides {border}"
            )
        shorter = dataclasses.replace(layout, group_size=size)
        times = -(-layout.group_size // size)
        q = dataclasses.replace(
            q,
            words=resize(q.words, shorter.groups * shorter.group_words, layout.axis),
            grid=jax.tree.map(lambda a: _repeated(a, times, shorter.groups, layout.axis), q.grid),
            layout=shorter,
            scaling=dataclasses.replace(
                q.scaling, run=q.scaling.run * times if q.super_grid else 1
            ),
        )
    if border // q.layout.group_size % q.scaling.run == 0:
        return q
    run, groups = q.scaling.run, q.layout.groups
    return dataclasses.replace(
        q,
        super_grid=jax.tree.map(lambda a: _repeated(a, run, groups, layout.axis), q.super_grid),
        scaling=dataclasses.replace(q.scaling, run=1),
    )


def cut_groups(q: QuantizedTensor, start: int, stop: int) -> QuantizedTensor:
    """Entries `start` to `stop` of the grouped axis."""
    _refuse_basis(q)
    q = with_border(q, start) if start else q
    layout, run = dataclasses.replace(q.layout, length=stop - start), q.scaling.run
    first = start // layout.group_size

    def cut(parts: Any, first: int, count: int) -> Any:
        return jax.tree.map(
            lambda a: lax.slice_in_dim(a, first, first + count, axis=layout.axis), parts
        )

    words = cut(q.words, first * layout.group_words, layout.groups * layout.group_words)
    grid, above = (
        cut(q.grid, first, layout.groups),
        cut(q.super_grid, first // run, -(-layout.groups // run)),
    )
    return dataclasses.replace(q, words=words, grid=grid, super_grid=above, layout=layout)


def split_groups(q: QuantizedTensor, outer: Sequence[int]) -> QuantizedTensor:
    """Split axes of sizes `outer` off the front of the grouped axis."""
    inner, axis = q.layout.length // math.prod(outer), q.layout.axis
    q = with_border(q, inner)
    split = jax.tree.map(lambda a: a.reshape(*a.shape[:axis], *outer, -1, *a.shape[axis:][1:]), q)
    return dataclasses.replace(split, layout=dataclasses.replace(q.layout, length=inner))


def join_groups(q: QuantizedTensor, count: int) -> QuantizedTensor:
    """Merge the grouped axis with `count` axes before it. Its last group is padded to be whole."""
    axis = q.words.ndim + q.layout.axis
    outer, whole = math.prod(q.words.shape[axis - count : axis]), q.layout.length
    if outer > 1:
        whole = q.layout.groups * q.layout.group_size
        q = with_border(q, whole)
    joined = jax.tree.map(lambda a: lax.collapse(a, axis - count, axis + 1), q)
    return dataclasses.replace(joined, layout=dataclasses.replace(q.layout, length=outer * whole))


def _refuse_basis(q: QuantizedTensor) -> None:
    if q.basis is not None:
        raise SplitGroupError(
            "its grouped axis is stored reordered, scaled or rotated, and cannot be cut or joined; "
            "split another axis, or quantize it with method='gptq'"
        )


def _repeated(part: jax.Array, times: int, size: int, axis: int) -> jax.Array:
    shape = list(part.shape)
    shape[axis] = size
    return jnp.broadcast_to(repeat(part, times, size, axis), shape)
