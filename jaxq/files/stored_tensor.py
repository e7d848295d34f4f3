"""A `QuantizedTensor` as plain arrays and JSON, in a layout that no kernel depends on.

docs/files.md defines that layout. Whatever is written here must be read by every later version.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.codes import checks
from jaxq.codes.formats import BlockFormat, FloatFormat, IntFormat, SignFormat, TableFormat
from jaxq.codes.packing import regroup
from jaxq.files.arrays import Array
from jaxq.files.packed import Unpacker, read_words
from jaxq.tensors.basis import LARGEST_ROTATION, Basis
from jaxq.tensors.grid import Grid
from jaxq.tensors.layout import Layout
from jaxq.tensors.scaling import Scaling
from jaxq.tensors.tensor import QuantizedTensor

_KINDS: dict[str, Any] = {
    "int": IntFormat,
    "sign": SignFormat,
    "float": FloatFormat,
    "table": TableFormat,
    "block": BlockFormat,
}
_PARTS = ("scale", "zero_point", "offset", "super_scale", "super_offset")
_BASIS_PARTS = {
    "order": "order",
    "position_scale": "scale",
    "outliers": "outliers",
    "outlier_rows": "outlier_rows",
}
# A tensor that was cut from another may keep a group longer than itself.
_LONGEST_EXCESS = 1 << 16


def to_stored(q: QuantizedTensor) -> tuple[dict[str, Any], dict[str, jax.Array]]:
    """The description, and the arrays by the last part of their names."""
    layout, scaling, grid, above = q.layout, q.scaling, q.grid, q.super_grid
    scale, offset = scaling.codes(grid, above)
    if scale is not None:
        grid = grid._replace(scale=scale, offset=offset)
    parts = (*grid, *((above.scale, above.offset) if above else (None, None)))
    arrays = {name: part for name, part in zip(_PARTS, parts, strict=True) if part is not None}
    description = {
        "shape": q.shape,
        "dtype": q.dtype.name,
        "format": _describe(q.format),
        "axis": q.axis,
        "transposed": layout.swapped,
        "group_size": layout.group_size,
        "block_columns": scaling.columns,
        "scale_format": _describe(scaling.format),
        "groups_per_super_scale": scaling.run,
    }
    if q.basis is not None:
        description["rotation"] = q.basis.rotation
        changes = {name: getattr(q.basis, field) for name, field in _BASIS_PARTS.items()}
        arrays |= {name: part for name, part in changes.items() if part is not None}
    return description, {"codes": _to_stream(q.words, layout), **arrays}


def from_stored(fields: dict[str, Any], arrays: dict[str, Any]) -> QuantizedTensor:
    """Undo `to_stored`. Sizes are checked against the arrays before anything is made from them."""
    format, shape = _format(fields["format"]), [_count(size, 0) for size in fields["shape"]]
    block = format if isinstance(format, BlockFormat) else None
    axis, swapped = -_count(-fields["axis"]), fields["transposed"]
    length, group_size = shape[axis], _count(fields["group_size"])
    if swapped is not False and not (swapped is True and axis == -1):
        raise ValueError(f"transposed={swapped!r} does not go with axis={axis}; save it again")
    if group_size > length + _LONGEST_EXCESS:
        raise ValueError(
            f"group_size={group_size} is far beyond its length of {length}; save it again"
        )
    if swapped:
        shape[-2:] = shape[-1], shape[-2]
    layout = Layout(block.element if block else format, length, group_size, axis - swapped, swapped)
    columns = None if fields["block_columns"] is None else _count(fields["block_columns"])
    run = _count(fields["groups_per_super_scale"])
    scale_format = None if fields["scale_format"] is None else _format(fields["scale_format"])
    scaling = Scaling(scale_format, run, columns, shape[-1] % columns if columns else 0, block)
    basis = None
    if "rotation" in fields:
        changes = {field: jax.device_put(arrays.get(name)) for name, field in _BASIS_PARTS.items()}
        arrays = {name: array for name, array in arrays.items() if name not in _BASIS_PARTS}
        basis = Basis(length, rotation=_count(fields["rotation"]), **changes)
        _check_basis(basis, shape, layout)
    _check_arrays(arrays, shape, layout, scaling)

    codes, parts = arrays["codes"], jax.device_put([arrays.get(name) for name in _PARTS])
    scale, zero_point, offset, super_scale, super_offset = parts
    grid = Grid(scale, zero_point, offset)
    if isinstance(scale_format, IntFormat):
        grid = scaling.store(grid)
    above = None if super_scale is None else Grid(super_scale, None, super_offset)
    words = _from_stream(codes.view(np.uint8), tuple(shape), layout)
    dtype = checks.float_dtype(named_dtype(fields["dtype"]), "dtype")
    return QuantizedTensor(words, grid, layout, dtype, above, scaling, basis)


def named_dtype(name: str) -> np.dtype[Any]:
    dtype = np.dtype(name) if name.isidentifier() else None
    if dtype is None or not (jnp.issubdtype(dtype, jnp.number) or dtype.kind == "b"):
        raise ValueError(f"dtype {name!r} is not a type of number; save it again")
    return dtype


def _check_arrays(
    arrays: dict[str, Array], shape: list[int], layout: Layout, scaling: Scaling
) -> None:
    axis = len(shape) + layout.axis
    two_level, coded = "super_scale" in arrays, scaling.format is not None
    together = (
        {"codes", "scale"} <= arrays.keys() <= {"codes", *_PARTS}
        and not {"zero_point", "offset"} <= arrays.keys()
        and ("super_offset" in arrays) == (two_level and "offset" in arrays)
        and (isinstance(scaling.format, IntFormat | FloatFormat) if two_level or coded else True)
        and (two_level or not isinstance(scaling.format, IntFormat))
    )
    if not together:
        raise ValueError(f"its parts {', '.join(arrays)} do not make a tensor; save it again")

    for name, array in arrays.items():
        full = list(shape)
        if name == "codes":
            full[axis] = -(-layout.length * layout.format.bits // 8)
        else:
            full[axis] = -(-layout.groups // (scaling.run if name.startswith("super") else 1))
            full[-1] = -(-full[-1] // scaling.columns) if scaling.columns else full[-1]
        # Scales may be shared along the axes after the grouped one.
        fits = array.ndim == len(full) and all(
            size == wanted or (size == 1 and index > axis and name != "codes")
            for index, (size, wanted) in enumerate(zip(array.shape, full, strict=True))
        )
        is_code = name == "codes" or (coded and name in ("scale", "offset"))
        kind = jnp.integer if is_code else jnp.number if name == "zero_point" else jnp.floating
        if not (
            fits and jnp.issubdtype(array.dtype, kind) and (array.itemsize == 1 or not is_code)
        ):
            raise ValueError(
                f"its {name} are {array.dtype}{list(array.shape)}, where its description calls "
                f"for {full}; save it again"
            )


def _check_basis(basis: Basis, shape: list[int], layout: Layout) -> None:
    size, length = basis.rotation, layout.length
    indices = jax.tree.leaves((basis.order, basis.outliers))
    floats = jax.tree.leaves((basis.scale, basis.outlier_rows))
    if not (
        basis.fits(tuple(shape), length, layout.axis)
        and (size <= LARGEST_ROTATION and size & size - 1 == 0 and length % size == 0)
        and all(a.dtype == np.int32 and np.isin(a, np.arange(length)).all() for a in indices)
        and all(jnp.issubdtype(a.dtype, jnp.floating) and np.isfinite(a).all() for a in floats)
    ):
        raise ValueError(
            f"its rotation, or its {' or '.join(_BASIS_PARTS)}, is invalid; save it again"
        )


def _count(value: Any, least: int = 1) -> int:
    if type(value) is not int or not least <= value < 1 << 62:
        raise ValueError(f"{value!r} is out of range for a size or an axis; save it again")
    return value


def _describe(format: Any) -> Any:
    if not dataclasses.is_dataclass(format):
        return format
    kind = next(name for name, kind in _KINDS.items() if isinstance(format, kind))
    fields = {f.name: _describe(getattr(format, f.name)) for f in dataclasses.fields(format)}
    return {"kind": kind, **fields}


def _format(description: dict[str, Any]) -> Any:
    fields = {k: _format(v) if isinstance(v, dict) else v for k, v in description.items()}
    make: Callable[..., Any] = _KINDS[fields.pop("kind")]
    return make(**fields)


@functools.partial(jax.jit, static_argnums=1)
def _to_stream(words: jax.Array, layout: Layout) -> jax.Array:
    bits = layout.format.bits
    fields = jax.lax.optimization_barrier(layout.unpack(words).astype(jnp.uint8))
    size = -(-layout.length * bits // 8)
    return regroup(layout.merge(fields), bits, 8, size, layout.axis).astype(jnp.uint8)


def _from_stream(data: Array, shape: tuple[int, ...], layout: Layout) -> jax.Array:
    is_padded = layout.groups * layout.padded_group_size > layout.length
    # Words that hold one stream need no unpacking, and any integer code is valid.
    if isinstance(layout.format, IntFormat) and layout.streams == 1 and not is_padded:
        return _joined_bytes(data, layout)
    return read_words(data, shape, dataclasses.replace(layout, swapped=False), _along(layout.axis))


@functools.partial(jax.jit, static_argnums=1)
def _joined_bytes(data: jax.Array, layout: Layout) -> jax.Array:
    words = regroup(data, 8, layout.word_bits, layout.groups * layout.group_words, layout.axis)
    return words.astype(f"uint{layout.word_bits}")


@functools.cache  # `jit` tells functions apart by identity.
def _along(axis: int) -> Unpacker:
    return lambda data, bits, shape: regroup(data, 8, bits, shape[axis], axis)
