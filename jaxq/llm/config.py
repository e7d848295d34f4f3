"""The decoder's sizes and constants, read from a transformers `config.json`."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from jaxq.files.folders import read_json

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"

# Fields that change what a model computes, each with the one value that the decoder implements.
# None means that the field must be absent or null.
_SUPPORTED: dict[str, object] = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "is_causal": True,
    "sliding_window": None,
    "attention_chunk_size": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "quantization_config": None,
}
_SUPPORTED_ROPE: dict[str, object] = {
    "rope_type": "default",
    "type": "default",
    "partial_rotary_factor": 1,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """Hashable, so that it can be a static argument of `jit`."""

    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    norm_epsilon: float
    rope_theta: float
    tied_embedding: bool
    stop_tokens: tuple[int, ...]


def read_config(folder: Path) -> Config:
    """Optional fields take transformers' defaults. Unsupported ones are refused by name."""
    written = read_json(folder / CONFIG_FILE)
    fields = _without_nulls(written)
    if "model_type" not in fields:
        raise ValueError(f'{CONFIG_FILE}: model_type is missing; a Llama model has "llama" there')
    for name, value in fields.items():
        if name in _SUPPORTED and value != _SUPPORTED[name]:
            raise _unsupported(name, value, _SUPPORTED[name])

    width = _size(fields, "hidden_size")
    heads = _size(fields, "num_attention_heads")
    kv_heads = _size(fields, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise _invalid("num_key_value_heads", kv_heads, f"a divisor of the {heads} attention heads")
    head_width = _size(fields, "head_dim", width // heads)
    if head_width % 2:
        raise _invalid("head_dim", head_width, "even, since RoPE rotates pairs")
    tied_embedding = fields.get("tie_word_embeddings", False)
    if not isinstance(tied_embedding, bool):
        raise _invalid("tie_word_embeddings", tied_embedding, "true or false")
    return Config(
        vocabulary=_size(fields, "vocab_size"),
        width=width,
        mlp_width=_size(fields, "intermediate_size"),
        layers=_size(fields, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        context=_size(fields, "max_position_embeddings", 2048),
        norm_epsilon=_number(written, "rms_norm_eps", 1e-6),  # transformers never writes null.
        rope_theta=_rope_theta(fields),
        tied_embedding=tied_embedding,
        stop_tokens=_stop_tokens(fields, folder / GENERATION_FILE),
    )


def _rope_theta(fields: dict[str, Any]) -> float:
    theta = _number(fields, "rope_theta", 10_000.0)
    # transformers 5 writes rope_parameters; earlier versions write rope_theta and rope_scaling.
    for section in ("rope_parameters", "rope_scaling"):
        rope = fields.get(section, {})
        if not isinstance(rope, dict):
            raise _invalid(section, rope, "a JSON object")
        rope = _without_nulls(rope)
        # The type comes first: it explains a refusal better than one of its parameters does.
        for name in (*_SUPPORTED_ROPE, *rope):
            if name in rope and name != "rope_theta" and rope[name] != _SUPPORTED_ROPE.get(name):
                raise _unsupported(f"{section}.{name}", rope[name], _SUPPORTED_ROPE.get(name))
        theta = _number(rope, "rope_theta", theta)
    return theta


def _stop_tokens(fields: dict[str, Any], generation_file: Path) -> tuple[int, ...]:
    # Chat models often list their end-of-turn token in generation_config.json alone.
    generation = _without_nulls(read_json(generation_file)) if generation_file.is_file() else {}
    file = GENERATION_FILE if "eos_token_id" in generation else CONFIG_FILE
    value = (fields | generation).get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise _invalid("eos_token_id", value, "a token id or a list of them", file)
    return tuple(tokens)


def _size(fields: dict[str, Any], name: str, default: int | None = None) -> int:
    value = fields.get(name, default)
    if type(value) is not int or value < 1:
        raise _invalid(name, value, "a positive integer")
    return value


def _number(fields: dict[str, Any], name: str, default: float) -> float:
    value = fields.get(name, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise _invalid(name, value, "a positive number")
    return float(value)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _invalid(name: str, value: object, expected: str, file: str = CONFIG_FILE) -> ValueError:
    found = "missing or null" if value is None else json.dumps(value)
    return ValueError(f"{file}: {name} is {found}; it must be {expected}")


def _unsupported(name: str, value: object, supported: object) -> ValueError:
    remedy = "without it" if supported is None else f"with {json.dumps(supported)} there"
    return ValueError(
        f"{CONFIG_FILE}: {name} is {json.dumps(value)}, which jaxq.llm does not implement; "
        f"use a model {remedy}"
    )
