"""The names of a model's tensors in GGUF, and the order of the rows of queries and keys."""

import re

import numpy as np

from jaxq.files.tensors import Tensors
from jaxq.llm.checkpoint import Checkpoint
from jaxq.llm.config import Config
from jaxq.llm.matrices import Stored, take_rows

ROPE_FACTORS = "rope_freqs.weight"

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*)\.(weight|bias)")


def gguf_name(name: str) -> str:
    match = _NAME.fullmatch(name)
    assert match is not None
    layer, module, kind = match.groups()
    return f"{f'blk.{layer}.' if layer else ''}{_NAMES[module]}.{kind}"


def reordered(name: str, tensor: Stored, config: Config, *, to_gguf: bool) -> Stored:
    """RoPE turns the two halves of a head in transformers, and neighbours in llama.cpp's Llama."""
    if config.architecture.startswith("qwen") or not re.search(r"\.[qk]_proj\.", name):
        return tensor
    half = config.head_width // 2
    rows = np.arange(len(tensor)).reshape(-1, *((2, half) if to_gguf else (half, 2)))
    return take_rows(tensor, rows.mT.ravel())


class GGUFCheckpoint(Checkpoint):
    described_by = "its metadata"

    def __init__(self, tensors: Tensors, config: Config) -> None:
        super().__init__(tensors)
        self._config = config
        self._unread.discard(ROPE_FACTORS)  # It is part of the config.

    def stored_name(self, name: str) -> str:
        return gguf_name(name)

    def read(self, name: str, shape: tuple[int, ...]) -> Stored:
        return reordered(name, super().read(name, shape), self._config, to_gguf=False)
