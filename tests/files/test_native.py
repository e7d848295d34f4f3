"""jaxq's own files."""

import collections
import json
import os
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxq
from jaxq.files.loading import open_tensors

VERSION_1 = Path(__file__).parent / "version_1.safetensors"
Layer = collections.namedtuple("Layer", ["w", "activation"])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.usefixtures("narrow_strips")
@pytest.mark.parametrize(
    ("format", "shape", "options"),
    [
        ("int4", (70, 5), {}),
        ("uint3", (50, 70), {"axis": -1, "group_size": 20}),
        ("int3", (2, 64, 5), {}),  # Its words are the stored bytes, two at a time.
        ("uint6", (5, 16), {"axis": -1, "group_size": 8}),
        ("int8", (3, 301, 2, 4), {"axis": 1, "group_size": "tensor"}),
        ("uint8", (33,), {"scale": 0.1, "zero_point": 7}),
        ("float8_e4m3fn", (40, 21), {"group_size": (16, 8)}),
        ("uint2", (300, 3), {"group_size": 16, "scale_format": "uint4", "super_group_size": 256}),
        ("nvfp4", (40, 3), {}),
        ("mxint8", (40, 3), {}),
        ("binary", (40, 3), {}),
        (jaxq.TableFormat("mine", [-1, 0.1, 3]), (40, 3), {}),
        ("int4", (0, 3), {}),
    ],
    ids=lambda x: getattr(x, "name", x if isinstance(x, str) else ""),
)
def test_tensors_come_back_identical(path, format, shape, options):
    q = jaxq.quantize(normal(*shape).astype(jnp.bfloat16), format, **options)
    jaxq.save(path, q)
    assert_identical(jaxq.load(path), q)


def test_a_mixed_tree_needs_no_template_and_stays_tied(path):
    q, w = jaxq.quantize(normal(64, 64), "int4"), normal(3, 4)
    kinds = [jnp.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, np.complex64, bool]
    tree = {
        "embed": q,
        "head": q,
        "a/b": [w.astype(kind) for kind in kinds],
        "a": {"b": (w.T, None, np.array(2**40), np.float32(1))},
        "embed.codes": {3: 1.5, 10: "text", 2: {}},
    }
    jaxq.save(path, tree)
    loaded = jaxq.load(path)
    assert_identical(loaded, tree)
    assert loaded["embed"] is loaded["head"]
    assert not any(name.startswith("head") for name in load_file(path))


def test_the_documented_layout(path):
    codes = np.array([[5, -8], [-3, 0], [7, 1]])
    jaxq.save(path, {"w": jaxq.from_codes(codes, "int4", np.float32([[0.5, 2]]))})
    stored = load_file(path)
    assert stored["w.codes"].tolist() == [[0x5D, 0x80], [0x0F, 0x09]]
    assert stored["w.scale"].tolist() == [[0.5, 2]]


def test_version_1_still_opens():
    tree = jaxq.load(VERSION_1)
    assert [q.format.name for q in tree["tensors"]] == [
        "int4",
        "uint3",
        "nvfp4",
        "nf4",
        "uint4",
        "int8",
    ]
    for q, values in zip(tree["tensors"], tree["values"], strict=True):
        np.testing.assert_allclose(jaxq.dequantize(q), values, rtol=1e-6, atol=1e-7)
    assert tree["tied"] is tree["tensors"][0]
    assert (tree["step"], tree["fp8"].tolist()) == (7, [0.5, 448])


def test_other_nodes_need_like(path):
    model = {
        "layer": Layer(jaxq.quantize(normal(32, 4), "int4"), jnp.tanh),
        "key": jax.random.key(3),
    }
    jaxq.save(path, model)
    with pytest.raises(ValueError, match="holds a Layer; pass like="):
        jaxq.load(path)
    loaded = jaxq.load(
        path, like={"layer": Layer(normal(32, 4), jnp.sin), "key": jax.random.key(0)}
    )
    assert_identical(loaded["layer"].w, model["layer"].w)
    assert loaded["layer"].activation is jnp.sin
    assert loaded["key"] == model["key"]
    assert list(jaxq.load(path, flat=True)) == ["key", "layer/w", "layer/activation"]
    with pytest.raises(ValueError, match=r"'layer/w'.*like has \(4, 32\)"):
        jaxq.load(path, like={**model, "layer": Layer(normal(4, 32), jnp.sin)})
    with pytest.raises(ValueError, match="differs from like at key"):
        jaxq.load(path, like={"layer": model["layer"]})


def test_shards_and_single_files_replace_each_other(path):
    for scale, shard_bytes, count in [(1, 10**6, 1), (2, 100, 4), (3, 200, 3), (4, 10**6, 1)]:
        tree = [scale * normal(25) + n for n in range(3)]
        jaxq.save(path, tree, shard_bytes=shard_bytes)
        assert len(list(path.parent.iterdir())) == count
        assert_identical(jaxq.load(path), tree)
        assert_identical(jaxq.load(path.parent), tree)


