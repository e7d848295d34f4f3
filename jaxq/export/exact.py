"""Restating a tensor in another runtime's terms, where that changes no value."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq.codes import checks
from jaxq.codes.formats import IntFormat
from jaxq.files.arrays import Array
from jaxq.files.problems import check_scales
from jaxq.support.paths import naming
from jaxq.tensors.tensor import QuantizedTensor, per_column


class Integers(NamedTuple):
    """Codes of `format`, and an entry for each group: `scale * (codes - zero_point)`."""

    format: IntFormat
    codes: Array
    scale: Array
    zero_point: Array

    @property
    def is_symmetric(self) -> bool:
        return self.format.signed and not self.zero_point.any()


def checked_items(tensors: Mapping[str, Any]) -> Iterator[tuple[str, QuantizedTensor | Array]]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a {type(tensors).__name__}; pass a dict from names to tensors")
    for name, tensor in tensors.items():
        with naming(str(name)):
            if not (
                isinstance(name, str)
                and isinstance(tensor, QuantizedTensor | jax.Array | np.ndarray)
            ):
                raise TypeError(
                    f"it is a {type(tensor).__name__}; pass a flat dict from names to tensors"
                )
            if not checks.is_concrete(*jax.tree.leaves(tensor)):
                raise TypeError("it is traced; export outside of jit")
            if isinstance(tensor, QuantizedTensor):
                tensor.check_leaves()
                check_scales(tensor)
        yield name, tensor if isinstance(tensor, QuantizedTensor) else np.asarray(tensor)


def check_plain(q: QuantizedTensor, fitting: str) -> None:
    """Refuse what only jaxq can say. `fitting` names the formats that the runtime has."""
    if q.basis is not None:
        raise ValueError(
            "it is stored reordered, scaled or rotated; quantize it plainly or with "
            f"method='gptq' alone, to {fitting}"
        )
    if q.offset is not None:
        raise ValueError(
            f"{q.format.name} has real offsets, where only whole zero points fit; use {fitting}, "
            "or dequantize it"
        )


def each_group(q: QuantizedTensor, part: str) -> Array:
    """`q.scale` or `q.zero_point`, with an entry for each group, even where they share one."""
    shape = list(q.shape)
    shape[q.axis] = q.layout.groups
    values = getattr(per_column(q), part)
    return np.broadcast_to(np.asarray(0 if values is None else values), shape)


def as_integers(q: QuantizedTensor, widths: Iterable[int], fitting: str) -> Integers:
    """`q`'s own codes, in the first of `widths` that holds them and their zero points."""
    own = q.layout.format
    if own.ladder is None:
        raise ValueError(f"{q.format.name} does not fit; use {fitting}, or dequantize it")
    zero_point = each_group(q, "zero_point").astype(np.float64)
    for bits in widths:
        format = IntFormat(bits, signed=own.min < 0)
        whole = zero_point.round().clip(format.min, format.max)
        if format.min <= own.min and own.max <= format.max and (whole == zero_point).all():
            codes = np.asarray(q.codes)
            return Integers(format, codes, each_group(q, "scale"), whole.astype(codes.dtype))
    raise ValueError(f"its zero points are fractions, or out of range; use {fitting}")
