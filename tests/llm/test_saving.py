"""A model as a folder and as a GGUF file, and back."""

import os

import chex
import gguf
import jax
import numpy as np
import pytest

import jaxq
from jaxq import llm

INT4 = {"format": "int4", "fit": "minmax"}
TOKENS = [5, 17, 42, 3]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def without_tokenizer(llama):
    (llama.save() / "tokenizer.json").unlink()
    return llama.folder


def with_a_wider_value(model, llama):
    """Mixes formats within a projection, as Q4_K_M does."""
    names = [f"model.layers.0.self_attn.{p}_proj.weight" for p in "qkv"]
    query, key, value = (llama.tensors[name] for name in names)
    parts = (np.vstack([query, key]), "int4"), (value, "int8")
    mixed = tuple(jaxq.quantize(*part, axis=-1) for part in parts)
    first, second = model.weights.layers
    layers = [first._replace(query_key_value=mixed), second]
    return model.with_weights(model.weights._replace(layers=layers))


@pytest.mark.parametrize("options", [{}, INT4])
def test_folder_comes_back_identical(llama, tmp_path, options):
    model = llm.load(llama.save(), **options)
    model.save(tmp_path / "new" / "out")
    restored = llm.load(tmp_path / "new" / "out")
    chex.assert_trees_all_equal(restored.weights, model.weights, strict=True)
    assert restored.config == model.config
    assert restored.tokenizer.encode("w5 w17") == [5, 17]
    if options:
        with pytest.raises(ValueError, match="quantized already"):
            llm.load(tmp_path / "new" / "out", "int8")


def test_projections_in_different_formats_stay_apart(llama, tmp_path):
    model = with_a_wider_value(llm.load(llama.save()), llama)
    model.save(tmp_path / "out")
    restored = llm.load(tmp_path / "out")
    chex.assert_trees_all_equal(restored.weights, model.weights)
    assert [part.format.bits for part in restored.weights.layers[0].query_key_value] == [4, 8]


def test_columns_in_different_orders_stay_apart(llama):
    tensors, rng = dict(llama.tensors), np.random.default_rng(0)
    orders = dict(zip("qv", (rng.permutation(64), rng.permutation(64)), strict=True))
    for part, order in (orders | {"k": orders["q"]}).items():
        name = f"model.layers.0.self_attn.{part}_proj.weight"
        codes = rng.integers(-8, 8, tensors[name].shape)
        scale = np.full((len(codes), 2), 0.03, np.float32)
        tensors[name] = jaxq.from_codes(codes, "int4", scale, axis=-1, order=order)
        llama.tensors[name] = np.asarray(jaxq.dequantize(tensors[name]))
    jaxq.save(llama.save() / "model.safetensors", tensors)
    model = llm.load(llama.folder, activations=None)
    assert [len(part) for part in model.weights.layers[0].query_key_value] == [96, 32]
    np.testing.assert_allclose(model.logits(TOKENS), llama.logits(TOKENS), atol=1e-4)


def test_a_failure_at_any_step_leaves_the_earlier_save(llama, tmp_path, monkeypatch):
    folder, model, replace = tmp_path / "out", llm.load(llama.save()), os.replace
    model.save(folder)
    for name in ("README.md", "model-lora.safetensors", "model.safetensors.bak"):
        (folder / name).write_text("mine")
    before = contents(folder)
    other = model.with_weights(jax.tree.map(np.negative, model.weights))
    for failing in range(7):  # The weights' own rename, three files out and three in.
        steps = iter(range(100))

        def replace_or_fail(*paths, steps=steps, failing=failing):
            if next(steps) == failing:
                raise KeyboardInterrupt
            replace(*paths)

        monkeypatch.setattr(os, "replace", replace_or_fail)
        with pytest.raises(KeyboardInterrupt):
            other.save(folder)
        assert contents(folder) == before
    other.save(folder)
    assert contents(folder).keys() == before.keys()
    chex.assert_trees_all_equal(llm.load(folder).weights, other.weights)


