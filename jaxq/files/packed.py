"""From codes that a file packs its own way to a `QuantizedTensor`.

`from_codes` would do, but it holds a byte for each code, to check what cannot be out of range here.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.codes import minifloat
from jaxq.codes.formats import FloatFormat, FormatLike, SignFormat, TableFormat
from jaxq.codes.packing import codes_to_fields, regroup, unpack
from jaxq.files.arrays import Array
from jaxq.files.problems import NOT_FINITE
from jaxq.files.strips import by_strips
from jaxq.quantization.assembly import assemble
from jaxq.quantization.given import given_grid, given_super_grid
from jaxq.quantization.planning import GroupSize, Plan, make_plan
from jaxq.tensors.basis import Basis
from jaxq.tensors.grid import Grid
from jaxq.tensors.layout import Layout
from jaxq.tensors.tensor import QuantizedTensor

Shape = tuple[int, ...]
# From a file's array, the bits of a code and the tensor's shape, to int32 fields of that shape.
Unpacker = Callable[[jax.Array, int, Shape], jax.Array]


def in_rows(data: jax.Array, bits: int, shape: Shape) -> jax.Array:
    """A bit stream along each row, or over the whole tensor if `data` is flat.

    Unsigned `data` holds offset binary, and signed `data` two's complement.
    """
    count = shape[-1] if data.ndim == len(shape) else math.prod(shape)
    unsigned = data.view(f"uint{8 * data.itemsize}")
    fields = regroup(unsigned, 8 * data.itemsize, bits, count, -1).reshape(shape)
    return fields if data.dtype == unsigned.dtype else fields ^ 1 << bits - 1


def from_packed(
    data: Array,
    shape: Shape,
    format: FormatLike,
    group_size: GroupSize,
    scale: Any,
    *,
    unpack: Unpacker = in_rows,
    axis: int = -1,
    zero_point: Any = None,
    offset: Any = None,
    super_scale: Any = None,
    group_of: Array | None = None,
) -> QuantizedTensor:
    """`from_codes` for codes that are still packed. The caller has checked the size of `data`.

    Args:
        group_of: For a matrix, the group of each index along `axis`, as in GPTQ's `g_idx`.
    """
    given = scale, zero_point, offset
    plan = make_plan(shape, format, axis, group_size, None, None, given, super_scale)
    order = None if group_of is None else _order(group_of, plan.layout)
    data = _in_words(data, shape, plan.layout.format.bits)
    words = read_words(data, shape, plan.layout, unpack, order)
    q, finite = _without_words(words.shape, shape, plan, given, (super_scale, None))
    if not finite:
        raise ValueError(NOT_FINITE)
    basis = None if order is None else Basis(plan.layout.length, jnp.asarray(order[:, None]))
    return dataclasses.replace(q, words=words, basis=basis)


def read_words(
    data: Array, shape: Shape, layout: Layout, unpack: Unpacker, order: Array | None = None
) -> jax.Array:
    """The words of `layout` for the codes that `unpack` finds in `data`."""
    axis = layout.column_axis

    def convert(strip: Array, columns: int) -> jax.Array:
        own = (*shape[:axis], columns, *shape[axis:][1:])
        words, valid = _repacked(strip, order, unpack, own, layout)
        if not valid:
            raise ValueError(NOT_FINITE)
        return words

    if not data.ndim == len(shape) > 1:
        return convert(data, shape[axis])
    return by_strips(convert, data, axis, shape[axis])


def small_codes(words: Array, bits: int, length: int) -> Array:
    """The unsigned codes of a bit stream along each row of a small array, such as zero points."""
    return np.asarray(unpack(np.ascontiguousarray(words).view(np.uint8), f"uint{bits}", length))


def with_scales(
    words: Any, shape: Shape, plan: Plan, given: tuple[Any, ...], above: tuple[Any, Any]
) -> tuple[QuantizedTensor, jax.Array]:
    """Under `jit`, the tensor and whether its scales are finite.

    Args:
        given: The scale, the zero point and the offset.
        above: The scale and the offset of any second level.
    """
    grid, super_grid = Grid(*given_grid(shape, plan, *given)), None
    if plan.two_level:
        scale, offset = given_super_grid(shape, plan, *above)
        super_grid = Grid(scale, None, offset)
    usable = jnp.ones([1] * len(shape), bool)
    return assemble(words, grid, super_grid, usable, plan, np.dtype(np.float32))


def to_words(fields: jax.Array, layout: Layout) -> tuple[jax.Array, Any]:
    """Pack fields that lie in the tensor's orientation, and say whether each is a number."""
    format = layout.format
    valid: Any = True
    if isinstance(format, FloatFormat) and format.specials != "none":
        valid = jnp.isfinite(minifloat.to_values(fields, format)).all()
    elif isinstance(format, TableFormat) and len(format.values) < 1 << format.bits:
        valid = (fields < len(format.values)).all()
    elif isinstance(format, SignFormat) and format.zero:
        valid = (fields < 3).all()
    zero = codes_to_fields(0, format)  # Padding is code 0, as `quantize` leaves it.
    return layout.pack(layout.split(fields - zero, layout.tensor_axis) + zero), valid


def _in_words(data: Array, shape: Shape, bits: int) -> Array:
    """Bytes as rows of 32-bit words where they can be, which XLA takes apart twice as fast."""
    if data.ndim == 1 < len(shape) and shape[-1] * bits % 8 == 0:
        data = data.reshape(*shape[:-1], shape[-1] * bits // 8)
    if data.itemsize == 1 and bits in (2, 4) and data.shape[-1] % 4 == 0:
        return data.view(f"{data.dtype.kind}4")
    return data


def _order(group_of: Array, layout: Layout) -> Array | None:
    """The indices that bring each group's members together, unless they already are."""
    in_order = np.arange(layout.length) // layout.group_size
    if np.array_equal(group_of, in_order):
        return None
    order = np.argsort(group_of, kind="stable")
    if not np.array_equal(group_of[order], in_order):
        raise ValueError(
            f"its g_idx runs from {group_of.min()} to {group_of.max()}, but must put "
            f"{layout.group_size} inputs in each group from 0 to {layout.groups - 1}; use the "
            "config that was saved with these weights"
        )
    return order.astype(np.int32)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _repacked(
    data: jax.Array, order: jax.Array | None, unpack: Unpacker, shape: Shape, layout: Layout
) -> tuple[jax.Array, Any]:
    fields = unpack(data, layout.format.bits, shape)
    if order is not None:
        fields = fields.take(order, layout.tensor_axis, mode="clip")
    return to_words(fields, layout)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _without_words(stored: Shape, *arguments: Any) -> tuple[QuantizedTensor, jax.Array]:
    """`with_scales` for words of the `stored` shape. Passing them through would copy them."""
    q, finite = with_scales(jax.ShapeDtypeStruct(stored, np.uint16), *arguments)
    return jax.tree.map(lambda leaf: None if leaf is q.words else leaf, q), finite
