"""bitsandbytes' NF4 and FP4: the flattened weight in blocks, first code in the high bits."""

import json
import math

import jax
import numpy as np

from jaxq.codes.formats import FORMATS, TableFormat
from jaxq.files.arrays import FLOATS, Array
from jaxq.files.hugging_face.layer import Config, Layer, Reader, count, supported
from jaxq.files.packed import Shape, from_packed, in_rows
from jaxq.tensors.tensor import QuantizedTensor

_STATES = (".weight.quant_state.bitsandbytes__nf4", ".weight.quant_state.bitsandbytes__fp4")


def _check(config: Config) -> None:
    supported(bool(config.get("load_in_8bit")), "load_in_8bit", [False])


def _read(layer: Layer) -> QuantizedTensor:
    state = json.loads(layer.read(max(_STATES, key=layer.has), ["uint8"]).tobytes())
    *stack, depth = shape = tuple(count(size, "shape") for size in state["shape"])
    total, block = math.prod(shape), count(state["blocksize"], "blocksize")
    # `bnb_4bit_quant_storage` only labels the same bytes with another type.
    data = layer.read(".weight", ("uint8", "int8", *FLOATS)).reshape(-1).view(np.uint8)
    layer.check_shape(".weight", data, [-(-total // 2)])
    scales = _scales(layer, state, -(-total // block))
    # Where blocks cross rows, shorter groups that do not cross them repeat their scales.
    size = math.gcd(block, depth)
    scales = _repeated(scales, block // size, total // size).reshape(*stack, -1)
    table = TableFormat("nf4", layer.read(".weight.quant_map", FLOATS, [16]), group_size=64)
    if table != FORMATS["nf4"]:
        table = TableFormat(f"bitsandbytes_{state['quant_type']}", table.values, group_size=64)
    return from_packed(data, shape, table, size, scales, unpack=_high_first)


def _scales(layer: Layer, state: Config, blocks: int) -> Array:
    if "nested_offset" not in state:
        return layer.read(".weight.absmax", FLOATS, [blocks])
    run = count(state["nested_blocksize"], "nested_blocksize")
    codes = layer.read(".weight.absmax", ["uint8"], [blocks])
    table = layer.read(".weight.nested_quant_map", ["float32"], [256])
    above = layer.read(".weight.nested_absmax", ["float32"], [-(-blocks // run)])
    return table.take(codes) * _repeated(above, run, blocks) + np.float32(state["nested_offset"])


def _repeated(values: Array, times: int, length: int) -> Array:
    return values.repeat(min(times, length))[:length]


def _high_first(data: jax.Array, bits: int, shape: Shape) -> jax.Array:
    low = np.array(0x0F0F0F0F).astype(data.dtype)
    return in_rows(data >> 4 & low | (data & low) << 4, bits, shape)


READER = Reader(
    (*_STATES, ".weight.absmax"),
    (".weight", ".weight.quant_map", ".weight.nested_absmax", ".weight.nested_quant_map"),
    _read,
    _check,
)
