"""Where paused runs keep their activations: in memory up to a limit, and beyond it in files."""

import itertools
import weakref
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MEMORY_BYTES = 256 << 20
_SMALLEST_FILE = 1 << 12


class Held:
    """An array that may have been moved to a file."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def get(self) -> Any:
        if self._array is not None:
            return self._array
        return jax.device_put(np.fromfile(self._path, self._dtype).reshape(self._shape))

    def move(self, path: Path) -> None:
        array, self._array = np.asarray(self._array), None
        self._path, self._dtype, self._shape = path, array.dtype, array.shape
        path.write_bytes(array.ravel().view(np.uint8).data)
        weakref.finalize(self, path.unlink, missing_ok=True)


class Shelf:
    def __init__(self, folder: Path) -> None:
        self._paths = (folder / str(number) for number in itertools.count())
        self._new: weakref.WeakKeyDictionary[Held, int] = weakref.WeakKeyDictionary()
        self._bytes = 0

    def hold(self, array: Any) -> Held:
        held = Held(array)
        is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        if not is_key and array.nbytes >= _SMALLEST_FILE:
            self._new[held] = array.nbytes
        return held

    def settle(self) -> None:
        """Find a place for each array that is new since the last call, and is still in use."""
        for held, size in list(self._new.items()):
            if self._bytes + size > MEMORY_BYTES:
                held.move(next(self._paths))
            else:
                self._bytes += size
                weakref.finalize(held, self._release, size)
        self._new.clear()

    def _release(self, size: int) -> None:
        self._bytes -= size
