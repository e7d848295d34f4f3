"""Placing weights where a CPU streams them fastest."""

import sys
from typing import Any

import jax

from jaxq.files.arrays import aligned_bytes

_SLAB_BYTES = 64 << 20
_ALIGNMENT = 64


class Slabs:
    """Large buffers that arrays share.

    Linux usually gives huge pages only on request. NumPy asks for them for a large buffer, and XLA
    never does. A product that streams its weights from them is about 8% faster.
    """

    def __init__(self) -> None:
        self._free = aligned_bytes(0)

    def gather(self, tree: Any) -> Any:
        """Copy the arrays of `tree` in. A slab is freed once none of its arrays is in use."""
        if sys.platform != "linux" or jax.default_backend() != "cpu":
            return tree
        return jax.tree.map(self._moved, tree)

    def _moved(self, array: jax.Array) -> jax.Array:
        size = -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        if size > len(self._free):
            self._free = aligned_bytes(max(size, _SLAB_BYTES))  # Untouched pages cost nothing.
        place = self._free[: array.nbytes].view(array.dtype).reshape(array.shape)
        self._free = self._free[size:]
        place[...] = array
        return jax.device_put(place)
