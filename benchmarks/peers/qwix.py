"""Qwix's int4 product."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from timing import Calls, copies_needed


class Dot:
    """A `peers.Product` of float32 `w[K, N]`, with float activations."""

    def __init__(self, w: np.ndarray, group_size: int) -> None:
        import qwix

        q = qwix.quantize(
            jnp.asarray(w), jnp.int4, channelwise_axes=[1], tiled_axes={0: group_size}
        )
        self.nbytes = w.size // 2
        self._floats = np.asarray(qwix.dequantize(q))
        self._copies = [jax.tree.map(jnp.copy, q) for _ in range(copies_needed(self.nbytes))]
        self._dot = jax.jit(qwix.dot)

    def weights(self, columns: np.ndarray) -> np.ndarray:
        return self._floats[:, columns]

    def calls(self, x: np.ndarray) -> Calls:
        on_device = jnp.asarray(x)
        return [functools.partial(self._dot, on_device, copy) for copy in self._copies]
