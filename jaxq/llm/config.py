"""The decoder's sizes and constants, read from a transformers `config.json`."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from jaxq.files.folders import CONFIG_FILE, read_json

GENERATION_FILE = "generation_config.json"

Fields = dict[str, Any]

# Each model type's class in transformers, and the defaults there that differ from Llama's.
ARCHITECTURES: dict[str, Fields] = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "mistral": {
        "architectures": ["MistralForCausalLM"],
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
    "qwen2": {
        "architectures": ["Qwen2ForCausalLM"],
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
    },
    "qwen3": {
        "architectures": ["Qwen3ForCausalLM"],
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
        "head_dim": 128,
    },
}
# Fields that change what a model computes, each with the one value that the decoder implements.
# None means that the field must be absent or null.
_SUPPORTED: Fields = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "is_causal": True,
    "use_sliding_window": False,
    "attention_chunk_size": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "dual_chunk_attention_config": None,
    "per_layer_config": None,
}
# The parameters of each kind of RoPE, beside `rope_theta`.
_ROPE_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "longrope": (
        *("short_factor", "long_factor", "attention_factor"),
        *("factor", "original_max_position_embeddings"),
    ),
}
_WIDEST_HEAD = 4096


@dataclasses.dataclass(frozen=True)
class Config:
    """Hashable, so that it can be a static argument of `jit`.

    Attributes:
        rope_factors: What divides each of RoPE's frequencies, if they are scaled.
        window: How many of the latest tokens each one attends to, if not all.
        files: The contents of `config.json` and `generation_config.json`, for saving.
    """

    architecture: str
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    window: int | None
    norm_epsilon: float
    rope_theta: float
    rope_factors: tuple[float, ...] | None
    tied_embedding: bool
    stop_tokens: tuple[int, ...]
    files: dict[str, Fields] = dataclasses.field(compare=False, repr=False)


def read_config(folder: Path) -> Config:
    files = {CONFIG_FILE: read_json(folder / CONFIG_FILE)}
    if (folder / GENERATION_FILE).is_file():
        files[GENERATION_FILE] = read_json(folder / GENERATION_FILE)
    return parse_config(files)


def parse_config(files: dict[str, Fields]) -> Config:
    """Optional fields take transformers' defaults. Unsupported ones are refused by name."""
    architecture = files[CONFIG_FILE].get("model_type")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise _invalid("model_type", architecture, f"one of {', '.join(ARCHITECTURES)}")
    written = ARCHITECTURES[architecture] | files[CONFIG_FILE]
    fields = _without_nulls(written)
    _check_supported(fields, architecture)

    width = _size(fields, "hidden_size")
    heads = _size(fields, "num_attention_heads")
    kv_heads = _size(fields, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise _invalid("num_key_value_heads", kv_heads, f"a divisor of the {heads} attention heads")
    head_width = _size(fields, "head_dim", width // heads)
    if head_width % 2 or head_width > _WIDEST_HEAD:
        raise _invalid("head_dim", head_width, f"even, for RoPE, and at most {_WIDEST_HEAD}")
    tied_embedding = fields.get("tie_word_embeddings", False)
    if not isinstance(tied_embedding, bool):
        raise _invalid("tie_word_embeddings", tied_embedding, "true or false")
    has_window = architecture == "mistral" and "sliding_window" in fields
    rope_theta, rope_factors = _rope(fields, head_width // 2)
    return Config(
        architecture=architecture,
        vocabulary=_size(fields, "vocab_size"),
        width=width,
        mlp_width=_size(fields, "intermediate_size"),
        layers=_size(fields, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        context=_size(fields, "max_position_embeddings", 2048),
        window=_size(fields, "sliding_window") if has_window else None,
        norm_epsilon=_number(written, "rms_norm_eps", 1e-6),  # transformers never writes null.
        rope_theta=rope_theta,
        rope_factors=rope_factors,
        tied_embedding=tied_embedding,
        stop_tokens=_stop_tokens(fields, _without_nulls(files.get(GENERATION_FILE, {}))),
        files=files,
    )


def _check_supported(fields: Fields, architecture: str) -> None:
    supported = _SUPPORTED | {"architectures": ARCHITECTURES[architecture]["architectures"]}
    if architecture != "qwen2":  # Its biases do not depend on this.
        supported["attention_bias"] = False
    if architecture == "llama":
        supported["sliding_window"] = None
    kinds = fields.get("layer_types")
    has_window = architecture == "mistral" and "sliding_window" in fields
    if isinstance(kinds, list):
        supported["layer_types"] = [f"{'sliding' if has_window else 'full'}_attention"] * len(kinds)
    for name, value in fields.items():
        if name in supported and value != supported[name]:
            raise _unsupported(name, value, supported[name])


def _rope(fields: Fields, count: int) -> tuple[float, tuple[float, ...] | None]:
    """The base of the `count` frequencies, and what divides each."""
    # transformers 5 writes rope_parameters; earlier versions write rope_theta and rope_scaling.
    section = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    rope = fields.get(section, {})
    if not isinstance(rope, dict):
        raise _invalid(section, rope, "a JSON object")
    rope = _without_nulls(rope)
    type_name = "rope_type" if "rope_type" in rope else "type"
    kind = rope.get(type_name, "default")
    if not isinstance(kind, str) or kind not in _ROPE_PARAMETERS:
        raise _invalid(f"{section}.{type_name}", kind, f"one of {', '.join(_ROPE_PARAMETERS)}")
    for name in rope.keys() - {"rope_type", "type", "rope_theta", *_ROPE_PARAMETERS[kind]}:
        if rope[name] != _SUPPORTED.get(name):
            raise _unsupported(f"{section}.{name}", rope[name], _SUPPORTED.get(name))

    named = {f"{section}.{name}": value for name, value in rope.items()}

    def parameter(name: str, default: float | None = None) -> float:
        return _number(named, f"{section}.{name}", default)

    theta = parameter("rope_theta", _number(fields, "rope_theta", 10_000.0))
    if kind == "linear":
        return theta, (parameter("factor"),) * count
    if kind == "llama3":
        factor, low, high, context = map(parameter, _ROPE_PARAMETERS[kind])
        turns = context * theta ** (-np.arange(count) / count) / (2 * math.pi)
        kept = np.interp(turns, [low, high], [0, 1])
        return theta, tuple((1 / (kept + (1 - kept) / factor)).tolist())
    if kind == "longrope":  # Only as a plain list of factors, which is how GGUF stores scaling.
        factors, name = rope.get("short_factor"), f"{section}.short_factor"
        if not isinstance(factors, list) or len(factors) != count:
            raise _invalid(name, factors, f"a list of {count} numbers")
        for other, value in (("long_factor", factors), ("attention_factor", 1)):
            if rope.get(other) != value:
                raise _unsupported(f"{section}.{other}", rope.get(other), value)
        return theta, tuple(_number({name: factor}, name) for factor in factors)
    return theta, None


def _stop_tokens(fields: Fields, generation: Fields) -> tuple[int, ...]:
    # Chat models often list their end-of-turn token in generation_config.json alone.
    file = GENERATION_FILE if "eos_token_id" in generation else CONFIG_FILE
    value = (fields | generation).get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise _invalid("eos_token_id", value, "a token id or a list of them", file)
    return tuple(tokens)


def _size(fields: Fields, name: str, default: int | None = None) -> int:
    value = fields.get(name, default)
    if type(value) is not int or value < 1:
        raise _invalid(name, value, "a positive integer")
    return value


def _number(fields: Fields, name: str, default: float | None = None) -> float:
    value: Any = fields.get(name, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise _invalid(name, value, "a positive number")
    return float(value)


def _without_nulls(fields: Fields) -> Fields:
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
