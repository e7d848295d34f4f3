"""A folder in the compressed-tensors format, which transformers and vLLM load."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxq.codes.formats import FORMATS, IntFormat
from jaxq.codes.packing import pack
from jaxq.export.exact import as_integers, check_plain, checked_items, each_group
from jaxq.files.arrays import Array
from jaxq.files.container import SINGLE_FILE
from jaxq.files.folders import CONFIG_FILE, read_json
from jaxq.files.hugging_face.methods import GPTQ_CONFIG_FILE, QUANTIZATION_KEYS
from jaxq.files.staging import replacing_model
from jaxq.files.writing import SHARD_BYTES, write_checkpoint
from jaxq.support.paths import naming
from jaxq.tensors.tensor import QuantizedTensor

_FITTING = "int2 to int8, uint2 to uint8 with a zero_point, float8_e4m3fn, mxfp8, mxfp4 or nvfp4"
_EMBEDDING = re.compile(r"(embeddings?|embed_(tokens|in|positions)|\b(wte|wpe|shared))\.weight$")

# The arrays of one layer by the ends of their names, its `format`, and its `weights` settings.
_Layer = tuple[dict[str, Array], str, dict[str, Any]]


def to_compressed_tensors(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    *,
    config: Mapping[str, Any] | str | os.PathLike[str],
) -> None:
    """Write the weights and config.json. Other files in `folder`, such as a tokenizer, stay.

    Args:
        tensors: Every tensor of the model, by its name in transformers. A quantized one is
            `<layer>.weight`, of shape `[out, in]`, with `axis=-1`.
        config: The model's config.json, as a dict or a path.
    """
    if not isinstance(config, Mapping | str | os.PathLike):
        raise TypeError(f"config is a {type(config).__name__}; pass a dict, such as its to_dict()")
    fields = config if isinstance(config, Mapping) else read_json(Path(config).expanduser())
    fields = {key: value for key, value in fields.items() if key not in QUANTIZATION_KEYS}
    groups: dict[str, dict[str, Any]] = {}

    def arrays() -> Iterator[tuple[str, Array]]:
        for name, tensor in checked_items(tensors):
            if not isinstance(tensor, QuantizedTensor):
                yield name, tensor
                continue
            with naming(name):
                _check_is_linear(name, fields)
                parts, format, weights = _to_layer(name, tensor)
                if taken := [name + part for part in parts if part and name + part in tensors]:
                    raise ValueError(f"it needs the name {taken[0]}; leave that tensor out")
            group = {"format": format, "weights": weights, "targets": []}
            groups.setdefault(repr(group), group)["targets"].append(name.removesuffix(".weight"))
            yield from ((name + part, array) for part, array in parts.items())

    with replacing_model(Path(folder).expanduser(), [GPTQ_CONFIG_FILE]) as draft:
        write_checkpoint(draft / SINGLE_FILE, arrays(), lambda: {"format": "pt"}, SHARD_BYTES)
        if groups:
            fields["quantization_config"] = _describe(list(groups.values()))
        (draft / CONFIG_FILE).write_text(json.dumps(fields, indent=2), "utf-8")


def _describe(groups: list[dict[str, Any]]) -> dict[str, Any]:
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [],
    }


def _check_is_linear(name: str, config: Mapping[str, Any]) -> None:
    if _EMBEDDING.search(name) or (name == "lm_head.weight" and config.get("tie_word_embeddings")):
        raise ValueError(
            "transformers cannot load a quantized embedding, or a head that is tied to one; pass "
            "jaxq.dequantize of it"
        )


def _to_layer(name: str, q: QuantizedTensor) -> _Layer:
    if not name.endswith(".weight") or q.ndim != 2 or q.axis != -1:
        raise ValueError(
            f"it has shape {q.shape} and axis={q.axis}, but only a matrix named <layer>.weight "
            "with groups along its inputs fits; quantize it as [out, in] with axis=-1"
        )
    check_plain(q, _FITTING)
    size, groups = q.layout.group_size, q.layout.groups
    is_fp8 = q.layout.format == FORMATS["float8_e4m3fn"]
    if is_fp8 and isinstance(q.group_size, tuple):
        blocks = {"strategy": "block", "block_structure": list(q.group_size)}
        return _fp8(q, np.asarray(q.scale), blocks)
    if groups > 1 and q.shape[1] % size:
        raise ValueError(
            f"group_size={size} does not divide its {q.shape[1]} inputs; use one that does"
        )
    grouping = {"strategy": "group", "group_size": size} if groups > 1 else {"strategy": "channel"}
    for block in ("mxfp4", "mxfp8", "nvfp4"):
        if _has_blocks_of(q, FORMATS[block]):
            return _small_scales(q, block)
    return _fp8(q, each_group(q, "scale"), grouping) if is_fp8 else _integers(q, grouping)


def _has_blocks_of(q: QuantizedTensor, block: Any) -> bool:
    above = q.super_scale
    return (
        (q.format, q.group_size) == (block, block.group_size)
        and q.shape[1] % block.group_size == 0
        and (above is None or above.size == 1)
    )


def _integers(q: QuantizedTensor, grouping: dict[str, Any]) -> _Layer:
    integers = as_integers(q, range(2, 9), _FITTING)
    format = integers.format
    parts = {
        "_packed": _words(integers.codes, format),
        "_scale": integers.scale,
        "_shape": np.array(q.shape, np.int64),
    }
    if not integers.is_symmetric:
        parts["_zero_point"] = _words(integers.zero_point.T, format).T
    weights = {"type": "int", "num_bits": format.bits, "symmetric": integers.is_symmetric}
    return parts, "pack-quantized", weights | grouping


def _words(codes: Array, format: IntFormat) -> Array:
    data = np.asarray(pack(codes, format, offset_binary=True))
    return np.pad(data, [(0, 0), (0, -data.shape[1] % 4)]).view(np.int32)


def _fp8(q: QuantizedTensor, scale: Array, grouping: dict[str, Any]) -> _Layer:
    parts = {"": np.asarray(q.codes).view("float8_e4m3fn"), "_scale": scale}
    return parts, "float-quantized", {"type": "float", "num_bits": 8, "symmetric": True} | grouping


def _small_scales(q: QuantizedTensor, block: str) -> _Layer:
    scale = each_group(q, "scale_codes")
    settings = {"strategy": "group", "group_size": q.group_size, "scale_dtype": "torch.uint8"}
    if block == "mxfp8":
        parts, _, weights = _fp8(q, scale, settings)
        return parts, "mxfp8-quantized", weights
    parts = {"_packed": np.asarray(pack(q.codes, q.format)), "_scale": scale}
    if block == "nvfp4":
        above = np.asarray(q.super_scale, np.float32).reshape(1)
        if not np.abs(above) >= np.finfo(np.float32).tiny:
            raise ValueError("its super_scale is 0, which has no inverse to store; use int4")
        parts |= {"_scale": scale.view("float8_e4m3fn"), "_global_scale": 1 / above}
        settings |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    weights = {"type": "float", "num_bits": 4, "symmetric": True} | settings
    return parts, f"{block}-pack-quantized", weights
