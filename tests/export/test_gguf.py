"""GGUF files that jaxq wrote, as the gguf package reads them."""

import gguf
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq.export import to_gguf
from jaxq.files.ggml_blocks import BLOCK_TYPES, from_blocks

W = np.random.default_rng(0).standard_normal((3, 512), np.float32)


def written(path):
    (tensor,) = gguf.GGUFReader(path).tensors
    return tensor.tensor_type.name, gguf.quants.dequantize(tensor.data, tensor.tensor_type)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_every_type_that_is_read_is_written_back(tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (400, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.quants.dequantize(blocks, kind)).max(1)
    data = blocks[(largest > 1e-20) & (largest < 1e20)][: 3 * 512 // values].reshape(3, -1)
    to_gguf(tmp_path / "m.gguf", {"w": from_blocks(data, name)})
    found, values = written(tmp_path / "m.gguf")
    assert found == name
    np.testing.assert_array_equal(values, gguf.quants.dequantize(data, kind))


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("Q4_0", "int4", {"group_size": 96}),
        ("Q4_0", "int3", {}),
        ("Q4_0", "uint4", {"scale": 0.5, "zero_point": 8}),
        ("Q5_0", "uint4", {"scale": np.float16([[0.3]] * 3), "zero_point": [[3], [8], [15]]}),
        ("Q4_1", "uint4", {}),
        ("Q8_0", "int8", {}),
        ("Q8_0", "int8", {"group_size": (2, 128)}),
        ("Q4_K", "uint4", {"scale_format": "uint6", "super_group_size": 256}),
    ],
)
def test_a_tensor_takes_the_smallest_type_that_is_exact(tmp_path, name, format, options):
    q = jaxq.quantize(W, format, axis=-1, **options)
    to_gguf(tmp_path / "m.gguf", {"w": q})
    found, values = written(tmp_path / "m.gguf")
    assert found == name
    np.testing.assert_allclose(values, jaxq.dequantize(q), atol=5e-7, rtol=0)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: jaxq.quantize(W, "nf4", axis=-1), "values of nf4"),
        (lambda: jaxq.quantize(W, "int4"), "groups run along axis -2"),
        (lambda: jaxq.quantize(W[:, :48], "int4", axis=-1), "whole blocks of 32"),
        (lambda: jaxq.quantize(W, "int4", axis=-1, group_size=16), "groups of 16"),
        (lambda: jaxq.quantize(W * 1e-7, "int8", axis=-1), "float16 would round"),
        (lambda: jaxq.quantize(W * 1e8, "int8", axis=-1), "float16 would round"),
        (
            lambda: jaxq.from_codes(
                np.ones((3, 32), np.int8), "int4", 1.0, axis=-1, order=np.arange(32)[::-1]
            ),
            "reordered",
        ),
    ],
)
def test_refusal_names_what_would_fit_and_keeps_the_file(tmp_path, make, cause):
    (path := tmp_path / "m.gguf").write_bytes(b"earlier")
    with pytest.raises(ValueError, match=rf"w: .*{cause}.*'int4' \(Q4_0\)"):
        to_gguf(path, {"w": make()})
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_full_disk_keeps_the_earlier_file(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    (path := tmp_path / "m.gguf").write_bytes(b"earlier")
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
    with pytest.raises(OSError, match="No space"):
        to_gguf(path, {"w": W})
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_arrays_and_metadata(tmp_path):
    arrays = {"a": W.T, "b": W.astype(jnp.bfloat16), "c": np.arange(3, dtype=">i2")}
    metadata = {"general.alignment": 64, "u": 1, "i": -1, "f": 0.5, "b": True, "n": np.uint8(3)}
    metadata |= {"texts": ["é", ""], "ints": [1, 2], "floats": np.ones(2), "text": "x"}
    to_gguf(tmp_path / "m.gguf", arrays, metadata)
    for name, array in jaxq.load(tmp_path / "m.gguf").items():
        np.testing.assert_array_equal(array, arrays[name])
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    types = ["UINT32", "UINT32", "INT32", "FLOAT32", "BOOL", "UINT8"]
    types += ["STRING", "INT32", "FLOAT64", "STRING"]
    for (key, value), kind in zip(metadata.items(), types, strict=True):
        np.testing.assert_array_equal(fields[key].contents(), value)
        assert fields[key].types[-1].name == kind


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"w": {"inner": W}}, None, "w: it is a dict"),
        ({"w" * 64: W}, None, "up to 63 bytes"),
        ({"w": W.astype(np.uint8)}, None, "w: GGUF has no uint8"),
        ({}, {"key": None}, "'key': pass a string"),
        ({}, {"key": []}, "'key': pass a string"),
        ({}, {"key": [1, "a"]}, "'key': pass a string"),
    ],
)
def test_bad_arguments(tmp_path, tensors, metadata, message):
    with pytest.raises((TypeError, ValueError), match=message):
        to_gguf(tmp_path / "m.gguf", tensors, metadata)
