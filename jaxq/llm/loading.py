"""`load`: from a folder, a hub id or a GGUF file to a model."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxq
from jaxq.codes.formats import FormatLike
from jaxq.files.folders import CONFIG_FILE, ModelFiles
from jaxq.files.gguf import open_gguf
from jaxq.files.loading import open_tensors
from jaxq.files.problems import reading
from jaxq.files.sources import Source, checkpoint_in, local_file
from jaxq.llm.cache import get_storage
from jaxq.llm.checkpoint import Checkpoint
from jaxq.llm.config import GENERATION_FILE, Config, read_config
from jaxq.llm.decoder import Activations
from jaxq.llm.gguf.metadata import to_config
from jaxq.llm.gguf.tensors import GGUFCheckpoint
from jaxq.llm.gguf.vocabulary import to_tokenizer
from jaxq.llm.matrices import Matrix
from jaxq.llm.model import Model
from jaxq.llm.tokenizer import (
    SETTINGS_FILE,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    Tokenizer,
    read_tokenizer,
)
from jaxq.llm.weights import read_weights
from jaxq.quantization.fitting import Method
from jaxq.quantization.planning import GroupSize
from jaxq.support.extras import require
from jaxq.support.paths import naming


def load(
    source: Source,
    format: FormatLike | None = None,
    *,
    group_size: GroupSize | None = None,
    fit: Method = "mse",
    scale_dtype: DTypeLike = jnp.bfloat16,
    activations: Activations = "int8",
    kv_cache: FormatLike | None = None,
) -> Model:
    """Load a model. Quantized matrices stay as they are, and others are rounded as they are read.

    Args:
        source: A hub id, a folder with `config.json` and safetensors weights, or a GGUF file.
        format: The format for float matrices, as in `jaxq.quantize`. None keeps them in float32.
        group_size: As in `jaxq.quantize`. Groups run along each matrix's input axis.
        fit: As in `jaxq.quantize`. "minmax" loads faster, and rounds a little worse.
        scale_dtype: As in `jaxq.quantize`. GGUF has float16 scales.
        activations: "int8" rounds the inputs of quantized matrices, for speed, and None does not.
            A float32 model never rounds them.
        kv_cache: A float type, or a format such as "int8". By default it is float16 where
            activations are rounded, and otherwise float32.
    """
    require("tokenizers", "llm")  # First, or a bare install would be sent to a smaller extra.
    quantize = functools.partial(
        jaxq.quantize, axis=-1, group_size=group_size, fit=fit, scale_dtype=scale_dtype
    )
    floats = []

    def convert(matrix: jax.Array) -> Matrix:
        floats.append(matrix.shape)
        return matrix if format is None else quantize(matrix, format)

    if activations not in ("int8", None):
        raise ValueError(f"activations is {activations!r}; use 'int8' or None")
    with naming("kv_cache"):
        storage = None if kv_cache is None else get_storage(kv_cache)
    if format is not None:
        # A dry run reports a bad format or group size before anything is downloaded.
        jax.eval_shape(lambda: quantize(jnp.ones((256, 256), jnp.float32), format))
    elif group_size is not None:
        raise ValueError(f"group_size is {group_size!r} but format is None; pass a format too")

    path = local_file(source)
    config, tokenizer, checkpoint = _open_folder(source) if path is None else _open_gguf(path)
    weights = read_weights(checkpoint, config, convert)
    if format is not None and not floats:
        raise ValueError(
            f"every matrix of {source} is quantized already, and would lose more if rounded again; "
            "leave format out, or load the float model"
        )
    return Model(config, weights, tokenizer, activations, storage)


def _open_gguf(path: Path) -> tuple[Config, Tokenizer | None, Checkpoint]:
    if path.suffix != ".gguf":
        raise NotADirectoryError(
            f"{path} is no .gguf file; pass one of those, or pass the folder that holds "
            f"{CONFIG_FILE} and the safetensors weights"
        )
    tensors = open_gguf(path)
    metadata = tensors.metadata()
    with reading(tensors.path):
        config = to_config(metadata, tensors)
        return config, to_tokenizer(metadata, tensors.path), GGUFCheckpoint(tensors, config)


def _open_folder(source: Source) -> tuple[Config, Tokenizer | None, Checkpoint]:
    files = ModelFiles(source)
    files.fetch(CONFIG_FILE, GENERATION_FILE)
    if not (files.folder / CONFIG_FILE).is_file():
        raise FileNotFoundError(
            f"{CONFIG_FILE} is missing from {source}; pass a model in transformers' layout, or "
            "download a GGUF file and pass its path"
        )
    config = read_config(files.folder)  # Refuses an unsupported model before the large download.
    files.fetch(TOKENIZER_FILE, SETTINGS_FILE, TEMPLATE_FILE)
    return config, read_tokenizer(files.folder), Checkpoint(open_tensors(checkpoint_in(files)))
