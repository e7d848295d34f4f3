"""GGUF files that the gguf package wrote, against its own dequantization."""

import inspect
import struct

import gguf
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq.files.ggml_blocks import BLOCK_TYPES
from jaxq.files.gguf import _open
from jaxq.files.loading import open_tensors


def write(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("numbers", [1, 2, 3])
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_blocks(kind, shape=(3,)):
    """Random bytes for rows of 512 values, drawn again until they are all numbers."""
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (400, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.quants.dequantize(blocks, kind)).max(1)
    usable = blocks[(largest > 1e-20) & (largest < 1e20)]
    data = usable[: np.prod(shape) * 512 // values].reshape(*shape, -1)
    return data, gguf.quants.dequantize(data, kind)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_block_types_are_read_losslessly(tmp_path, kind):
    data, expected = random_blocks(kind, (2, 3) if kind == "MXFP4" else (3,))
    write(tmp_path / "m.gguf", {"w": (data, kind)})
    q = jaxq.load(tmp_path / "m.gguf")["w"]
    np.testing.assert_allclose(jaxq.dequantize(q), expected, rtol=1e-6)
    assert q.axis == -1
    assert q.nbytes <= (1.23 if kind == "TQ1_0" else 1.05) * data.nbytes


@pytest.mark.usefixtures("narrow_strips")
@pytest.mark.parametrize(("kind", "shape"), [("Q4_K", (50,)), ("TQ2_0", (2, 25))])
def test_a_large_tensor_is_read_in_strips(tmp_path, kind, shape):
    data, expected = random_blocks(kind, shape)
    write(tmp_path / "m.gguf", {"w": (data, kind)})
    q = jaxq.load(tmp_path / "m.gguf")["w"]
    np.testing.assert_allclose(jaxq.dequantize(q), expected, rtol=1e-6)


def test_plain_tensors_in_a_split_file(tmp_path):
    w = np.random.default_rng(0).standard_normal((2, 4), np.float32)
    halves = w.astype(jnp.bfloat16)
    tensors = {"a": (w, None), "b": (w.astype("f2"), None), "c": (halves.view(np.uint8), "BF16")}
    write(tmp_path / "m.gguf", tensors, split_max_tensors=2)
    first, second = sorted(tmp_path.iterdir())
    loaded = jaxq.load(tmp_path)
    for name, expected in zip("abc", (w, w.astype("f2"), halves), strict=True):
        np.testing.assert_array_equal(np.asarray(loaded[name]), expected, strict=True)
    with pytest.raises(ValueError, match="one of 2 parts"):
        jaxq.load(second.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(FileNotFoundError, match="00002-of-00002"):
        jaxq.load(first)


def test_a_file_that_is_replaced_between_tensors_is_not_misread(tmp_path):
    write(path := tmp_path / "m.gguf", {"w": (np.ones(8, "f4"), None)})
    tensors = open_tensors(path)
    write(path, {"other": (np.zeros(16, "f4"), None)})
    with pytest.raises(ValueError, match=r"'w'.*changed while it was being read"):
        tensors["w"]


def test_the_package_still_reads_through_the_private_methods_that_we_override(tmp_path):
    """Otherwise a vocabulary would take seconds to read, and a damaged header for ever."""
    parameters = {
        name: list(inspect.signature(getattr(gguf.GGUFReader, name)).parameters)[1:]
        for name in ("_get", "_get_field_parts")
    }
    assert parameters == {
        "_get": ["offset", "dtype", "count", "override_order"],
        "_get_field_parts": ["orig_offs", "raw_type"],
    }
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_array("numbers", list(range(100)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert len(_open(path).fields["numbers"].data) == 1  # The package makes a part of each number.
    assert open_tensors(path).metadata()["numbers"] == list(range(100))


def test_bad_files(tmp_path):
    path, (data, _) = tmp_path / "m.gguf", random_blocks("Q4_0")

    def refused(message):
        with pytest.raises(ValueError, match=rf"m\.gguf.*{message}"):
            jaxq.load(path)

    write(path, {"w": (np.zeros((1, 66), np.uint8), "IQ2_XXS")})
    refused("'w'.*IQ2_XXS is not supported")
    data[1, :2] = 0xFF
    write(path, {"w": (data, "Q4_0")})
    refused("'w'.*NaN")
    whole = path.read_bytes()
    for damaged in (
        whole[:-40],
        whole.replace(struct.pack("<IQ", 5, 3), struct.pack("<IQ", 5, 2**60)),
    ):
        path.write_bytes(damaged)
        refused("claims more than it holds")
    path.write_text("<html>")
    refused("does not start as a GGUF file")
