import gc

import chex
import jax
import ml_dtypes
import numpy as np
import pytest

from jaxq import llm

UP = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


def test_shards_give_the_same_weights(llama):
    sharded = llm.load(llama.save(shards=3))
    chex.assert_trees_all_equal(sharded.weights, llm.load(llama.save()).weights)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_half_precision_is_widened_exactly(llama, dtype):
    llama.tensors = {name: tensor.astype(dtype) for name, tensor in llama.tensors.items()}
    half = llm.load(llama.save())
    llama.tensors = {name: tensor.astype(np.float32) for name, tensor in llama.tensors.items()}
    chex.assert_trees_all_equal(half.weights, llm.load(llama.save()).weights, strict=True)


def test_redundant_tensors_are_dropped(make_llama):
    llama = make_llama(tie_word_embeddings=True)
    plain = llm.load(llama.save())
    llama.tensors["lm_head.weight"] = llama.tensors["model.embed_tokens.weight"]
    llama.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    chex.assert_trees_all_equal(llm.load(llama.save()).weights, plain.weights)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (
            UP,
            np.ones((64, 96), np.float32),
            r"shape \(64, 96\), but config.json implies \(96, 64\)",
        ),
        (UP, np.ones((96, 64), np.int8), "dtype int8"),
        (UP, np.full((96, 64), np.nan, np.float32), "NaN"),
        ("model.layers.0.self_attn.q_proj.bias", np.ones(64, np.float32), "no place"),
    ],
)
def test_bad_tensor_is_named(llama, name, tensor, message):
    llama.tensors[name] = tensor
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        llm.load(llama.save())


def test_missing_tensor_is_named(llama):
    del llama.tensors[UP]
    with pytest.raises(ValueError, match=f"{UP} is missing"):
        llm.load(llama.save())


def test_tied_config_with_a_different_head(llama):
    llama.config["tie_word_embeddings"] = True
    with pytest.raises(ValueError, match="differs from the embedding"):
        llm.load(llama.save())


def test_tensor_in_two_shards(llama):
    folder = llama.save(shards=2)
    (folder / "part-1.safetensors").write_bytes((folder / "part-0.safetensors").read_bytes())
    with pytest.raises(ValueError, match="is in both"):
        llm.load(folder)


@pytest.mark.parametrize("name", ["../a.safetensors", "/a.safetensors", "..\\a", "C:a", 3])
def test_shard_outside_the_folder(llama, name):
    folder = llama.save(shards=2)
    llama.write_json(INDEX, {"weight_map": {UP: name}})
    with pytest.raises(ValueError, match=f"{UP} .* not a file inside"):
        llm.load(folder)


def test_index_without_a_weight_map(llama):
    folder = llama.save(shards=2)
    llama.write_json(INDEX, {"metadata": {}})
    with pytest.raises(ValueError, match="no weight_map"):
        llm.load(folder)


def test_weights_outlive_their_model_and_a_donated_neighbour(llama):
    weights = llm.load(llama.save()).weights
    down, norm = weights.layers[0].down, weights.final_norm
    del weights
    negated = jax.jit(lambda x: -x, donate_argnums=0)(norm)
    gc.collect()
    np.testing.assert_array_equal(negated, -llama.tensors["model.norm.weight"])
    np.testing.assert_array_equal(down, llama.tensors["model.layers.0.mlp.down_proj.weight"])


def test_tensors_that_quantizers_add_are_dropped(llama):
    plain = llm.load(llama.save())
    llama.tensors["model.layers.0.mlp.up_proj.bias"] = np.zeros(96, np.float16)
    llama.tensors["model.layers.0.mlp.up_proj.input_scale"] = np.ones(1, np.float32)
    chex.assert_trees_all_equal(llm.load(llama.save()).weights, plain.weights)
