"""MLX: a bit stream along each row, in uint32."""

import numpy as np

from jaxq.files.arrays import FLOATS
from jaxq.files.hugging_face.layer import Layer, Reader, count, supported
from jaxq.files.packed import from_packed
from jaxq.tensors.tensor import QuantizedTensor

# The bits of each mode that has one-byte scales and no offsets. MLX and jaxq name them alike.
_BLOCK_MODES = {"mxfp4": 4, "mxfp8": 8, "nvfp4": 4}


def _read(layer: Layer) -> QuantizedTensor:
    own = layer.config.get(layer.name)
    settings = own if isinstance(own, dict) else layer.config
    mode = supported(settings.get("mode", "affine"), "mode", ("affine", *_BLOCK_MODES))
    bits = _BLOCK_MODES.get(mode) or supported(settings.get("bits", 4), "bits", range(2, 9))
    size = count(settings.get("group_size", 64), "group_size")
    if layer.has(".global_scale"):
        raise ValueError("its global_scale is not supported; convert the model without one")
    data = layer.read(".weight", ["uint32"]).view(np.uint8)
    *stack, row_bytes = data.shape
    if row_bytes * 8 % (bits * size):
        raise ValueError(
            f"its rows of {row_bytes} bytes are not whole groups of {size} codes of {bits} bits; "
            "use the config that was saved with these weights"
        )
    shape, groups = (*stack, row_bytes * 8 // bits), (*stack, row_bytes * 8 // (bits * size))
    if mode in _BLOCK_MODES:
        scales = layer.read(".scales", ["uint8"], groups)
        above = np.float32(1) if mode == "nvfp4" else None
        return from_packed(data, shape, mode, size, scales, super_scale=above)
    scales, offsets = (layer.read(part, FLOATS, groups) for part in (".scales", ".biases"))
    return from_packed(data, shape, f"uint{bits}", size, scales, offset=offsets)


READER = Reader((".scales", ".biases"), (".weight", ".global_scale"), _read)
