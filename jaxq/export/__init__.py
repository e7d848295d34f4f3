"""Writing quantized tensors for other runtimes. An export keeps every value exactly, or refuses."""
