"""Choosing a folder's reader by its config, and finding the quantized layers among its arrays."""

import functools
from pathlib import Path

from jaxq.files.arrays import FLOATS, FP8, Array
from jaxq.files.container import Container, stays_inside
from jaxq.files.folders import CONFIG_FILE, read_json
from jaxq.files.hugging_face import awq, bitsandbytes, compressed_tensors, fp8, gpt_oss, gptq, mlx
from jaxq.files.hugging_face.layer import Config, Layer, supported
from jaxq.files.problems import reading
from jaxq.files.tensors import Entry, Tensors

# By the config's `quant_method`.
READERS = {
    "awq": awq.READER,
    "bitsandbytes": bitsandbytes.READER,
    "compressed-tensors": compressed_tensors.READER,
    "fp8": fp8.READER,
    "gptq": gptq.READER,
    "mlx": mlx.READER,
    "mxfp4": gpt_oss.READER,
}
GPTQ_CONFIG_FILE = "quantize_config.json"
# Where config.json may say how its weights were quantized.
QUANTIZATION_KEYS = ("quantization", "quantization_config", "compression_config")


def open_folder(container: Container) -> Tensors:
    """A quantized layer is one entry, `<layer>.weight`. Other arrays come as they are stored."""
    files = container.paths
    if (found := _find_config(container.path.parent)) is None:
        entries = {
            n: Entry(file, functools.partial(container.read, n)) for n, file in files.items()
        }
        return Tensors(container.path, entries)
    config_file, config = found
    with reading(config_file):
        reader = READERS[supported(config.get("quant_method"), "quant_method", list(READERS))]
        reader.check(config)

    entries = {
        n: Entry(file, functools.partial(_unscaled, container, n)) for n, file in files.items()
    }
    marked = {n.removesuffix(mark): n for n in files for mark in reader.marks if n.endswith(mark)}
    for name, mark in marked.items():
        for part in (*reader.marks, *reader.others):
            entries.pop(name + part, None)
        read = functools.partial(reader.read, Layer(name, config, container))
        entries[f"{name}.weight"] = Entry(files[mark], read)
    return Tensors(container.path, entries)


def other_weight_files(folder: Path) -> list[str]:
    """What a folder may have in place of model.safetensors: AutoGPTQ picks a name of its own."""
    path = folder / GPTQ_CONFIG_FILE
    stem = read_json(path).get("model_file_base_name") if path.is_file() else None
    return [f"{stem}.safetensors"] if isinstance(stem, str) and stays_inside(stem) else []


def _find_config(folder: Path) -> tuple[Path, Config] | None:
    """How the folder was quantized, and the file that says so."""
    path, own_path = folder / CONFIG_FILE, folder / GPTQ_CONFIG_FILE
    model = read_json(path) if path.is_file() else {}
    own = read_json(own_path) if own_path.is_file() else None
    with reading(path):
        if model.get("quantization"):
            return path, {**model["quantization"], "quant_method": "mlx"}
        text = model.get("text_config") or {}
        config = model.get("quantization_config") or text.get("quantization_config")
        if config := config or model.get("compression_config"):
            # transformers wrote these before it wrote `quant_method`.
            if config.get("load_in_4bit") or config.get("load_in_8bit"):
                return path, config | {"quant_method": "bitsandbytes"}
            return path, (own or {}) | config
    return None if own is None else (own_path, {"quant_method": "gptq"} | own)


def _unscaled(container: Container, name: str) -> Array:
    """An array that belongs to no quantized layer. Codes must not pass for weights."""
    array = container.read(name)
    dtype = array.dtype.name
    if dtype in FP8 or (name.endswith(".weight") and dtype not in (*FLOATS, "float64")):
        raise ValueError(
            f"it holds {dtype} codes, but their scales are missing; use all the files of one "
            "checkpoint"
        )
    return array