@pytest.mark.parametrize("shard_bytes", [100, 10**6])
def test_a_failed_save_leaves_the_earlier_one(path, monkeypatch, shard_bytes):
    tree = [normal(25), normal(26)]
    jaxq.save(path, tree, shard_bytes=shard_bytes)
    files = sorted(path.parent.iterdir())
    with pytest.raises(TypeError, match="2: a bytes cannot be saved"):
        jaxq.save(path, [normal(30), normal(31), b""], shard_bytes=shard_bytes)

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        jaxq.save(path, [normal(30), normal(31)], shard_bytes=shard_bytes)
    assert sorted(path.parent.iterdir()) == files
    assert_identical(jaxq.load(path), tree)


def test_loading_onto_a_sharding(path):
    tree = {"w": jaxq.quantize(normal(8, 64), "int4", axis=-1), "b": normal(3)}
    jaxq.save(path, tree)
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    loaded = jaxq.load(path, sharding={"w": NamedSharding(mesh, P("x"))}.get)
    assert loaded["w"].words.addressable_shards[0].data.shape == (16, 4)
    chex.assert_trees_all_equal(jax.device_get(loaded), jax.device_get(tree))
    with pytest.raises(KeyError, match="b"):  # The caller's own mistake is no damage to the file.
        jaxq.load(path, sharding=lambda name: {"w": None}[name])


def rewrite(path, change):
    with safe_open(VERSION_1, "numpy") as file:
        description = json.loads(file.metadata()["jaxq"])
    arrays = load_file(VERSION_1)
    change(description, arrays)
    save_file(arrays, path, {"jaxq": json.dumps(description)})


def nested(depth):
    return {"list": [nested(depth - 1)]} if depth else 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d, a: d.update(version=2), "version 2.*upgrade"),
        (lambda d, a: d.update(tree=nested(150)), "nested over 100"),
        (lambda d, a: a.pop("tensors/0.scale"), "'tensors/0'.*missing"),
        (lambda d, a: a["tensors/0.scale"].fill(np.nan), "'tensors/0'.*NaN"),
        (lambda d, a: d["leaves"][2]["tensor"].update(shape=[2**40, 3]), "'tensors/0'.*calls for"),
        (lambda d, a: d["leaves"][2]["tensor"].update(group_size=2**40), "'tensors/0'.*group_size"),
        (lambda d, a: d["leaves"][0]["arrays"][""].update(dtype="object"), "not a type of number"),
    ],
)
def test_bad_files_name_the_tensor_and_the_cause(path, change, message):
    rewrite(path, change)
    with pytest.raises(ValueError, match=f"model.safetensors.*{message}"):
        jaxq.load(path)


def test_truncated_files_and_lfs_pointers(path):
    data = VERSION_1.read_bytes()
    for size in (0, 5, 100, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match="not a valid safetensors"):
            jaxq.load(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        jaxq.load(path)


def test_a_damaged_description_is_refused_or_gives_whole_tensors(path):
    rng = np.random.default_rng(0)
    junk = [None, -1, 0, 3, 2**70, 1.5, True, "x", [], {}, [1], {"kind": "x"}]

    def damage(node):
        while True:
            key = (
                list(node)[rng.integers(len(node))]
                if isinstance(node, dict)
                else rng.integers(len(node))
            )
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.9):
                node[key] = junk[rng.integers(len(junk))]
                return
            node = node[key]

    refusals = []
    for _ in range(150):
        rewrite(path, lambda description, _: damage(description["leaves"][2:8]))
        try:
            tensors = jaxq.load(path)["tensors"]
        except ValueError as error:
            refusals.append(str(error))
            continue
        assert all(np.isfinite(jaxq.dequantize(q)).all() for q in tensors)
    assert len(refusals) > 75
    assert all(str(path) in message for message in refusals)


def test_a_file_that_is_replaced_between_tensors_is_not_misread(path):
    jaxq.save(path, {"a": normal(3), "b": normal(4)})
    tensors = open_tensors(path)
    np.testing.assert_array_equal(tensors["b"], normal(4))
    jaxq.save(path, {"a": normal(9), "b": normal(9)})
    with pytest.raises(ValueError, match=r"'a'.*changed while it was being read"):
        tensors["a"]


def test_a_flat_load_drops_no_leaf(tmp_path):
    tree, path = {"a/b": 1, "a": {"b": 2}}, tmp_path / "tree.safetensors"
    jaxq.save(path, tree)
    assert jaxq.load(path) == tree
    with pytest.raises(ValueError, match="have the path a/b"):
        jaxq.load(path, flat=True)


def test_another_kind_of_file_is_not_called_damaged(tmp_path):
    (tmp_path / "blob").write_bytes(b"GGUF" + bytes(60))
    with pytest.raises(ValueError, match=r"such as \.gguf"):
        jaxq.load(tmp_path / "blob")
