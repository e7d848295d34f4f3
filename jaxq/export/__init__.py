"""Writing quantized tensors for other runtimes. An export keeps every value exactly, or refuses."""

from jaxq.export.gguf import to_gguf

__all__ = ["to_gguf"]
