"""`QuantizedTensor`, and the views of its scales that kernels need.

The leaves have the tensor's rank, and are in the stored orientation (see `layout`). The parts
of `grid` have one shape: an entry per group along the packed axis, full size before that axis,
and full size or 1 after it. A group that could not be quantized under `jit` has a NaN scale;
all other codes and scales are finite.

`scaling` says how `grid` and `super_grid` store the scales. Read them with `plain_grid`.
Under a `basis`, codes and scales are those of the changed matrix (see `basis`).
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.codes.formats import BlockFormat, Format
from jaxq.codes.packing import fields_to_codes, repeat
from jaxq.codes.rounding import divide
from jaxq.tensors.basis import Basis
from jaxq.tensors.grid import Grid
from jaxq.tensors.layout import Layout
from jaxq.tensors.scaling import Scaling


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """An immutable array of packed codes, with a scale for each group of them.

    It stands for `scale * (code - zero_point) + offset`, where a float format's code means its
    value. Make one with `quantize` or `from_codes`.

    It is a pytree, and has the `shape`, `ndim`, `size` and `dtype` of the floats that it stands
    for. `x @ q` and `q @ x` multiply by it, and `q[rows]` gives entries of its first axis as
    floats. Other operators raise `TypeError`, so only `dequantize` rebuilds all of it.
    """

    words: jax.Array
    grid: Grid
    layout: Layout = dataclasses.field(metadata={"static": True})
    dtype: np.dtype[Any] = dataclasses.field(metadata={"static": True})
    super_grid: Grid | None = None
    scaling: Scaling = dataclasses.field(default=Scaling(), metadata={"static": True})
    basis: Basis | None = None

    # `dequantization` and `ops` supply these, as they are built on this module.
    __getitem__: ClassVar[Callable[[Any, Any], jax.Array]]
    __matmul__: ClassVar[Callable[[Any, Any], jax.Array]]
    __rmatmul__: ClassVar[Callable[[Any, Any], jax.Array]]
    # Makes `numpy_array @ q` defer to `__rmatmul__`.
    __array_ufunc__: ClassVar[None] = None

    def __post_init__(self) -> None:
        """Take on the length of a shard, if `shard_map` has cut the packed axis between groups."""
        layout, shape = self.layout, getattr(self.words, "shape", ())
        if len(shape) < -layout.axis or not isinstance(self.words, jax.Array):
            return
        groups, spare = divmod(shape[layout.axis], layout.group_words)
        if spare or not 0 < groups < layout.groups or layout.length % layout.group_size:
            return
        last = self.super_grid or self.grid
        if last.scale.shape[layout.axis :][:1] == (groups / self.scaling.run,):
            shorter = dataclasses.replace(layout, length=groups * layout.group_size)
            object.__setattr__(self, "layout", shorter)

    @property
    def format(self) -> Format | BlockFormat:
        """The format that the tensor was quantized to."""
        return self.scaling.block or self.layout.format

    @property
    def axis(self) -> int:
        """The axis that groups run along, counted from the end."""
        return self.layout.tensor_axis

    @property
    def group_size(self) -> int | tuple[int, int]:
        """A length along `axis`, or the shape of a 2-D block."""
        return self.scaling.group_size(self.layout)

    @property
    def super_group_size(self) -> int | None:
        """The length along `axis` that shares a `super_scale`."""
        return None if self.super_grid is None else self.scaling.run * self.layout.group_size

    @property
    def shape(self) -> tuple[int, ...]:
        self.check_leaves()
        shape = list(self.words.shape)
        shape[self.layout.axis] = self.layout.length
        return tuple(shape[axis] for axis in stored_order(len(shape), self.layout))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory held by codes, scales and zero points."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def codes(self) -> jax.Array:
        """The unpacked codes, as int8 if signed or uint8. A float's code is its bit pattern."""
        self.check_leaves()
        return _codes(self)

    @property
    def scale(self) -> jax.Array:
        """The scales, with an entry per group. Those stored in a small format come as float32."""
        return self.layout.swap(self._float_grid.scale)

    @property
    def offset(self) -> jax.Array | None:
        """What an asymmetric fit adds to `scale * code`, in the shape of `scale`."""
        return self._oriented(self._float_grid.offset)

    @property
    def zero_point(self) -> jax.Array | None:
        """The code that means zero, or None if that is code 0. A fitted one is a real number."""
        scale, _, offset = self._float_grid
        if offset is not None:
            return self._oriented(-divide(offset.astype(jnp.float32), scale.astype(jnp.float32)))
        return self._oriented(self.grid.zero_point)

    @property
    def scale_format(self) -> Format | None:
        """The small format that scales are stored in, if any."""
        return self.scaling.format

    @property
    def scale_codes(self) -> jax.Array | None:
        """The scales as codes of `scale_format`."""
        return self._oriented(self.scaling.codes(self.grid, self.super_grid)[0])

    @property
    def offset_codes(self) -> jax.Array | None:
        """The offsets as codes of `scale_format`."""
        return self._oriented(self.scaling.codes(self.grid, self.super_grid)[1])

    @property
    def super_scale(self) -> jax.Array | None:
        """What multiplies the values of `scale_codes`, with an entry per super group."""
        return self._oriented(self.super_grid.scale if self.super_grid else None)

    @property
    def super_offset(self) -> jax.Array | None:
        """What multiplies `offset_codes`, with an entry per super group."""
        return self._oriented(self.super_grid.offset if self.super_grid else None)

    @property
    def order(self) -> jax.Array | None:
        """Which index of `axis` each position of `codes` holds, as a vector for a matrix."""
        if self.basis is None or self.basis.order is None:
            return None
        order = self.basis.order
        return order.squeeze([i for i in range(self.layout.axis + 1, 0) if order.shape[i] == 1])

    @property
    def _float_grid(self) -> Grid:
        return self.grid if self.scaling.format is None else plain_grid(self)

    def _oriented(self, part: jax.Array | None) -> jax.Array | None:
        return None if part is None else self.layout.swap(part)

    @property
    def T(self) -> "QuantizedTensor":
        """The tensor with its axes reversed. For a matrix this moves no data."""
        return self.transpose(range(self.ndim)[::-1])

    @property
    def mT(self) -> "QuantizedTensor":
        """The tensor with its last two axes swapped."""
        return self.transpose([*range(self.ndim - 2), -1, -2])

    def transpose(self, axes: Sequence[int]) -> "QuantizedTensor":
        """Permute the axes, as `jnp.transpose` does. Codes and scales stay as they are."""
        shape = self.shape
        rank = len(shape)
        order = [axis + rank if axis < 0 else axis for axis in axes]
        if sorted(order) != list(range(rank)):
            raise ValueError(f"axes={tuple(axes)} must name each axis of shape {shape} once")
        axis = order.index(self.axis + rank) - rank
        swapped = axis == -1 and rank > 1
        layout = dataclasses.replace(self.layout, axis=axis - swapped, swapped=swapped)
        stored = stored_order(rank, self.layout)
        moves = [stored[order[axis]] for axis in stored_order(rank, layout)]
        # A 2-D block can only lie across the last two axes.
        moved = self if moves[-2:] == [rank - 2, rank - 1] else per_column(self)
        if moves != list(range(rank)):
            moved = jax.tree.map(lambda leaf: leaf.transpose(moves), moved)
            moved = jax.tree.map(lambda leaf: spread(leaf, moved.words.shape, layout.axis), moved)
        return dataclasses.replace(moved, layout=layout)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        try:
            shape, nbytes = self.shape, self.nbytes
        except (AttributeError, TypeError, ValueError):  # Leaves may be shardings, masks or None.
            return f"QuantizedTensor({self.format.name}, leaves={jax.tree.leaves(self)})"
        group: object = self.group_size
        if self.layout.groups == 1 and self.scaling.columns is None:
            shared = self.grid.scale.size < self.size // self.layout.group_size
            group = "tensor" if shared else "channel"
        return (
            f"QuantizedTensor({self.format.name}, shape={shape}, dtype={self.dtype}, "
            f"axis={self.axis}, group_size={group!r}, nbytes={nbytes})"
        )

    def check_leaves(self) -> None:
        """Raise if a transformation has left leaves that no longer make a tensor."""
        layout, words, scales = self.layout, self.words, self.grid.scale
        if words.dtype != np.dtype(f"uint{layout.word_bits}"):
            raise TypeError(
                f"a QuantizedTensor's packed words were cast to {words.dtype}; to map over a tree "
                "that holds one, pass is_leaf=lambda x: isinstance(x, jaxq.QuantizedTensor)"
            )
        if not (
            len(words.shape) == len(scales.shape) >= -layout.axis
            and words.shape[layout.axis] == layout.groups * layout.group_words
            and scales.shape[layout.axis] == layout.groups
            and self.scaling.fits(words.shape, scales.shape)
            and (self.basis is None or self.basis.fits(words.shape, layout.length, layout.axis))
        ):
            raise ValueError(
                f"a QuantizedTensor's words {words.shape} and scales {scales.shape} no longer fit "
                f"its packed axis {layout.axis} of length {layout.length}; map, scan or stack only "
                "over axes before that one, and split it only between groups"
            )

    def _unsupported(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "a QuantizedTensor supports @, transposes and q[rows]; for any other operation, "
            "run the function through jaxq.wrap, or call jaxq.dequantize(q) to get floats first"
        )

    __array__ = __iter__ = __neg__ = __pos__ = __abs__ = __setitem__ = _unsupported
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _unsupported
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rpow__ = _unsupported
    __lt__ = __le__ = __gt__ = __ge__ = astype = reshape = sum = mean = min = max = _unsupported


