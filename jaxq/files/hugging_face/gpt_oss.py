"""gpt-oss's experts: MXFP4 blocks of 16 bytes, as `[expert, out, in / 32, 16]`."""

from jaxq.files.hugging_face.layer import Layer, Reader
from jaxq.files.packed import from_packed
from jaxq.tensors.tensor import QuantizedTensor


def _read(layer: Layer) -> QuantizedTensor:
    scales = layer.read("_scales", ["uint8"])
    blocks = layer.read("_blocks", ["uint8"], (*scales.shape, 16))
    *stack, groups = scales.shape
    data = blocks.reshape(*stack, 16 * groups)
    return from_packed(data, (*stack, 32 * groups), "mxfp4", 32, scales)


READER = Reader(("_blocks", "_scales"), (), _read)
