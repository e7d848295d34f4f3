"""Quantized tensors for JAX that are smaller and faster than float."""

from jaxq.encoding import decode, encode
from jaxq.formats import BlockFormat, FloatFormat, IntFormat, TableFormat, get_format
from jaxq.ops import dot
from jaxq.packing import pack, unpack
from jaxq.quantization.assembly import from_codes
from jaxq.quantization.from_floats import quantize
from jaxq.tensor import QuantizedTensor, dequantize

__all__ = [
    "BlockFormat",
    "FloatFormat",
    "IntFormat",
    "QuantizedTensor",
    "TableFormat",
    "decode",
    "dequantize",
    "dot",
    "encode",
    "from_codes",
    "get_format",
    "pack",
    "quantize",
    "unpack",
]
