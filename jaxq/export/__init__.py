"""Writing quantized tensors for other runtimes. An export keeps every value exactly, or refuses."""

from jaxq.export.compressed_tensors import to_compressed_tensors
from jaxq.export.gguf import to_gguf
from jaxq.export.onnx import to_onnx

__all__ = ["to_compressed_tensors", "to_gguf", "to_onnx"]
