"""What each format and group size would cost a weight, in bytes and in error."""

import functools
import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxq.quantization.from_floats import quantize
from jaxq.tensors.dequantization import grouped_values
from jaxq.tensors.tensor import QuantizedTensor

Options = Mapping[str, Any]

_BITS = (2, 3, 4, 5, 6, 8)
_GROUP_SIZES = (32, 64, 128)


class Choice(NamedTuple):
    format: str
    group_size: Any


# The bytes and the effect of each way to round.
Choices = dict[Choice, tuple[int, float]]


def check_bits(bits: float | None) -> None:
    if bits is not None and not (isinstance(bits, numbers.Real) and _BITS[0] < bits < math.inf):
        raise ValueError(f"bits={bits!r} is out of range; use a number above 2, such as 4.5")


def first_guess(options: Options, bits: float) -> Options:
    """What a weight is rounded with, to measure its effect."""
    nearest = min(_BITS, key=lambda width: abs(width + 0.4 - bits))
    return {**options, "format": f"int{nearest}", "group_size": options.get("group_size", 32)}


def choices(q: QuantizedTensor, effect: float, options: Options, may_regroup: bool) -> Choices:
    """For a weight that has `effect` when it is `q`. That goes with the square of the step."""
    own, length = q.layout.group_size, q.layout.length
    sizes = [own]
    if may_regroup and isinstance(q.group_size, int) and "scale_format" not in options:
        sizes = sorted({length, *(size for size in _GROUP_SIZES if length % size == 0)})
    now, *ranges = _mean_square_ranges(q, (own, *sizes)).tolist()
    extra = sum(leaf.nbytes for leaf in jax.tree.leaves(q.basis))
    found = {}
    for (size, square), bits in itertools.product(zip(sizes, ranges, strict=True), _BITS):
        choice = Choice(f"int{bits}", size if sizes[1:] else options["group_size"])
        stored = _bytes(q.shape, frozenset({**options, **choice._asdict()}.items()))
        found[choice] = extra + stored, effect * square / (now or 1) * 4.0 ** (q.format.bits - bits)
    return found


def shared(a: Choices, b: Choices) -> Choices:
    """For two weights that are to be rounded alike."""
    both = {
        own: (size + b[own][0], error + b[own][1]) for own, (size, error) in a.items() if own in b
    }
    if not both:
        raise ValueError("together joins weights that have no group size in common; part them")
    return both


@functools.cache
def _bytes(shape: tuple[int, ...], options: frozenset[tuple[str, Any]]) -> int:
    like = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.eval_shape(functools.partial(quantize, **dict(options)), like).nbytes


@functools.partial(jax.jit, static_argnums=1)
def _mean_square_ranges(q: QuantizedTensor, sizes: tuple[int, ...]) -> jax.Array:
    """For groups of each size, the mean square of their largest stored value."""
    squares = jnp.moveaxis(jnp.square(q.layout.merge(grouped_values(q))), q.layout.axis, 0)
    squares = jax.lax.optimization_barrier(squares.reshape(len(squares), -1))

    def mean(size: int) -> jax.Array:
        count = len(squares) // size
        return squares[: count * size].reshape(count, size, -1).max(1).mean()

    return jnp.stack([mean(size) for size in sizes])
