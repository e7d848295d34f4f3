"""A change of basis along a tensor's grouped axis, under which its weights round better.

With codes that stand for a matrix `Q`:

    x @ weight = rotate(x[order] * scale) @ Q + x[outliers] @ outlier_rows

So a product changes x, which is small, and runs the usual kernels on `Q`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxq.support.precision import exact_matmul
from jaxq.support.sharding import compiler_sharded, spec_of

LARGEST_ROTATION = 1 << 12


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Basis:
    """Its arrays have the tensor's rank and stored orientation. For a `[K, N]` weight:

    Attributes:
        order: `[K, 1]`, the index that each stored position holds.
        scale: `[K, 1]`, what multiplies each position.
        rotation: Runs of this many positions are mixed by a Hadamard matrix.
        outliers: `[count, 1]`, the indices whose rows are kept in floats.
        outlier_rows: `[count, N]`.
    """

    length: int = dataclasses.field(metadata={"static": True})
    order: jax.Array | None = None
    scale: jax.Array | None = None
    rotation: int = dataclasses.field(default=1, metadata={"static": True})
    outliers: jax.Array | None = None
    outlier_rows: jax.Array | None = None

    def enter(self, x: jax.Array, axis: int) -> jax.Array:
        """What multiplies `Q`. `axis` is negative, and the others broadcast."""
        x = x if self.order is None else pick(x, self.order, axis)
        return rotate(x if self.scale is None else x * self.scale, self.rotation, axis)

    def leave(self, y: jax.Array, apart: jax.Array | None, axis: int) -> jax.Array:
        """The transpose, which takes `Q` and `outlier_rows` to the weight."""
        return compiler_sharded(
            functools.partial(Basis._leave, axis=axis), spec_of(y), self, y, apart
        )

    def _leave(self, y: jax.Array, apart: jax.Array | None, axis: int) -> jax.Array:
        def forward(x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
            picked = None if self.outliers is None else pick(x, self.outliers, axis)
            return self.enter(x, axis), picked

        apart = None if apart is None else apart.astype(y.dtype)
        return jax.linear_transpose(forward, y)((y, apart))[0]

    def fits(self, words: tuple[int, ...], length: int, axis: int) -> bool:
        """Whether this goes with packed words of a shape, whose `axis` holds `length` codes."""

        def has(part: jax.Array | None, count: int, shared: tuple[int, ...] = (1,)) -> bool:
            full = (*words[:axis], count, *words[axis:][1:])
            if part is None or len(part.shape) != len(full):
                return part is None
            pairs = enumerate(zip(part.shape, full, strict=True), -len(full))
            return all(a == b or (index > axis and a in shared) for index, (a, b) in pairs)

        count = sum(getattr(self.outliers, "shape", ())[axis:][:1])
        return (
            self.length == length
            and (self.outliers is None) == (self.outlier_rows is None)
            and all(has(part, length) for part in (self.order, self.scale))
            and has(self.outliers, count)
            and has(self.outlier_rows, count, shared=())
        )


def pick(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    rank = max(x.ndim, indices.ndim)
    x, indices = (lax.broadcast_to_rank(part, rank) for part in (x, indices))
    return jnp.take_along_axis(x, indices, axis, mode="clip")


def rotate(x: jax.Array, size: int, axis: int) -> jax.Array:
    """Multiply each run of `size` along `axis` by a Hadamard matrix. Twice gives `x` back."""
    if size == 1:
        return x
    last = jnp.moveaxis(x, axis, -1)
    mixed = exact_matmul(last.reshape(-1, size), _hadamard(size))
    return jnp.moveaxis(mixed.reshape(last.shape), -1, axis)


def _hadamard(size: int) -> NDArray[Any]:
    index = np.arange(size)
    signs = (-1.0) ** np.bitwise_count(index[:, None] & index)
    return (signs * size**-0.5).astype(np.float32)
