"""Other libraries' quantized products, each at its best and on as many threads as JAX.

Making one raises ImportError if its library is missing, and `Unsupported` if the library has no
such product.
"""

from typing import Protocol

import numpy as np
from timing import Calls

# Speed does not depend on the weights' values, and some quantizers take many seconds. So a peer
# quantizes this many columns and repeats them. It is prime, so that no tile size hides a mix-up.
DISTINCT_COLUMNS = 509


class Unsupported(Exception):
    pass


class Product(Protocol):
    """Enough copies of one `[K, N]` matrix to outlast the cache. They serve any row count."""

    nbytes: int  # Of one copy.

    def weights(self, columns: np.ndarray) -> np.ndarray:
        """The floats that those columns stand for, as `[K, len(columns)]`."""

    def calls(self, x: np.ndarray) -> Calls:
        """For each copy, a call that returns `x @ weights`. The next call may overwrite that."""


def repeated(lines: np.ndarray, count: int) -> np.ndarray:
    return lines[np.arange(count) % len(lines)]


def aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Float32 zeros that start on a cache line, as the libraries' own buffers do."""
    size = int(np.prod(shape))
    memory = np.zeros(size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size].reshape(shape)
