"""From stored words to the tensor cores' left operand, in registers.

A word array is loaded transposed, as `[column, word]`. Each function here describes one way from
there to `[column, code]`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector
from jax.interpreters import mlir

from jaxq.codes.formats import FloatFormat
from jaxq.codes.packing import repeat
from jaxq.codes.rounding import bfloat16_terms
from jaxq.kernels.fields import aligned
from jaxq.tensors.grid import Grid, apply_grid, field_values
from jaxq.tensors.layout import Layout

TILE = 64  # The columns of weights in one tensor core instruction.
BLOCKS_ABREAST = 8  # The places along the contracted axis in a row of registers.
_MIDDLE_BYTES = np.uint16(0x8080)  # Flipping these bits turns two int8 fields into their codes.
WGMMA, TURNED = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA_TRANSPOSED
_UNIT = 2.0**-6  # `as_codes` counts in this unit, the largest that one multiply can reach.
_LONGEST_RUN = 128


class Stream(NamedTuple):
    """An array `[line, column]` that passes through shared memory along the contracted axis.

    Attributes:
        span: The contracted length that a line stands for.
        word: For an array `[line, word, column]`, the word to take.
        by_line: Whether it is read a line at a time, and not in tiles.
    """

    array: jax.Array
    span: int
    word: int | None = None
    by_line: bool = False


# A tile of a stream in shared memory, given the stream's name and a range of the contracted axis.
Window = Callable[[Any, int, int], Any]


class Weights(NamedTuple):
    """A matrix as the kernel reads it.

    Attributes:
        streams: Arrays by name. One named "scale" multiplies the sums of each run.
        run: The contracted length that is decoded and multiplied at once.
        decode: From a `Window`, the start of a run and `table`, arrays that add up to the run.
        scale: One for each column, or one for all, that multiplies the result.
        unit: A number that multiplies the result.
        table: The value of each field, if `decode` looks them up.
        terms: How many arrays `decode` gives.
    """

    streams: dict[str, Stream]
    run: int
    decode: Callable[[Window, int, Any], list[jax.Array]]
    scale: jax.Array | None = None
    unit: float = 1
    table: jax.Array | None = None
    terms: int = 1

    @property
    def columns(self) -> int:
        return next(iter(self.streams.values())).array.shape[-1]


def as_codes(words: jax.Array, scale: jax.Array, zero: jax.Array | int, layout: Layout) -> Weights:
    """Codes of 4 or 8 bits, less `zero`, in bfloat16. That is exact, and scales go on the sums.

    A field's bits are read as a tiny bfloat16, subnormals included, and scaled up by a multiply.
    """
    format, grouped = layout.format, layout.groups > 1
    span = layout.group_size if grouped else 1 << 30
    run = min(span, _LONGEST_RUN)
    streams = {"words": Stream(words, layout.word_bits // format.bits)}
    streams |= {"scale": Stream(scale, span, by_line=True)} if grouped else {}
    streams |= {} if isinstance(zero, int) else {"zero": Stream(zero, span, by_line=True)}

    def decode(window: Window, start: int, _: None) -> list[jax.Array]:
        words = _transposed(window("words", start, run))
        shifted = functools.cache(functools.partial(_shift_pairs, words))

        def times(bits: jax.Array, factor: float) -> jax.Array:
            return lax.bitcast_convert_type(bits, jnp.bfloat16) * jnp.bfloat16(factor * _UNIT)

        def small_float(format: FloatFormat, bit: int) -> jax.Array:
            gap = 7 - format.mantissa_bits
            magnitude = shifted(bit - gap) & np.uint16(format.magnitude_mask << gap)
            sign = shifted(bit + format.bits - 16) & np.uint16(0x8000)
            return times(magnitude | sign, 2.0 ** (127 - format.bias))

        def integer(bit: int) -> jax.Array:
            # The bfloat16 with bits n is n * 2**-133 for any n below 256.
            field = shifted(bit // 8 * 8) & np.uint16((1 << format.bits) - 1 << bit % 8)
            return times(field, 2.0 ** (133 - bit % 8)) + origin

        bits = range(0, layout.word_bits, format.bits)
        if isinstance(format, FloatFormat):
            fields = [small_float(format, bit) for bit in bits]
        else:
            code = zero if isinstance(zero, int) else line(window("zero", start, run).at[0], 0)
            origin = jnp.asarray((format.min - code) * _UNIT, jnp.bfloat16)
            origin = spread(origin, words.shape, 0) if origin.ndim else origin
            fields = [integer(bit) for bit in bits]
        blocks = range(0, words.shape[1], layout.streams)
        return [jnp.concatenate([f[:, i : i + layout.streams] for i in blocks for f in fields], 1)]

    return Weights(streams, run, decode, None if grouped else scale.ravel(), 1 / _UNIT)


def as_values(words: jax.Array, grid: Grid, layout: Layout, terms: int) -> Weights:
    """Any format, dequantized in float32 and split into bfloat16 `terms`.

    Each place in a row of registers follows a block of its own. So the contracted axis comes in
    another order: the first member of `BLOCKS_ABREAST` blocks, then the second, and so on.
    """
    block, mask = layout.block_size, (1 << layout.format.bits) - 1
    by_word = words.reshape(layout.blocks, -1, words.shape[1])
    word_names = [f"word {index}" for index in range(by_word.shape[1])]
    streams = {name: Stream(by_word, block, index) for index, name in enumerate(word_names)}
    for name, part in zip(grid._fields, grid, strict=True):
        if part is not None:
            each_block = repeat(part, layout.group_blocks, layout.blocks, -2)
            each_block = jnp.broadcast_to(each_block, by_word.shape[::2])
            streams[f"block {name}"] = Stream(each_block, block)

    def decode(window: Window, start: int, table: Any) -> list[jax.Array]:
        length = BLOCKS_ABREAST * block

        def load(name: str) -> Any:
            if name not in streams:
                return None
            return _transposed(window(name, start - start % length, length))

        fields = aligned([load(name).astype(jnp.int32) for name in word_names], layout, 0)
        grid = Grid(*(load(f"block {name}") for name in Grid._fields))
        members = fields[start % length // BLOCKS_ABREAST :][: TILE // BLOCKS_ABREAST]
        values = [apply_grid(_look_up(table, field & mask), grid) for field in members]
        return bfloat16_terms(jnp.concatenate(values, axis=1), terms)

    table = field_values(jnp.arange(mask + 1, dtype=jnp.int32), layout.format)
    return Weights(streams, TILE, decode, table=table, terms=terms)


def as_bytes(words: jax.Array, scale: jax.Array | None, dtype: Any) -> Weights:
    """8-bit fields as int8, less the middle one, or as FP8. They stay in the order of memory."""
    is_int8 = dtype == jnp.int8
    result = plgpu.ShapeDtypeStruct((TILE, _LONGEST_RUN), dtype, layout=plgpu.Layout.WGMMA_8BIT)

    def reinterpret(_: Any, words: Any) -> Any:
        byte = mlir.dtype_to_ir_type(jnp.dtype(dtype))
        registers = _each(words, lambda pair: vector.bitcast(ir.VectorType.get((4,), byte), pair))
        return mgpu.FragmentedArray(
            _registers=registers, _layout=mgpu.WGMMA_LAYOUT_8BIT, _is_signed=is_int8 or None
        )

    def decode(window: Window, start: int, _: None) -> list[jax.Array]:
        words = _transposed(window("words", start, _LONGEST_RUN))
        words = words ^ _MIDDLE_BYTES if is_int8 else words
        return [plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=result)(reinterpret)(words)]

    return Weights({"words": Stream(words, 2)}, _LONGEST_RUN, decode, scale)


def line(ref: Any, axis: int) -> jax.Array:
    """A vector in float32, held by the threads that need it along `axis` of a tile."""
    loaded = plgpu.load(ref, layout=WGMMA.reduce(1 - axis), optimized=False)
    return loaded.astype(jnp.float32)


def spread(vector: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), WGMMA)


def _transposed(ref: Any) -> jax.Array:
    if ref.dtype.itemsize == 2:
        return plgpu.load(ref.transpose((1, 0)), layout=WGMMA)
    return plgpu.layout_cast(
        plgpu.load(ref.transpose((1, 0)), layout=TURNED, optimized=False), WGMMA
    )


def _each(array: Any, change: Callable[[Any], Any]) -> Any:
    return np.frompyfunc(change, 1, 1)(array.registers)


def _shift_pairs(words: jax.Array, right: int) -> jax.Array:
    """Shift each register's two words as one. Bits that cross over must be masked afterwards."""

    def shift_pair(pair: Any) -> Any:
        whole = ir.VectorType.get((1,), ir.IntegerType.get_signless(32))
        operation = arith.shrui if right > 0 else arith.shli
        moved = operation(vector.bitcast(whole, pair), mgpu.c(abs(right), whole))
        return vector.bitcast(pair.type, moved)

    def shift(_: Any, array: Any) -> Any:
        registers = _each(array, shift_pair)
        return mgpu.FragmentedArray(_registers=registers, _layout=array.layout, _is_signed=False)

    result = plgpu.ShapeDtypeStruct(words.shape, words.dtype, layout=WGMMA)
    return plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=result)(shift)(words)


def _look_up(table: Any, fields: jax.Array) -> jax.Array:
    """`table[fields]` from shared memory. Pallas has no gather of single values."""

    def gather(_: Any, table: Any, fields: Any) -> Any:
        def look_up_pair(pair: Any) -> Any:
            places = (arith.index_castui(ir.IndexType.get(), i) for i in vector.to_elements(pair))
            values = [memref.load(table, [place]) for place in places]
            return vector.from_elements(ir.VectorType.get((2,), ir.F32Type.get()), values)

        registers = _each(fields, look_up_pair)
        return mgpu.FragmentedArray(_registers=registers, _layout=fields.layout, _is_signed=None)

    result = plgpu.ShapeDtypeStruct(fields.shape, table.dtype, layout=WGMMA)
    types = plgpu.RefType(), WGMMA
    return plgpu.inline_mgpu(arg_types=types, return_type=result)(gather)(table, fields)
