"""One row on a CPU, for a small table: a byte of codes looks up its own product with x.

XLA cannot reach the vector instructions that permute by an index, and a tree of selects takes
fifteen instructions for each vector of weights. This takes one scalar load for each byte.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.codes.formats import TableFormat
from jaxq.kernels.fields import (
    find_pieces,
    split_blocks,
)
from jaxq.kernels.loops import own_loop
from jaxq.kernels.sums import add, sum_leading
from jaxq.tensors.layout import Layout
from jaxq.tensors.tensor import QuantizedTensor, plain_grid

# The words to a partial sum. XLA does not fuse more than `sums.STREAMS` gathers into a loop.
_WORDS = 4


def fits_lookup(layout: Layout) -> bool:
    whole_runs = layout.word_bits == 16 and layout.group_words % _WORDS == 0
    return isinstance(layout.format, TableFormat) and layout.format.bits in (2, 4) and whole_runs


def lookup_bytes(q: QuantizedTensor) -> int:
    """The temporary memory of `lookup_row`: its tables and partial sums."""
    return len(q.words) * (2 * 256 * 4 + 5 * q.shape[1] // _WORDS)


def lookup_row(x: jax.Array, q: QuantizedTensor) -> jax.Array:
    """`[1, K] @ q` in float32."""
    layout, format = q.layout, q.layout.format
    assert isinstance(format, TableFormat)
    places = np.arange(0, 8, format.bits)
    fields = np.arange(256) >> places[:, None] & (1 << format.bits) - 1
    values = np.array(format.values, np.float32).take(fields, mode="clip")
    order = np.array([piece.member for piece in find_pieces(layout)])
    members = split_blocks(x.astype(jnp.float32), layout)[..., order]

    def products(members: jax.Array) -> jax.Array:
        return add([members[..., index, None] * row for index, row in enumerate(values)])

    @jax.vmap
    def look_up(table: jax.Array, byte: jax.Array) -> jax.Array:
        return table.at[byte].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def partial_sums(q: QuantizedTensor, tables: jax.Array) -> jax.Array:
        words = q.words.reshape(len(tables), _WORDS, -1)
        each = (words[:, index].astype(jnp.int32) for index in range(_WORDS))
        halves = [half for word in each for half in (word & 255, word >> 8)]
        total = add([look_up(tables[:, index], half) for index, half in enumerate(halves)])
        return total * jnp.repeat(plain_grid(q).scale, layout.group_words // _WORDS, 0)

    tables = own_loop(products, members.reshape(-1, 2 * _WORDS, len(places)))
    return sum_leading(own_loop(partial_sums, q, tables))[None]
