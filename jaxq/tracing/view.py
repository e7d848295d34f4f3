"""A weight as a traced function sees it after transposes, reshapes and slices.

The stored axes are split into factors, and each axis of the view is a list of those. A transpose
or a merge only rewrites the lists. The grouped axis is split for real only when it must be, so a
product can reshape the activations instead.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.support.sharding import leaf_specs, shard_count
from jaxq.tensors.dequantization import dequantize
from jaxq.tensors.regrouping import cut_groups, split_groups, with_border
from jaxq.tensors.tensor import QuantizedTensor, per_column
from jaxq.tracing.weights import Adapted, Weight, formed_update


class NoRuleError(Exception):
    """The operation cannot be done on packed codes. The message, if any, says why.

    With a `culprit`, it can be done once that operand alone is floats.
    """

    def __init__(self, why: str = "", culprit: Any = None) -> None:
        super().__init__(why)
        self.culprit = culprit


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """Some of a weight, in some shape.

    Attributes:
        source: A tensor in its stored orientation, or floats whose use is being watched.
        update: The two parts of a low-rank update, with the source's axes after their first.
        axes: The factors that make up each axis, outermost first.
        origins: The weight's own axis that each factor came from.
        inner: The sizes of the grouped axis's factors, but for the first.
        is_rows: Whether this is a slice of a matrix's rows, which may become activations.
        is_zero: Whether this stands for a weight's tangent, which is zero.
    """

    source: Any
    update: tuple[jax.Array, jax.Array] | None
    path: str
    dtype: np.dtype[Any]
    axes: tuple[tuple[int, ...], ...]
    origins: tuple[int, ...]
    inner: tuple[int, ...] = ()
    is_rows: bool = False
    is_zero: bool = False

    @classmethod
    def of(cls, weight: Weight, path: str) -> "View":
        source = weight.base if isinstance(weight, Adapted) else weight
        update = (weight.a, weight.b) if isinstance(weight, Adapted) else None
        order = list(range(source.ndim))
        if isinstance(source, QuantizedTensor):
            if source.layout.swapped:
                order[-2:] = order[-1], order[-2]
                update = jax.tree.map(source.layout.swap, update)
            source = per_column(source)
            unswapped = dataclasses.replace(source.layout, swapped=False)
            source = dataclasses.replace(source, layout=unswapped)
        return cls(source, update, path, source.dtype, tuple((i,) for i in order), tuple(order))

    @property
    def is_packed(self) -> bool:
        return isinstance(self.source, QuantizedTensor)

    @property
    def grouped(self) -> range:
        """The factors of the grouped axis."""
        if not self.is_packed:
            return range(0)
        first = self.source.ndim + self.source.layout.axis
        return range(first, first + len(self.inner) + 1)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The size of each factor."""
        sizes = list(self.source.shape)
        if self.inner:
            first = self.grouped[0]
            sizes[first : first + 1] = sizes[first] // math.prod(self.inner), *self.inner
        return tuple(sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = self.sizes
        return tuple(math.prod(sizes[factor] for factor in axis) for axis in self.axes)

    def floats(self) -> jax.Array:
        values = dequantize(self.source, jnp.float32) if self.is_packed else self.source
        if self.is_zero:
            values = jnp.zeros_like(values)
        elif self.update is not None:
            values += formed_update(*self.update)
        return self._arranged(values)

    def update_floats(self) -> jax.Array | None:
        """What the low-rank update adds to `floats`."""
        return self.update and self._arranged(formed_update(*self.update))

    def _arranged(self, values: jax.Array) -> jax.Array:
        order = list(itertools.chain(*self.axes))
        return values.reshape(self.sizes).transpose(order).reshape(self.shape).astype(self.dtype)

    def weight(self) -> QuantizedTensor:
        """The view as a tensor of its own."""
        # Picking a layer of a stack leaves a factor of size 1.
        merged = {factor for axis in self.axes if len(axis) > 1 for factor in axis}
        spare = [f for f in range(self.grouped[0]) if f in merged and self.sizes[f] == 1]
        kept = [factor for factor in range(len(self.sizes)) if factor not in spare]
        axes = [[kept.index(factor) for factor in axis if factor in kept] for axis in self.axes]
        if self.update or self.inner or self.is_zero or any(len(axis) != 1 for axis in axes):
            raise NoRuleError
        source = jax.tree.map(lambda x: lax.squeeze(x, spare), self.source)
        transposed = source.transpose([factor for (factor,) in axes])
        return dataclasses.replace(transposed, dtype=self.dtype)

    def transpose(self, order: Sequence[int]) -> "View":
        return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshape(self, shape: Sequence[int]) -> "View":
        if not shape or 0 in shape:
            raise NoRuleError
        view = dataclasses.replace(self, axes=(tuple(itertools.chain(*self.axes)),))
        axes, taken = [], 0
        for wanted in shape:
            first = taken
            while wanted > 1:
                factor = view.axes[0][taken]
                size = view.sizes[factor]
                if wanted % size and size % wanted:
                    raise NoRuleError(f"its axes {self.shape} do not line up with {tuple(shape)}")
                if size > wanted:
                    view, size = view._split(factor, wanted), wanted
                taken, wanted = taken + 1, wanted // size
            axes.append(slice(first, taken))
        axes[-1] = slice(axes[-1].start, None)  # Any factors that are left have size 1.
        return dataclasses.replace(view, axes=tuple(view.axes[0][axis] for axis in axes))

    def slice(self, axis: int, start: int | jax.Array, size: int, stride: int = 1) -> "View":
        """`size` entries of `axis`. A traced `start` is clamped, as in `lax.dynamic_slice`."""
        if size == self.shape[axis]:
            return self
        view, factor, each = self._outermost(axis)
        static = isinstance(start, int)
        if size == 0 or (each > 1 and (not static or stride > 1 or start % each or size % each)):
            raise NoRuleError("the slice cuts across axes that were merged")
        start, size, stored = start // each, size // each, view.stored_axis(factor)

        def cut(x: jax.Array) -> jax.Array:
            if x.shape[stored] == 1:
                return x
            if isinstance(start, int):
                return lax.slice_in_dim(x, start, start + (size - 1) * stride + 1, stride, stored)
            return lax.dynamic_slice_in_dim(x, start, size, stored, allow_negative_indices=False)

        if factor not in view.grouped:
            source = jax.tree.map(cut, view.source)
        elif isinstance(start, int) and stride == 1:
            source = cut_groups(view.source, start, start + size)
        else:
            raise NoRuleError("its groups run along the sliced axis; quantize it along another")
        is_rows = self.is_rows or (axis == 0 and len(self.axes) == 2)
        update = jax.tree.map(cut, view.update)
        return dataclasses.replace(view, source=source, update=update, is_rows=is_rows)

    def take(self, axis: int, indices: jax.Array, mode: str) -> "View":
        """The entries of `axis` at a vector of `indices`."""
        view, stored = self._whole_factor(axis)

        def pick(x: jax.Array) -> jax.Array:
            full = jnp.broadcast_to(x, with_size(x.shape, stored, self.shape[axis]))
            return jnp.take(full, indices, stored, mode=mode)

        return view._map(pick)

    def stacked(self) -> "View":
        """One entry of the first axis, but with leaves that hold all entries, as `scan` takes."""
        view, stored = self._whole_factor(0)
        entry = view.slice(0, 0, 1).reshape(self.shape[1:])

        def lift(x: jax.Array) -> jax.Array:
            full = jnp.broadcast_to(x, with_size(x.shape, stored, self.shape[0]))
            return jnp.expand_dims(jnp.moveaxis(full, stored, 0), stored)

        leaves = map(lift, jax.tree.leaves(view))
        return jax.tree.unflatten(
            jax.tree.structure(dataclasses.replace(entry, is_rows=False)), leaves
        )

    def unstacked(self) -> "View":
        """Undo `stacked`, for leaves that `scan` has given a first axis."""
        update = jax.tree.map(lambda x: jnp.moveaxis(x, 0, 1), self.update)
        axes = ((0,), *(tuple(factor + 1 for factor in axis) for axis in self.axes))
        return dataclasses.replace(self, update=update, axes=axes, origins=(0, *self.origins))

    def flip(self, axes: Sequence[int]) -> "View":
        factors = [f for axis in axes for f in self.axes[axis] if self.sizes[f] > 1]
        if any(factor in self.grouped for factor in factors):
            raise NoRuleError("its groups run along the reversed axis; quantize it along another")
        return self._map(lambda x: jnp.flip(x, [self.stored_axis(factor) for factor in factors]))

    def gathered(self, axis: int, gather: Callable[..., jax.Array]) -> "View":
        """All shards of `axis` in a row, given a `gather(x, axis=)` that does so for an array."""
        view = self._with_unit_factor(axis)
        return view._map(lambda x: gather(x, axis=x.ndim + view.stored_axis(0)))

    def sharded(self, mesh: Any, spec: Sequence[Any]) -> tuple["View", Any]:
        """A view that can be cut as `spec` says, and its leaves' `PartitionSpec`s."""
        view, names = self, {}
        for axis, count in enumerate(shard_count(mesh, axes) for axes in spec):
            if count > 1:
                view, factor, _ = view._outermost(axis)
                if view.sizes[factor] % count:
                    raise NoRuleError("a shard would cut across axes that were merged")
                names[factor] = spec[axis]
                if factor in view.grouped:
                    source = with_border(view.source, view.sizes[factor] // count)
                    view = dataclasses.replace(view, source=source)
        stored = {view.stored_axis(factor): name for factor, name in names.items()}
        return view, leaf_specs(view, [stored.get(axis) for axis in range(-view.source.ndim, 0)])

    def regrouped(self, first: int) -> "View":
        """The view with the grouped factors before `first` as stored axes of their own."""
        sizes, start = self.sizes, self.grouped[0]
        if first == start:
            return self
        outer, axis = sizes[start:first], self.source.layout.axis
        rest = math.prod(sizes[first : self.grouped[-1] + 1])
        update = jax.tree.map(lambda x: _split_axis(x, axis, (*outer, rest)), self.update)
        inner = self.inner[first - start :]
        return dataclasses.replace(
            self, source=split_groups(self.source, outer), update=update, inner=inner
        )

    def _outermost(self, axis: int) -> tuple["View", int, int]:
        """Make the outermost factor of `axis` a stored axis. Also gives the entries inside it."""
        sizes = self.sizes
        factor = next((f for f in self.axes[axis] if sizes[f] > 1), None)
        if factor is None:
            raise NoRuleError
        view = self.regrouped(min(factor + 1, self.grouped[-1])) if factor in self.grouped else self
        return view, factor, self.shape[axis] // sizes[factor]

    def _whole_factor(self, axis: int) -> tuple["View", int]:
        """Make `axis` one stored axis that is not the grouped one."""
        view = self if self.shape[axis] > 1 else self._with_unit_factor(axis)
        view, factor, each = view._outermost(axis) if self.shape[axis] > 1 else (view, 0, 1)
        if factor in view.grouped:
            raise NoRuleError("its groups run along the indexed axis; quantize it along another")
        if each > 1:
            raise NoRuleError("the indexed axis was merged from several")
        return view, view.stored_axis(factor)

    def _with_unit_factor(self, axis: int) -> "View":
        axes = [tuple(factor + 1 for factor in factors) for factors in self.axes]
        axes[axis] = (0, *axes[axis])
        origin = self.origins[self.axes[axis][0]] if self.axes[axis] else 0
        rank = self.source.ndim
        view = self._map(lambda x: jnp.expand_dims(x, -rank - 1))
        return dataclasses.replace(view, axes=tuple(axes), origins=(origin, *self.origins))

    def stored_axis(self, factor: int) -> int:
        """Counted from the end."""
        merged = len(self.inner) if self.inner and factor > self.grouped[0] else 0
        return factor - merged - self.source.ndim

    def _split(self, factor: int, outer: int) -> "View":
        """Split a factor in two."""
        sizes = list(self.sizes)
        sizes[factor : factor + 1] = outer, sizes[factor] // outer
        if factor in self.grouped:
            inner = tuple(sizes[self.grouped[0] + 1 : self.grouped[-1] + 2])
            view = dataclasses.replace(self, inner=inner)
        else:
            stored = self.stored_axis(factor)
            view = self._map(lambda x: _split_axis(x, stored, sizes[factor : factor + 2]))
            if self.is_packed and factor > self.grouped[0]:
                layout = dataclasses.replace(self.source.layout, axis=self.source.layout.axis - 1)
                source = dataclasses.replace(view.source, layout=layout)
                view = dataclasses.replace(view, source=source)

        def renumbered(old: int) -> tuple[int, ...]:
            return (old, old + 1) if old == factor else (old + (old > factor),)

        axes = tuple(tuple(itertools.chain(*map(renumbered, axis))) for axis in self.axes)
        origins = (*self.origins[: factor + 1], *self.origins[factor:])
        return dataclasses.replace(view, axes=axes, origins=origins)

    def _map(self, function: Callable[[jax.Array], jax.Array]) -> "View":
        return jax.tree.map(function, self)


_FIELDS = [field.name for field in dataclasses.fields(View)]
jax.tree_util.register_dataclass(View, data_fields=_FIELDS[:2], meta_fields=_FIELDS[2:])


def with_size(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis:][1:])


def _split_axis(x: jax.Array, axis: int, sizes: Sequence[int]) -> jax.Array:
    """Split an axis that has its full size, or else size 1."""
    sizes = sizes if x.shape[axis] > 1 else [1] * len(sizes)
    return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis:][1:])
