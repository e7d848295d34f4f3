"""Which kernel serves a product, and in what pieces."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.formats import IntFormat
from jaxq.kernels.activations import rounded
from jaxq.kernels.rows import float_rows, int8_rows, row_bytes
from jaxq.kernels.tiles import in_pieces, tiled_dot
from jaxq.layout import Layout
from jaxq.tensor import QuantizedTensor

Activations = Literal["int8"] | None
Kernel = Callable[[jax.Array, QuantizedTensor], jax.Array]

# Up to these row counts, unpacking again for each row beats writing a tile out once.
_FLOAT_ROWS = 8
_INT8_ROWS = 32
# A tile has this many weights, or this many columns if that is more.
_TILE_WEIGHTS = 1 << 20
_TILE_COLUMNS = 256
# Temporary memory this small is not worth splitting.
_SMALL_BYTES = 64 << 10
_ACTIVATION_BYTES = 2 << 20


def matmul(x: jax.Array, q: QuantizedTensor, activations: Activations, platform: str) -> jax.Array:
    """`[M, K] @ [K, N]` in x's dtype, with temporaries under 1/8 of the float32 matrix."""
    layout, rows, (depth, columns) = q.layout, len(x), q.shape
    if rows * depth * columns == 0:
        return jnp.zeros((rows, columns), x.dtype)
    budget = max(4 * depth * columns // 9, _SMALL_BYTES)

    # The row kernels need groups along the contracted axis, in blocks long enough to pay.
    if platform == "cpu" and not layout.swapped and layout.block_size >= 8:
        int8 = activations == "int8" and isinstance(q.format, IntFormat)
        at_once = budget // row_bytes(layout, columns, int8)
        rounds = activations == "int8"
        if at_once and rows <= (_INT8_ROWS if int8 else _FLOAT_ROWS):
            kernel = int8_rows if int8 else _rounding(float_rows) if rounds else float_rows
            return _by_rows(kernel, x, q, at_once)

    weights = min(
        max(_TILE_WEIGHTS, _TILE_COLUMNS * depth), max(budget * 9 // 64, _SMALL_BYTES // 4)
    )
    width = max(weights // depth, 1)
    tiles: Kernel = functools.partial(tiled_dot, columns=width)
    # Beside the tile lie its product, and a float32 copy of x if x has to be converted.
    copies_x = activations is not None or x.dtype != jnp.float32
    spare = max(budget - 4 * weights, _ACTIVATION_BYTES)
    at_once = max(spare // (4 * (width + copies_x * depth)), 1)
    return _by_rows(_rounding(tiles) if activations else tiles, x, q, at_once)


def _rounding(kernel: Kernel) -> Kernel:
    """Give a float kernel the result of an integer one, so that the choice does not show."""

    def on_rounded(x: jax.Array, q: QuantizedTensor) -> jax.Array:
        blocks = Layout.for_shape(x.shape[-1:], q.format, -1, 32) if q.layout.swapped else q.layout
        return kernel(rounded(x, blocks), q)

    return on_rounded


def _by_rows(kernel: Kernel, x: jax.Array, q: QuantizedTensor, most: int) -> jax.Array:
    def piece(start: jax.Array | int, size: int) -> jax.Array:
        # The barrier ties q to the loop, or XLA would unpack all of it once, ahead of the loop.
        # It also keeps JAX 0.10 from folding a closed-over q into a float constant.
        rows, tied = lax.optimization_barrier((lax.dynamic_slice_in_dim(x, start, size), q))
        return kernel(rows, tied).astype(x.dtype)

    return in_pieces(piece, len(x), most, 0)
