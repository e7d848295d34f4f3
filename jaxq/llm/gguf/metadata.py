"""A model's config as GGUF metadata, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxq.files.folders import CONFIG_FILE
from jaxq.llm.config import ARCHITECTURES, Config, Fields, parse_config
from jaxq.llm.gguf.tensors import ROPE_FACTORS, gguf_name
from jaxq.llm.gguf.vocabulary import stop_tokens
from jaxq.llm.weights import HEAD

# Each key under the architecture's name, with its field in `config.json` and in `Config`.
_KEYS = {
    "vocab_size": ("vocab_size", "vocabulary"),
    "embedding_length": ("hidden_size", "width"),
    "feed_forward_length": ("intermediate_size", "mlp_width"),
    "block_count": ("num_hidden_layers", "layers"),
    "context_length": ("max_position_embeddings", "context"),
    "attention.head_count": ("num_attention_heads", "heads"),
    "attention.head_count_kv": ("num_key_value_heads", "kv_heads"),
    "attention.key_length": ("head_dim", "head_width"),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "norm_epsilon"),
    "rope.freq_base": ("rope_theta", "rope_theta"),
}
_HEAD_WIDTHS = ("attention.value_length", "rope.dimension_count")
# Keys that change what a model computes, each with the one value that the decoder implements.
_SUPPORTED = {
    "expert_count": 0,
    "pooling_type": 0,
    "attention.causal": True,
    "attention.max_alibi_bias": 0,
    "attention.clamp_kqv": 0,
    "attention.scale": 0,
    "attention.sliding_window": 0,
    "rope.scaling.attn_factor": 1,
}
_ARCHITECTURES = ("llama", "qwen2", "qwen3")


def to_config(metadata: Fields, tensors: Mapping[str, Any]) -> Config:
    architecture = metadata.get("general.architecture")
    if architecture not in _ARCHITECTURES:
        raise ValueError(
            f"general.architecture is {architecture!r}; it must be one of "
            f"{', '.join(_ARCHITECTURES)}"
        )
    prefix = f"{architecture}."
    own = {k.removeprefix(prefix): value for k, value in metadata.items() if k.startswith(prefix)}
    fields = {field: own.get(key) for key, (field, _) in _KEYS.items()}
    if tokens := metadata.get("tokenizer.ggml.tokens"):
        fields["vocab_size"] = len(tokens)
    fields |= {
        "model_type": architecture,
        "architectures": ARCHITECTURES[architecture]["architectures"],
        "tie_word_embeddings": gguf_name(HEAD) not in tensors,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": stop_tokens(metadata),
        "rope_scaling": _rope_scaling(own, tensors, prefix),
    }
    try:
        config = parse_config({CONFIG_FILE: fields})
    except ValueError as error:
        message = str(error).removeprefix(f"{CONFIG_FILE}: ")
        for key, (field, _) in _KEYS.items():
            message = message.replace(f"{field} is", f"{prefix}{key} is")
        raise ValueError(message) from error
    for key, value in (_SUPPORTED | dict.fromkeys(_HEAD_WIDTHS, config.head_width)).items():
        if own.get(key, value) != value:
            raise _unsupported(prefix + key, own[key], repr(value))
    # transformers has other defaults for these, and would need them if the model is saved.
    fields |= {field: getattr(config, name) for field, name in _KEYS.values()}
    return config


def from_config(config: Config) -> tuple[Fields, dict[str, Any]]:
    """The metadata, and the tensors that go with it."""
    architecture = "llama" if config.architecture == "mistral" else config.architecture
    own = {key: getattr(config, name) for key, (_, name) in _KEYS.items()}
    own |= dict.fromkeys(_HEAD_WIDTHS, config.head_width)
    # llama.cpp gives Mistral no window, which makes no difference up to the window's length.
    own["context_length"] = min(config.context, config.window or config.context)
    tensors = {}
    if (factors := config.rope_factors) and len(set(factors)) == 1:
        own |= {"rope.scaling.type": "linear", "rope.scaling.factor": factors[0]}
    elif factors and architecture == "llama":
        tensors[ROPE_FACTORS] = np.array(factors, np.float32)
    elif factors:
        raise ValueError(f"llama.cpp has no such RoPE scaling for {architecture}; use model.save")
    metadata = {f"{architecture}.{key}": value for key, value in own.items()}
    return {"general.architecture": architecture, **metadata}, tensors


def _rope_scaling(own: Fields, tensors: Mapping[str, Any], prefix: str) -> Fields | None:
    kind = own.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear"):
        raise _unsupported(f"{prefix}rope.scaling.type", kind, "'none' or 'linear'")
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    factor = factor if factor and kind == "linear" else 1
    if ROPE_FACTORS not in tensors:
        return None if factor == 1 else {"rope_type": "linear", "factor": factor}
    factors = (np.asarray(tensors[ROPE_FACTORS], np.float64) * factor).tolist()
    # The one kind of scaling in transformers that takes any list of factors.
    return {
        "rope_type": "longrope",
        "short_factor": factors,
        "long_factor": factors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": own.get("context_length"),
    }


def _unsupported(key: str, value: object, supported: str) -> ValueError:
    return ValueError(
        f"{key} is {value!r}, which jaxq.llm does not implement; use a model with {supported} there"
    )
