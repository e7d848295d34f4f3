"""A tiny random Llama on disk, and a float64 NumPy decoder that shares no code with jaxq."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

WORDS = [f"w{index}" for index in range(96)]
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 300,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama3": {"rope_scaling": LLAMA_3, "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "sliding_window": 5, "num_key_value_heads": 4},
    "qwen2": {"model_type": "qwen2", "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "qwen3": {"model_type": "qwen3", "num_key_value_heads": 1, "head_dim": 24},
}
# As in SentencePiece, a word carries its leading space, and decoding drops the first one.
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": METASPACE,
    "decoder": METASPACE,
    "model": {
        "type": "WordLevel",
        "vocab": {f"▁{word}": index for index, word in enumerate(WORDS)},
        "unk_token": "▁w0",
    },
}


class TinyLlama:
    """Change `config`, `tokenizer` or `tensors`, then `save`."""

    def __init__(self, folder, **fields):
        self.folder = folder
        self.config = CONFIG | fields
        self.tokenizer = dict(TOKENIZER)
        self.tensors = random_tensors(self.config)

    def save(self, shards=1):
        self.folder.mkdir(exist_ok=True)
        self.write_json("config.json", self.config)
        self.write_json("tokenizer.json", self.tokenizer)
        if shards == 1:
            save_file(self.tensors, self.folder / "model.safetensors")
            return self.folder
        files = {name: f"part-{i % shards}.safetensors" for i, name in enumerate(self.tensors)}
        for file in set(files.values()):
            shard = {name: self.tensors[name] for name in files if files[name] == file}
            save_file(shard, self.folder / file)
        self.write_json("model.safetensors.index.json", {"weight_map": files})
        return self.folder

    def write_json(self, name, fields):
        (self.folder / name).write_text(json.dumps(fields))

    def logits(self, tokens):
        return reference_logits(self.config, self.tensors, tokens)


def random_tensors(config):
    width, mlp = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
    }
    if config["model_type"] == "qwen3":
        layer |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (config["head_dim"],))
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (config["vocab_size"], width)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": np.float32(rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape))
        for name, shape in shapes.items()
    }
    if config["model_type"] == "qwen2":
        for name in [name for name in shapes if name.endswith(("q_proj", "k_proj", "v_proj"))]:
            tensors[f"{name}.bias"] = rng.standard_normal(shapes[name][0], np.float32)
    tensors["model.embed_tokens.weight"] *= 4  # Or greedy decoding soon repeats one token.
    return tensors


def scaled_frequency(frequency, scaling):
    """Llama 3 slows the low frequencies, keeps the high ones, and blends those between."""
    if scaling["rope_type"] == "linear":
        return frequency / scaling["factor"]
    turns = scaling["original_max_position_embeddings"] * frequency / (2 * np.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    kept = min(max((turns - low) / (high - low), 0), 1)
    return kept * frequency + (1 - kept) * frequency / scaling["factor"]


def reference_logits(config, tensors, tokens):
    """The whole sequence at once, head by head, with no cache and RoPE as complex numbers."""
    size, count = config["head_dim"], len(tokens)
    heads_per_key = config["num_attention_heads"] // config["num_key_value_heads"]
    frequencies = config["rope_theta"] ** (-np.arange(0, size, 2) / size)
    if scaling := config.get("rope_scaling"):
        frequencies = np.array([scaled_frequency(each, scaling) for each in frequencies])
    ages = np.subtract.outer(np.arange(count), np.arange(count))
    visible = (ages >= 0) & (ages < config.get("sliding_window", count))
    turns = np.exp(1j * np.outer(np.arange(count), frequencies))

    def weight(name):
        return tensors[f"{name}.weight"].astype(np.float64)

    def norm(x, name):
        return weight(name) * x / np.sqrt((x**2).mean(1, keepdims=True) + config["rms_norm_eps"])

    def heads(x, name):
        joined = x @ weight(name).T + tensors.get(f"{name}.bias", 0)
        each, gain = np.split(joined, len(weight(name)) // size, axis=1), name[:-4] + "norm"
        return [norm(head, gain) for head in each] if f"{gain}.weight" in tensors else each

    def rotated(head):
        return (head[:, : size // 2] + 1j * head[:, size // 2 :]) * turns

    x = weight("model.embed_tokens")[np.asarray(tokens)]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        normed = norm(x, f"{layer}.input_layernorm")
        queries, keys, values = (heads(normed, f"{layer}.self_attn.{p}_proj") for p in "qkv")
        outputs = []
        for head, query in enumerate(queries):
            key, value = keys[head // heads_per_key], values[head // heads_per_key]
            shares = visible * np.exp((rotated(query) @ rotated(key).conj().T).real / size**0.5)
            outputs.append(shares @ value / shares.sum(1, keepdims=True))
        x = x + np.hstack(outputs) @ weight(f"{layer}.self_attn.o_proj").T
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (normed @ weight(f"{layer}.mlp.{p}_proj").T for p in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(f"{layer}.mlp.down_proj").T
    head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    return norm(x, "model.norm") @ weight(head).T


@pytest.fixture
def make_llama(tmp_path):
    return lambda **fields: TinyLlama(tmp_path / "llama", **fields)


@pytest.fixture
def llama(make_llama):
    return make_llama()


@pytest.fixture(params=FAMILIES)
def relative(request, make_llama):
    """A model of each architecture that differs from plain Llama."""
    return make_llama(architectures=None, **FAMILIES[request.param])
