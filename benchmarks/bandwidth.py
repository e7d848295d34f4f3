"""Ways to stream memory on every thread. The fastest one gives the read bandwidth."""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from timing import ROTATION_BYTES, THREADS, Calls

_LINE = 4096
_LINES = ROTATION_BYTES // (4 * _LINE * THREADS)
# What one call reads: so much that waking the threads does not show.
STREAM_BYTES = 4 * THREADS * _LINES * _LINE


def streams() -> dict[str, Calls]:
    # Ones, as pages of untouched zeros would all be the same cached page.
    buffers = np.ones((2, THREADS, _LINES * _LINE), np.float32)
    pool, memcmp = ThreadPoolExecutor(THREADS), ctypes.CDLL(None).memcmp
    memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)

    def on_threads(read: Callable[[np.ndarray], object]) -> Calls:
        return [lambda parts=parts: sum(pool.map(read, parts)) for parts in buffers]

    def two_at_once(part: np.ndarray) -> int:
        return memcmp(part.ctypes.data, part.ctypes.data + part.nbytes // 2, part.nbytes // 2)

    matrices, vector = [jnp.copy(buffer.reshape(-1, _LINE)) for buffer in buffers], jnp.ones(_LINE)
    dot = jax.jit(jnp.dot)
    dot(matrices[0], vector).block_until_ready()
    return {
        "NumPy's max": on_threads(lambda part: part.view(np.int32).max().item()),
        "memcmp": on_threads(two_at_once),
        "XLA's matrix times vector": [functools.partial(dot, m, vector) for m in matrices],
    }
