"""FP8 weights, with a scale for each 2-D block, as DeepSeek and Qwen have, or for each tensor."""

import numpy as np

from jaxq.files.arrays import FLOATS, FP8
from jaxq.files.hugging_face.layer import Layer, Reader, count
from jaxq.files.packed import from_packed
from jaxq.tensors.tensor import QuantizedTensor

_POWERS_OF_TWO = "float8_e8m0fnu"


def _read(layer: Layer) -> QuantizedTensor:
    codes = layer.read(".weight", FP8, (None, None))
    data, shape, format = codes.view(np.uint8), codes.shape, codes.dtype
    # Either one multiplies, despite the name.
    part = ".weight_scale_inv" if layer.has(".weight_scale_inv") else ".weight_scale"
    scale = layer.read(part, (*FLOATS, _POWERS_OF_TWO, "uint8"))
    if scale.itemsize == 1:
        scale = scale.view(_POWERS_OF_TWO).astype(np.float32)
    block = layer.config.get("weight_block_size", (128, 128) if part.endswith("inv") else None)
    if block is None or scale.ndim < 2:
        return from_packed(data, shape, format, "tensor" if scale.size == 1 else "channel", scale)
    rows, columns = (count(size, "weight_block_size") for size in block)
    layer.check_shape(part, scale, (-(-shape[0] // rows), -(-shape[1] // columns)))
    return from_packed(data, shape, format, columns if rows == 1 else (rows, columns), scale)


READER = Reader((".weight_scale_inv", ".weight_scale"), (".weight",), _read)
