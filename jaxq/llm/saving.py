"""Writing a model: as a folder for `load`, or for llama.cpp or transformers."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import jaxq
from jaxq.files.container import INDEX_SUFFIX, SINGLE_FILE
from jaxq.files.folders import CONFIG_FILE, read_json
from jaxq.files.hugging_face.methods import QUANTIZATION_KEYS
from jaxq.files.staging import replacing_model
from jaxq.llm.config import GENERATION_FILE, Config, Fields
from jaxq.llm.gguf.metadata import from_config
from jaxq.llm.gguf.tensors import gguf_name, reordered
from jaxq.llm.gguf.vocabulary import from_tokenizer
from jaxq.llm.matrices import Stored
from jaxq.llm.tokenizer import SETTINGS_FILE, TEMPLATE_FILE, TOKENIZER_FILE, Tokenizer
from jaxq.llm.weights import EMBEDDING, HEAD, Weights, named_tensors

Target = str | os.PathLike[str]

# In `config.json`, this marks a folder that a later save may replace.
_MARK = "saved_by"
_DOCUMENTS = CONFIG_FILE, GENERATION_FILE, TOKENIZER_FILE, SETTINGS_FILE, TEMPLATE_FILE


def check_target(folder: Target) -> Path:
    """Raise if saving to `folder` would fail at once, or destroy a model that jaxq did not save."""
    path = Path(folder).expanduser()
    nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise OSError(f"cannot save to {path}, as {nearest} is no writable folder; name another")
    names = SINGLE_FILE, SINGLE_FILE + INDEX_SUFFIX, *_DOCUMENTS
    found = [name for name in names if (path / name).exists()]
    config = path / CONFIG_FILE
    if found and not (config.is_file() and read_json(config).get(_MARK) == "jaxq"):
        raise FileExistsError(
            f"{path} holds {found[0]}, which model.save did not write; name another folder"
        )
    return path


def save_folder(
    folder: Target, weights: Weights, config: Config, tokenizer: Tokenizer | None
) -> None:
    with replacing_model(check_target(folder), _DOCUMENTS) as draft:
        tensors = _narrowed(named_tensors(weights, config))
        jaxq.save(draft / SINGLE_FILE, tensors)
        _write_documents(draft, _config_files(config, tensors), tokenizer)


def save_compressed_tensors(
    folder: Target, weights: Weights, config: Config, tokenizer: Tokenizer | None
) -> None:
    with replacing_model(check_target(folder), _DOCUMENTS) as draft:
        tensors = named_tensors(weights, config)
        if isinstance(embedding := tensors[EMBEDDING], jaxq.QuantizedTensor):
            tensors[EMBEDDING] = jaxq.dequantize(embedding)  # transformers loads no packed one.
        files = _config_files(config, tensors)
        jaxq.export.to_compressed_tensors(draft, _narrowed(tensors), config=files.pop(CONFIG_FILE))
        _write_documents(draft, files, tokenizer)


def save_gguf(path: Target, weights: Weights, config: Config, tokenizer: Tokenizer | None) -> None:
    metadata, tensors = from_config(config)
    metadata |= from_tokenizer(tokenizer, config)
    for name, tensor in _narrowed(named_tensors(weights, config)).items():
        tensors[gguf_name(name)] = reordered(name, tensor, config, to_gguf=True)
    jaxq.export.to_gguf(path, tensors, metadata)


def _narrowed(tensors: Mapping[str, Stored]) -> dict[str, Any]:
    """Float matrices go back to 16 bits where that is exact. Vectors are float32."""

    def narrowed(array: Any) -> Any:
        for dtype in (ml_dtypes.bfloat16, np.float16) if array.ndim == 2 else ():
            with np.errstate(over="ignore"):
                if np.array_equal(narrow := array.astype(dtype), array):
                    return narrow
        return array.astype(np.float32, copy=False)

    return {
        name: tensor if isinstance(tensor, jaxq.QuantizedTensor) else narrowed(np.asarray(tensor))
        for name, tensor in tensors.items()
    }


def _config_files(config: Config, tensors: Mapping[str, Any]) -> dict[str, Fields]:
    fields = {
        k: value for k, value in config.files[CONFIG_FILE].items() if k not in QUANTIZATION_KEYS
    }
    fields |= {"tie_word_embeddings": HEAD not in tensors, _MARK: "jaxq"}
    return config.files | {CONFIG_FILE: fields}


def _write_documents(folder: Path, files: dict[str, Fields], tokenizer: Tokenizer | None) -> None:
    if tokenizer is not None:
        (folder / TOKENIZER_FILE).write_text(tokenizer.definition, "utf-8")
        files = files | ({SETTINGS_FILE: tokenizer.settings} if tokenizer.settings else {})
    for name, fields in files.items():
        (folder / name).write_text(json.dumps(fields, indent=2) + "\n", "utf-8")
