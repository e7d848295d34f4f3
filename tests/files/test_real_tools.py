"""Files that the other tools wrote themselves, against their own dequantization."""

import json

import numpy as np
import pytest

import jaxq

pytestmark = pytest.mark.real_model

W = np.random.default_rng(0).standard_normal((128, 256), np.float32)


def load_layer(folder, arrays, config):
    from safetensors.torch import save_file

    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    named = {f"layer{part}": array.contiguous() for part, array in arrays.items()}
    save_file(named, folder / "model.safetensors")
    (q,) = jaxq.load(folder).values()
    return np.asarray(jaxq.dequantize(q))


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes(tmp_path, kind, nested):
    import torch
    from bitsandbytes import functional

    w = torch.tensor(W)
    codes, state = functional.quantize_4bit(w, quant_type=kind, compress_statistics=nested)
    arrays = {f".weight.{part}": array for part, array in state.as_dict(packed=True).items()}
    actual = load_layer(tmp_path, {".weight": codes, **arrays}, {"quant_method": "bitsandbytes"})
    np.testing.assert_allclose(actual, functional.dequantize_4bit(codes, state), rtol=1e-6)


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "W8A8", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"])
def test_compressed_tensors(tmp_path, preset):
    import torch
    from compressed_tensors import compressors, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, w = quantization.preset_name_to_scheme(preset, ["Linear"]), torch.tensor(W)
    rows, columns = scheme.weights.block_structure or (1, scheme.weights.group_size or w.shape[1])
    tiles, layer = w.reshape(len(w) // rows, rows, -1, columns), {"weight": w}
    if preset == "NVFP4A16":
        layer["weight_global_scale"] = generate_gparam(w.min(), w.max())
    layer["weight_scale"], layer["weight_zero_point"] = calculate_qparams(
        tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights, layer.get("weight_global_scale")
    )
    format = compressors.format.infer_module_format(torch.nn.Linear, scheme).value
    compressor = compressors.BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(layer, scheme)
    config = quantization.QuantizationConfig(config_groups={"group": scheme}, format=format)
    arrays = {f".{part}": array for part, array in stored.items()}
    actual = load_layer(tmp_path, arrays, config.model_dump(mode="json"))
    expected = compressor.decompress(stored, scheme)["weight"]
    # The package gives four-bit floats in bfloat16.
    np.testing.assert_allclose(actual, expected.float(), rtol=torch.finfo(expected.dtype).eps)


def test_transformers_fp8_and_gpt_oss(tmp_path):
    import torch
    from transformers.integrations import finegrained_fp8, mxfp4

    layer = {
        "weight": torch.tensor(W).to(torch.float8_e4m3fn),
        "weight_scale_inv": torch.tensor([[0.3, 7.0]]),
    }
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    actual = load_layer(tmp_path, {f".{part}": array for part, array in layer.items()}, config)
    expected = finegrained_fp8.Fp8Dequantize(None).convert(layer)["weight"]
    np.testing.assert_array_equal(actual, expected)

    rng = np.random.default_rng(0)
    blocks = torch.tensor(rng.integers(256, size=(2, 8, 3, 16), dtype=np.uint8))
    scales = torch.tensor(rng.integers(100, 150, size=(2, 8, 3), dtype=np.uint8))
    actual = load_layer(tmp_path, {"_blocks": blocks, "_scales": scales}, {"quant_method": "mxfp4"})
    expected = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    np.testing.assert_array_equal(actual.mT, expected)


def minilm(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def test_a_published_onnx_model():
    floats, quantized = jaxq.load(minilm("model")), jaxq.load(minilm("model_quantized"))
    weights = {name: q for name, q in quantized.items() if isinstance(q, jaxq.QuantizedTensor)}
    assert (len(weights), len(quantized)) == (39, len(floats))
    for name, q in weights.items():
        error = np.abs(jaxq.dequantize(q) - floats[name.removesuffix("_quantized")])
        assert (error <= 0.501 * q.scale).all(), name


def test_onnx_runtime_runs_an_exported_model(tmp_path):
    import onnxruntime

    source = minilm("model")
    names = [name for name in jaxq.load(source) if "MatMul" in name or "word_embeddings" in name]
    floats = jaxq.load(source)
    tensors = {name: jaxq.quantize(floats[name], "int4") for name in names}
    ids = np.array([[101, 7592, 2088, 102]])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    outputs = []
    for each in (tensors, {name: jaxq.dequantize(q) for name, q in tensors.items()}):
        jaxq.export.to_onnx(tmp_path / "m.onnx", each, model=source)
        outputs += onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, feeds)
    np.testing.assert_allclose(*outputs, atol=1e-4)