def is_tensor(leaf: object) -> bool:
    return isinstance(leaf, QuantizedTensor)


def per_column(q: QuantizedTensor) -> QuantizedTensor:
    """`q` with the scales of any 2-D blocks repeated, so that it can be cut into columns."""
    if q.scaling.columns is None:
        return q
    grid, super_grid = q.scaling.repeat_columns((q.grid, q.super_grid), q.words.shape, -1)
    scaling = dataclasses.replace(q.scaling, columns=None, spare_columns=0)
    return dataclasses.replace(q, grid=grid, super_grid=super_grid, scaling=scaling)


def plain_grid(q: QuantizedTensor) -> Grid:
    """`q`'s grid in float32, in the stored orientation: `[..., groups, N or 1]` for a matrix.

    XLA can fuse this into a loop. `q` may be cut along its columns, after `per_column`.
    """
    return q.scaling.widen(q.grid, q.super_grid, q.layout.axis)


def grid_of_each_value(q: QuantizedTensor) -> Grid:
    """`q`'s grid in float32, with parts that broadcast to its shape."""
    layout = q.layout

    def expand(part: jax.Array) -> jax.Array:
        return layout.swap(repeat(part, layout.group_size, layout.length, layout.axis))

    return jax.tree.map(expand, plain_grid(per_column(q)))


def spread(leaf: jax.Array, words_shape: tuple[int, ...], axis: int) -> jax.Array:
    """Give a shared scale full size before the packed axis, where `vmap` and `scan` need it."""
    return jnp.broadcast_to(leaf, (*words_shape[:axis], *leaf.shape[axis:]))


def stored_order(rank: int, layout: Layout) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2] if layout.swapped else list(range(rank))


@jax.jit
def _codes(q: QuantizedTensor) -> jax.Array:
    layout = q.layout
    return layout.merge(fields_to_codes(layout.unpack_oriented(q.words), layout.format), q.axis)