def test_saving_never_replaces_the_original_model(llama):
    model, before = llm.load(llama.save()), contents(llama.folder)
    with pytest.raises(FileExistsError, match="did not write"):
        model.save(llama.folder)
    with pytest.raises(OSError, match="no writable folder"):
        model.save(llama.folder / "config.json" / "out")
    assert contents(llama.folder) == before


def test_with_weights_checks_the_tree(llama):
    model = llm.load(llama.save())
    with pytest.raises(TypeError, match="of 2 layers"):
        model.with_weights({})
    with pytest.raises(ValueError, match=r"head has shape \(64, 96\), .* needs \(96, 64\)"):
        model.with_weights(model.weights._replace(head=model.weights.head.T))


def test_gguf_comes_back_identical_and_saves_as_a_folder(relative, tmp_path):
    model = llm.load(without_tokenizer(relative))
    model.to_gguf(tmp_path / "m.gguf")
    llm.load(tmp_path / "m.gguf").save(tmp_path / "out")
    restored = llm.load(tmp_path / "out")
    chex.assert_trees_all_equal(restored.weights, model.weights)
    assert restored.config.context == (model.config.window or model.config.context)
    assert restored.config.rope_factors == pytest.approx(model.config.rope_factors)


def test_compressed_tensors_come_back_with_the_same_values(llama, tmp_path):
    model = llm.load(llama.save(), **INT4)
    model.to_compressed_tensors(tmp_path / "out")
    restored = llm.load(tmp_path / "out")
    values = [
        jax.tree.map(lambda x: x[:], each.weights, is_leaf=lambda x: hasattr(x, "codes"))
        for each in (model, restored)
    ]
    chex.assert_trees_all_equal(*values)
    assert restored.weights.layers[0].gate_up.format.name == "int4"
    assert restored.tokenizer.encode("w5") == [5]


def test_gguf_has_the_order_and_the_types_of_llama_cpp(llama, tmp_path):
    model = with_a_wider_value(llm.load(without_tokenizer(llama), **INT4), llama)
    model.to_gguf(tmp_path / "m.gguf")
    reader = gguf.GGUFReader(tmp_path / "m.gguf")
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_0
    found = {tensor.name: tensor for tensor in reader.tensors}
    key, value = found["blk.0.attn_k.weight"], found["blk.0.attn_v.weight"]
    assert (key.tensor_type.name, value.tensor_type.name) == ("Q4_0", "Q8_0")
    ours = model.weights.layers[0].query_key_value[0][64:96]
    theirs = gguf.quants.dequantize(key.data, key.tensor_type)
    np.testing.assert_array_equal(theirs[16:20], ours[np.array([16, 24, 17, 25])])
    restored = llm.load(tmp_path / "m.gguf").weights.layers[0].query_key_value[0]
    np.testing.assert_array_equal(restored[64:96], ours)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "gemma", "general.architecture is 'gemma'"),
        ("llama.expert_count", 8, "llama.expert_count is 8"),
        ("llama.rope.dimension_count", 8, "llama.rope.dimension_count is 8"),
        ("llama.rope.scaling.type", "yarn", "llama.rope.scaling.type is 'yarn'"),
        ("llama.block_count", 0, "llama.block_count is 0"),
        ("llama.block_count", 2**31, "blk.2.attn_norm.weight is missing"),
        ("llama.feed_forward_length", 32, r"ffn_gate.* its metadata implies \(32, 64\)"),
        ("tokenizer.ggml.model", "bert", "tokenizer.ggml.model is 'bert'"),
    ],
)
def test_gguf_key_is_refused_by_name(llama, tmp_path, key, value, message):
    llm.load(without_tokenizer(llama)).to_gguf(path := tmp_path / "m.gguf")
    fields = gguf.GGUFReader(path).fields
    metadata = {name: field.contents() for name, field in fields.items() if name[:5] != "GGUF."}
    jaxq.export.to_gguf(path, jaxq.load(path), metadata | {key: value})
    with pytest.raises(ValueError, match=message):
        llm.load(path)
