"""Converting a large tensor a few columns at a time, so that its temporaries stay small.

XLA would hold one or two more copies of the whole, and a byte for each code that straddles words.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from jaxq.files.arrays import Array, aligned_bytes

Tree = TypeVar("Tree")

_MOST_BYTES_AT_ONCE = 32 << 20  # Below this, copying the strips costs more time than it saves.
_STRIP_BYTES = 4 << 20
_NARROWEST_STRIP = 128


def by_strips(convert: Callable[[Array, int], Tree], data: Array, axis: int, columns: int) -> Tree:
    """Join `convert(strip, its columns)`, whose arrays have the columns along their last axis.

    The entries along `axis` of `data` hold equal numbers of the columns, in order.
    """
    if data.nbytes <= _MOST_BYTES_AT_ONCE or columns <= _NARROWEST_STRIP:
        return convert(data, columns)
    width = _NARROWEST_STRIP * math.ceil(_STRIP_BYTES / data.nbytes * columns / _NARROWEST_STRIP)
    entries = data.shape[axis]

    def whole(part: jax.Array) -> Array:
        shape = (*part.shape[:-1], columns)
        return aligned_bytes(math.prod(shape) * part.itemsize).view(part.dtype).reshape(shape)

    joined = None
    # The last strip overlaps the one before it, so that all share their compiled code.
    for start in (*range(0, columns - width, width), columns - width):
        span = slice(start * entries // columns, (start + width) * entries // columns)
        parts = convert(data[(slice(None),) * (axis % data.ndim) + (span,)], width)
        joined = jax.tree.map(whole, parts) if joined is None else joined
        for into, part in zip(jax.tree.leaves(joined), jax.tree.leaves(parts), strict=True):
            into[..., start : start + width] = np.asarray(part)
    return jax.device_put(joined)
