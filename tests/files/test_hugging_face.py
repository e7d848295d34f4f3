"""Quantized folders, written here in NumPy from each layout's definition."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxq

N, K, G = 32, 96, 32
E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
RNG = np.random.default_rng


def stream(codes, bits, dtype=np.uint8):
    """Each row as a stream of bits, lowest first, padded to whole words."""
    planes = (np.asarray(codes, np.int64)[..., None] >> np.arange(bits) & 1).astype(np.uint8)
    data = np.packbits(planes.reshape(*planes.shape[:-2], -1), -1, "little")
    padding = [(0, 0)] * (data.ndim - 1) + [(0, -data.shape[-1] % np.dtype(dtype).itemsize)]
    return np.ascontiguousarray(np.pad(data, padding)).view(dtype)


def draw(bits, *shape):
    return RNG([bits, *shape]).integers(1 << bits, size=shape)


def steps(*shape, dtype=np.float16):
    return RNG(shape).uniform(-1, 1, shape).astype(dtype)


def spread(part, size=G):
    return part.astype(np.float64).repeat(size, -1)


def gptq(bits=4, version="gptq", symmetric=False, shuffled=False, size=G):
    length = K if size == -1 else size
    codes, scales = draw(bits, N, K), steps(-(-K // length), N)
    zeros = np.full(scales.shape, 1 << bits - 1) if symmetric else draw(bits, *scales.shape)
    group = (RNG(0).permutation(K) if shuffled else np.arange(K)) // length
    arrays = {
        ".qweight": stream(codes, bits, np.int32).T,
        ".qzeros": stream(zeros - (version == "gptq"), bits, np.int32),
        ".scales": scales,
        ".g_idx": group.astype(np.int32),
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "format": version}
    return config, arrays, scales[group].T.astype(np.float64) * (codes - zeros[group].T)


def awq():
    def packed(codes):
        shuffled = codes.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]]
        return stream(shuffled.reshape(codes.shape), 4, np.int32)

    codes, zeros, scales = draw(4, K, N), draw(4, K // G, N), steps(K // G, N)
    arrays = {".qweight": packed(codes), ".qzeros": packed(zeros), ".scales": scales}
    config = {"quant_method": "awq", "bits": 4, "group_size": G, "version": "GEMM"}
    return config, arrays, spread(scales.T) * (codes.T - spread(zeros.T))


def compressed(format, **weights):
    other = {"targets": ["re:.*other", "Embedding"], "weights": {"num_bits": 2, "group_size": 5}}
    groups = {"a": other, "b": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def compressed_packed(bits=4, symmetric=True, shuffled=False):
    codes, scale, middle = draw(bits, N, K), steps(N, K // G), 1 << bits - 1
    zeros = np.full(scale.shape, middle) if symmetric else draw(bits, *scale.shape)
    group = (RNG(0).permutation(K) if shuffled else np.arange(K)) // G
    arrays = {
        ".weight_packed": stream(codes, bits, np.int32),
        ".weight_scale": scale,
        ".weight_shape": np.array([N, K]),
    }
    if not symmetric:
        arrays[".weight_zero_point"] = stream(zeros.T, bits, np.int32).T
    if shuffled:
        arrays[".weight_g_idx"] = group.astype(np.int32)
    config = compressed("pack-quantized", num_bits=bits, symmetric=symmetric, group_size=G)
    return config, arrays, scale[:, group].astype(np.float64) * (codes - zeros[:, group])


def compressed_int8():
    codes, scale = (draw(8, N, K) - 128).astype(np.int8), steps(N, 1, dtype=ml_dtypes.bfloat16)
    config = compressed("int-quantized", strategy="channel")
    return config, {".weight": codes, ".weight_scale": scale}, spread(scale, K) * codes


def compressed_nvfp4():
    codes, scale = draw(4, N, K), steps(N, K // 16, dtype=ml_dtypes.float8_e4m3fn)
    arrays = {
        ".weight_packed": stream(codes, 4),
        ".weight_scale": scale,
        ".weight_global_scale": np.float32([7]),
    }
    settings = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    config = compressed("nvfp4-pack-quantized", **settings)
    return config, arrays, E2M1[codes] * spread(scale, 16) / 7


def fp8(block=(24, 48)):
    codes = (400 * steps(N, K)).astype(ml_dtypes.float8_e4m3fn)
    if block is None:
        arrays = {".weight": codes, ".weight_scale": np.array(0.25, np.float32)}
        return {"quant_method": "fp8"}, arrays, spread(codes, 1) / 4
    scale = steps(2, 2, dtype=np.float32)
    expected = spread(codes, 1) * spread(scale, block[1]).repeat(block[0], 0)[:N, :K]
    config = {"quant_method": "fp8", "weight_block_size": block}
    return config, {".weight": codes, ".weight_scale_inv": scale}, expected


def gpt_oss():
    codes, exponents = draw(4, 2, N, K), draw(3, 2, N, K // 32) + 120
    blocks = stream(codes, 4).reshape(2, N, -1, 16)
    arrays = {"_blocks": blocks, "_scales": exponents.astype(np.uint8)}
    return {"quant_method": "mxfp4"}, arrays, E2M1[codes] * 2 ** (spread(exponents) - 127)


def bitsandbytes(shape=(N, 128), nested=False):
    size, table = shape[0] * shape[1], np.float32(jaxq.get_format("nf4").values)
    codes, absmax = draw(4, size + size % 2), steps(-(-size // 64), dtype=np.float32)
    state = {"quant_type": "nf4", "blocksize": 64, "shape": shape}
    arrays = {".weight": (codes[::2] << 4 | codes[1::2]).astype(np.uint8)[:, None]}
    if nested:
        state |= {"nested_blocksize": 16, "nested_offset": 0.5}
        small, levels, above = draw(8, len(absmax)), steps(256, dtype="f4"), steps(4, dtype="f4")
        arrays |= {".weight.nested_quant_map": levels, ".weight.nested_absmax": above}
        absmax = levels[small] * above.repeat(16) + np.float32(0.5)
    arrays |= {
        ".weight.absmax": small.astype(np.uint8) if nested else absmax,
        ".weight.quant_map": table,
        ".weight.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(state).encode(), "u1"),
    }
    expected = table[codes[:size]] * spread(absmax, 64)[:size]
    return {"load_in_4bit": True}, arrays, expected.reshape(shape)


def mlx():
    codes, scales = draw(6, N, K), steps(N, K // G)
    arrays = {".weight": stream(codes, 6, np.uint32), ".scales": scales, ".biases": scales[::-1]}
    config = {"bits": 4, "group_size": 64, "layer": {"bits": 6, "group_size": G}}
    return config, arrays, spread(scales) * codes + spread(scales[::-1])


def write(folder, config, arrays):
    key = "quantization" if "layer" in config else "quantization_config"
    (folder / "config.json").write_text(json.dumps({key: config}))
    named = {f"layer{part}": np.array(array, order="C") for part, array in arrays.items()}
    save_file(named | {"norm.weight": np.ones(3, np.float16)}, folder / "model.safetensors")
    return folder


LAYOUTS = [
    (gptq, {}),
    (gptq, {"bits": 2, "version": "gptq_v2", "size": 64}),
    (gptq, {"bits": 3, "shuffled": True}),
    (gptq, {"bits": 8, "symmetric": True, "size": -1}),
    (awq, {}),
    (compressed_packed, {"shuffled": True}),
    (compressed_packed, {"bits": 3, "symmetric": False}),
    (compressed_int8, {}),
    (compressed_nvfp4, {}),
    (fp8, {}),
    (fp8, {"block": None}),
    (gpt_oss, {}),
    (bitsandbytes, {"nested": True}),
    (bitsandbytes, {"shape": (5, 27)}),
    (mlx, {}),
]


@pytest.mark.usefixtures("narrow_strips")
@pytest.mark.parametrize(("make", "options"), LAYOUTS)
def test_layouts_are_read_losslessly(tmp_path, make, options):
    config, arrays, expected = make(**options)
    tensors = jaxq.load(write(tmp_path, config, arrays))
    assert tensors.keys() == {"layer.weight", "norm.weight"}
    q = tensors["layer.weight"]
    np.testing.assert_allclose(jaxq.dequantize(q), expected, rtol=3e-7, atol=1e-7)
    assert q.axis == -1
    if not options.keys() & {"size", "shape"}:  # Padding counts for much in so small a tensor.
        assert q.nbytes <= 1.15 * sum(array.nbytes for array in arrays.values())


def test_act_order_multiplies(tmp_path):
    config, arrays, expected = gptq(bits=3, shuffled=True)
    q, x = jaxq.load(write(tmp_path, config, arrays))["layer.weight"], steps(2, K, dtype="f4")
    np.testing.assert_allclose(x @ q.T, x @ expected.T, atol=1e-4)


def test_autogptq_files_and_settings_for_one_layer(tmp_path):
    config, arrays, expected = gptq()
    (write(tmp_path, config, arrays) / "model.safetensors").rename(tmp_path / "own.safetensors")
    (tmp_path / "config.json").write_text("{}")
    own = {"bits": 8, "group_size": G, "dynamic": {"-:head": {}, "+:l.yer": {"bits": 4}}}
    own["model_file_base_name"] = "own"
    (tmp_path / "quantize_config.json").write_text(json.dumps(own))
    np.testing.assert_array_equal(jaxq.dequantize(jaxq.load(tmp_path)["layer.weight"]), expected)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (gptq, {"quant_method": "hqq"}, r"config\.json: quant_method='hqq' is not supported"),
        (gptq, {"format": "marlin"}, r"config\.json: checkpoint_format='marlin'"),
        (gptq, {"bits": 8}, r"safetensors, tensor 'layer.weight': .* 12 rows, but bits=8"),
        (gptq, {"group_size": 16}, r"layer.scales has shape \[3, 32\], but .* \[6, 32\]"),
        (gptq, {"group_size": 0}, "group_size=0"),
        (gptq, {"dynamic": {"(": {}}}, "bad pattern"),
        (awq, {"version": "gemv"}, "version='gemv'"),
        (compressed_int8, {"format": "marlin-24"}, "format='marlin-24'"),
        (compressed_int8, {"config_groups": {}}, "no config group targets it"),
        (compressed_int8, {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        (compressed_int8, {"transform_config": {"config_groups": 1}}, "rotates"),
        (fp8, {"weight_block_size": [128, 128]}, r"weight_scale_inv has shape \[2, 2\]"),
        (bitsandbytes, {"load_in_8bit": True}, "load_in_8bit=True"),
        (mlx, {"layer": True}, "not whole groups of 64 codes of 4 bits"),
    ],
)
def test_bad_configs(tmp_path, make, settings, message):
    config, arrays, _ = make()
    with pytest.raises(ValueError, match=message):
        jaxq.load(write(tmp_path, config | settings, arrays))


@pytest.mark.parametrize(
    ("make", "part", "value", "message"),
    [
        (gptq, ".g_idx", 3, "g_idx runs from 0 to 3"),
        (gptq, ".g_idx", 1, "must put 32 inputs in each group"),
        (gptq, ".scales", np.inf, "NaN or Inf"),
        (fp8, ".weight", np.nan, "a code is not a number"),
        (gpt_oss, "_scales", 255, "NaN or Inf"),
        (mlx, ".biases", np.nan, "NaN or Inf"),
        (compressed_nvfp4, ".weight_global_scale", 0, "NaN or Inf"),
        (compressed_nvfp4, ".weight_global_scale", np.inf, "NaN or Inf"),
    ],
)
def test_bad_values(tmp_path, make, part, value, message):
    config, arrays, _ = make()
    arrays[part].flat[0] = value
    with pytest.raises(ValueError, match=rf"safetensors, tensor 'layer.weight': .*{message}"):
        jaxq.load(write(tmp_path, config, arrays))


@pytest.mark.parametrize(("make", "options"), LAYOUTS)
def test_a_missing_or_shortened_part_is_never_misread(tmp_path, make, options):
    config, arrays, _ = make(**options)
    for part, array in arrays.items():
        damaged = [arrays | {part: array[..., 1:]}] if array.ndim else []
        if "g_idx" not in part:  # Without it, groups are in order.
            damaged.append({name: arrays[name] for name in arrays if name != part})
        for each in damaged:
            try:
                loaded = jaxq.load(write(tmp_path, config, each))
            except ValueError as error:
                loaded = str(error)
            # Nothing else says how long the rows are, if they have one scale or a short block.
            is_narrower = part in each and (
                (part == ".weight" and make in (fp8, compressed_int8))
                or (part == ".g_idx" and options.get("size") == -1)
            )
            assert is_narrower or "model.safetensors, tensor 'layer" in loaded, part


def test_tensors_go_straight_to_a_sharding(tmp_path):
    config, arrays, expected = gptq()
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "out")
    rows = jax.NamedSharding(mesh, jax.P("out"))
    folder = write(tmp_path, config, arrays)
    q = jaxq.load(folder, sharding={"layer.weight": rows}.get)["layer.weight"]
    assert q.words.addressable_shards[0].data.shape[-1] == N // 2
    np.testing.assert_array_equal(jaxq.dequantize(q), expected)
