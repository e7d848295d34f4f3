"""Quantized tensors for JAX that are smaller and faster than float."""

from jaxq import algorithms, export, lora
from jaxq.codes.encoding import decode, encode
from jaxq.codes.formats import BlockFormat, FloatFormat, IntFormat, TableFormat, get_format
from jaxq.codes.packing import pack, unpack
from jaxq.files.loading import load
from jaxq.files.native import save
from jaxq.models.placement import shard
from jaxq.models.plan import plan_model, quantize_tree
from jaxq.models.quantizing import quantize_model
from jaxq.models.ranges import calibrate
from jaxq.models.report import report
from jaxq.ops import dot
from jaxq.quantization.assembly import from_codes
from jaxq.quantization.fake import fake_quantize
from jaxq.quantization.from_floats import quantize
from jaxq.slicing import dynamic_slice, dynamic_update_slice
from jaxq.tensors.dequantization import dequantize
from jaxq.tensors.tensor import QuantizedTensor
from jaxq.tracing.operations import conv_general_dilated, dot_general, einsum, ragged_dot
from jaxq.tracing.wrapping import wrap

__all__ = [
    "BlockFormat",
    "FloatFormat",
    "IntFormat",
    "QuantizedTensor",
    "TableFormat",
    "algorithms",
    "calibrate",
    "conv_general_dilated",
    "decode",
    "dequantize",
    "dot",
    "dot_general",
    "dynamic_slice",
    "dynamic_update_slice",
    "einsum",
    "encode",
    "export",
    "fake_quantize",
    "from_codes",
    "get_format",
    "load",
    "lora",
    "pack",
    "plan_model",
    "quantize",
    "quantize_model",
    "quantize_tree",
    "ragged_dot",
    "report",
    "save",
    "shard",
    "unpack",
    "wrap",
]
