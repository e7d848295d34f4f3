"""Quantized tensors for JAX that are smaller and faster than float."""

from jaxq.formats import FloatFormat, IntFormat, get_format
from jaxq.minifloat import decode, encode
from jaxq.ops import dot
from jaxq.packing import pack, unpack
from jaxq.quantization import from_codes, quantize
from jaxq.tensor import QuantizedTensor, dequantize

__all__ = [
    "FloatFormat",
    "IntFormat",
    "QuantizedTensor",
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
