"""Exported compressed-tensors folders."""

import itertools
import json

import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq.export import to_compressed_tensors

W = np.random.default_rng(0).standard_normal((12, 64), np.float32)


def with_zero_points(w):
    rng, groups = np.random.default_rng(0), (len(w), w.shape[1] // 32)
    codes, zeros = rng.integers(8, size=w.shape), rng.integers(8, size=groups)
    return jaxq.from_codes(codes, "uint3", w[:, : groups[1]], zeros, axis=-1, group_size=32)


def plain(format, **options):
    return lambda w: jaxq.quantize(w, format, axis=-1, **options)


KINDS = [
    plain("int4"),
    plain("int8", group_size="tensor"),
    with_zero_points,
    plain("float8_e4m3fn", group_size=(8, 32)),
    plain("mxfp4"),
    plain("mxfp8"),
    plain("nvfp4"),
]


def test_every_kind_comes_back(tmp_path):
    tensors = {f"layer.{index}.weight": kind(W) for index, kind in enumerate(KINDS)}
    jaxq.save(tmp_path / "model.safetensors", [W, -W], shard_bytes=1)
    (tmp_path / "model-backup.safetensors").touch()
    config = {"model_type": "mine", "quantization": {"bits": 3}}
    to_compressed_tensors(tmp_path, tensors | {"bias": jnp.asarray(W[0])}, config=config)
    again = jaxq.load(tmp_path)
    np.testing.assert_array_equal(again.pop("bias"), W[0])
    assert again.keys() == tensors.keys()
    for name, q in tensors.items():
        rtol = 2e-7 if q.format.name == "nvfp4" else 0  # The file holds a reciprocal.
        np.testing.assert_allclose(jaxq.dequantize(again[name]), jaxq.dequantize(q), rtol=rtol)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "mine"
    names = {file.name for file in tmp_path.iterdir()}
    assert names == {"config.json", "model.safetensors", "model-backup.safetensors"}


def test_a_refusal_leaves_the_earlier_export(tmp_path):
    q, codes = KINDS[0](W), np.ones(W.shape, np.int8)
    to_compressed_tensors(tmp_path, {"a.weight": q}, config={})
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def from_codes(format, **options):
        return {"b.weight": jaxq.from_codes(codes, format, 1.0, axis=-1, **options)}

    for tensors, message in [
        (from_codes("nf4"), r"b\.weight: nf4 does not fit; use int2 to int8"),
        (from_codes("uint4", offset=0.3), "real offsets"),
        (from_codes("int4", group_size=48), "does not divide"),
        (from_codes("int4", order=np.arange(64)[::-1]), "reordered"),
        ({"b.weight": q.T}, "axis=-1"),
        ({"b": q}, r"<layer>\.weight"),
        ({"model.embed_tokens.weight": q}, "quantized embedding"),
        ({"a.weight_scale": W}, "needs the name"),
    ]:
        with pytest.raises(ValueError, match=message):
            to_compressed_tensors(tmp_path, {"a.weight": q} | tensors, config={})
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("kinds", "dtype", "tolerance"),
    # The package decodes formats with one-byte scales to bfloat16 only.
    [(KINDS[:4], "float32", 1e-6), (KINDS[4:], "bfloat16", 6e-3)],
)
def test_transformers_loads_the_folder(tmp_path, kinds, dtype, tolerance):
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    tensors = {name: array.numpy() for name, array in model.state_dict().items()}
    matrices = [name for name, array in tensors.items() if array.ndim == 2][1:]
    for name, kind in zip(matrices, itertools.cycle(kinds)):
        tensors[name] = kind(tensors[name])
        model.state_dict()[name].copy_(torch.tensor(np.array(jaxq.dequantize(tensors[name]))))
    to_compressed_tensors(tmp_path, tensors, config=config.to_dict())

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    with torch.no_grad():
        actual, expected = (each(torch.arange(9)[None]).logits for each in (loaded, model))
    np.testing.assert_allclose(actual.float(), expected, atol=tolerance)
