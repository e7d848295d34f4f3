"""compressed-tensors, as llm-compressor writes it: integers, FP8, MXFP4, MXFP8 and NVFP4."""

from typing import Any

import numpy as np

from jaxq.files.arrays import FLOATS, FP8, Array
from jaxq.files.hugging_face.layer import (
    Config,
    Layer,
    Reader,
    count,
    matches,
    supported,
    word_count,
)
from jaxq.files.packed import Shape, from_packed, small_codes
from jaxq.quantization.planning import GroupSize
from jaxq.tensors.tensor import QuantizedTensor

_FORMATS = tuple(
    f"{kind}-quantized"
    for kind in ("pack", "int", "float", "naive", "mxfp8", "mxfp4-pack", "nvfp4-pack")
)


def _check(config: Config) -> None:
    for group in _groups(config):
        supported(group.get("format") or config.get("format"), "format", _FORMATS)
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    supported(sparsity, "sparsity_config.format", ["dense"])
    if config.get("transform_config"):
        raise ValueError(
            "its transform_config rotates the layers' inputs, which is not supported; use a "
            "checkpoint without one"
        )


def _groups(config: Config) -> list[Config]:
    return [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]


def _read(layer: Layer) -> QuantizedTensor:
    """A target is a layer's name, a pattern or a class, and counts in that order."""
    targets = sorted(
        ((target, group) for group in _groups(layer.config) for target in group["targets"]),
        key=lambda pair: (pair[0] != "Linear", pair[0]),
    )
    named = [group for target, group in targets if target == layer.name]
    named += [
        g for t, g in targets if t.startswith("re:") and matches(t.removeprefix("re:"), layer)
    ]
    # The files do not give a layer's class, so it is the one whose settings fit the arrays.
    errors = []
    for group in named[:1] or [group for target, group in targets if target.isidentifier()]:
        try:
            return _read_as(layer, group["weights"])
        except ValueError as error:
            errors.append(error)
    errors.append(ValueError("no config group targets it; use the config that was saved with it"))
    raise errors[0]


def _read_as(layer: Layer, scheme: Config) -> QuantizedTensor:
    bits = supported(scheme.get("num_bits", 8), "num_bits", range(1, 9))
    is_integer = supported(scheme.get("type", "int").lower(), "type", ("int", "float")) == "int"
    data, shape, format = _integers(layer, bits) if is_integer else _floats(layer, bits)
    size, groups = _grouping(scheme, shape)
    parts: dict[str, Any] = {}
    if layer.has(".weight_global_scale"):
        supported(format, "weight_global_scale on format", ["float4_e2m1fn"])
        format = "nvfp4"
        scale = layer.read(".weight_scale", ["float8_e4m3fn"]).view(np.uint8)
        inverse = layer.read(".weight_global_scale", FLOATS).astype(np.float32).reshape(())
        with np.errstate(all="ignore"):
            parts["super_scale"] = np.where(np.isfinite(inverse), 1 / inverse, inverse)
    else:
        scale = layer.read(".weight_scale", FLOATS if is_integer else (*FLOATS, "uint8"))
        format = f"mxfp{bits}" if scale.dtype == np.uint8 else format
    if size != "tensor" or scale.size != 1:
        layer.check_shape(".weight_scale", scale, groups)
    if is_integer and (layer.has(".weight_zero_point") or not scheme.get("symmetric", True)):
        zeros = _zero_points(layer, bits, scale.shape)
        parts["zero_point"] = zeros if zeros.any() else None
    if layer.has(".weight_g_idx"):
        group_of = layer.read(".weight_g_idx", ["int32", "int64"], shape[-1:])
        if (group_of != -1).any():  # All -1 means that it was never set.
            parts["group_of"] = group_of
    return from_packed(data, shape, format, size, scale, **parts)


def _integers(layer: Layer, bits: int) -> tuple[Array, Shape, str]:
    if not layer.has(".weight_packed") and not layer.has(".weight_shape"):
        codes = layer.read(".weight", ["int8"], (None, None))
        return codes, codes.shape, "int8"
    sizes = layer.read(".weight_shape", ["int64", "int32"], [2]).tolist()
    width, depth = (count(size, "weight_shape") for size in sizes)
    words = layer.read(".weight_packed", ["int32"], (width, word_count(depth, bits)))
    return words.view(np.uint8), (width, depth), f"int{bits}"


def _floats(layer: Layer, bits: int) -> tuple[Array, Shape, str]:
    if supported(bits, "num_bits of a float", (4, 8)) == 8:
        codes = layer.read(".weight", FP8, (None, None))
        return codes.view(np.uint8), codes.shape, codes.dtype.name
    data = layer.read(".weight_packed", ["uint8"], (None, None))
    layer.check_shape(".weight_packed", data, (None, -(-data.shape[1] // 8) * 8))  # Whole blocks.
    return data, (len(data), 2 * data.shape[1]), "float4_e2m1fn"


def _grouping(scheme: Config, shape: Shape) -> tuple[GroupSize, Shape]:
    """The group size, and the shape of the scales."""
    (width, depth), size = shape, scheme.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategies = "tensor", "channel", "group", "tensor_group", "block"
    strategy = supported((scheme.get("strategy") or implied).lower(), "strategy", strategies)
    if strategy in ("tensor", "channel"):
        return strategy, (1,) if strategy == "tensor" else (width, 1)
    block = scheme["block_structure"] if strategy == "block" else (1, size)
    sizes = map(int, block.split("x")) if isinstance(block, str) else block
    rows, columns = (count(size, "group_size") for size in sizes)
    return columns if rows == 1 else (rows, columns), (-(-width // rows), -(-depth // columns))


def _zero_points(layer: Layer, bits: int, shape: Shape) -> Array:
    part = ".weight_zero_point"
    zeros = layer.read(part, ["int8", "int32"])
    if zeros.dtype == np.int8:
        layer.check_shape(part, zeros, shape)
        return zeros
    layer.check_shape(part, zeros, (word_count(shape[0], bits), *shape[1:]))  # Down the columns.
    return (small_codes(zeros.T, bits, shape[0]) - (1 << bits - 1)).view(np.int8).T


READER = Reader(
    (".weight_scale", ".weight_packed"),
    (".weight", ".weight_shape", ".weight_zero_point", ".weight_global_scale", ".weight_g_idx"),
    _read,
    _check,
)
