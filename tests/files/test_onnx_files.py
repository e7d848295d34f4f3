"""ONNX initializers, against what ONNX's reference evaluator and ONNX Runtime make of them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import jaxq

RNG = np.random.default_rng


def model_of(nodes, constants, inputs=()):
    values = [
        helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in ("y", *inputs)
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "graph", values[1:], values[:1], initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def draw(dtype, *shape):
    low = 0 if dtype.startswith("uint") else -8
    return RNG(shape).integers(low, low + 16, shape).astype(np.float32).astype(dtype)


def dequantizing(dtype="int4", shape=(64, 35), scales=(2, 35), zero=True, **attributes):
    constants = {"w": draw(dtype, *shape), "s": np.asarray(RNG(0).normal(size=scales), np.float32)}
    if zero:
        constants["z"] = draw(dtype, *scales)
    node = helper.make_node("DequantizeLinear", list(constants), ["y"], **attributes)
    return model_of([node], constants)


def blocked():
    return dequantizing(axis=0, block_size=32)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model" / "m.onnx"


@pytest.mark.usefixtures("narrow_strips")
@pytest.mark.parametrize(
    "model",
    [
        blocked(),
        dequantizing("int4", (4, 56), (56,)),
        dequantizing("uint4", (3, 40), (3, 3), block_size=16),
        dequantizing("int8", (4, 6, 3, 3), (4,), axis=0),
        dequantizing("uint8", (5, 7), ()),
        dequantizing("float8_e4m3fn", (5, 7), (7,), zero=False),
    ],
    ids=["int4", "strips", "uint4", "convolution", "uint8", "fp8"],
)
@pytest.mark.parametrize("external", [False, True])
def test_dequantize_linear(path, model, external):
    (expected,) = ReferenceEvaluator(model).run(None, {})
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=external, size_threshold=0)
    tensors = jaxq.load(path)
    assert list(tensors) == ["w"]
    np.testing.assert_array_equal(jaxq.dequantize(tensors["w"]), expected)


@pytest.mark.parametrize(("bits", "zero"), [(4, None), (4, "float"), (2, "packed"), (8, "packed")])
def test_mat_mul_n_bits(path, bits, zero):
    rng, (width, depth, groups) = RNG(bits), (5, 40, 3)
    constants = {
        "w": rng.integers(256, size=(width, groups, 2 * bits), dtype=np.uint8),
        "s": rng.standard_normal(width * groups, np.float32),
    }
    if zero == "packed":
        constants["z"] = rng.integers(256, size=(width, -(-groups * bits // 8)), dtype=np.uint8)
    elif zero:
        constants["z"] = 15 * rng.random((width, groups), np.float32)
    sizes = {"K": depth, "N": width, "bits": bits, "block_size": 16}
    node = helper.make_node(
        "MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", **sizes
    )
    onnx.save(model_of([node], constants, ["x"]), path)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": np.eye(depth, dtype=np.float32)})
    np.testing.assert_allclose(jaxq.dequantize(jaxq.load(path)["w"]), y.T, rtol=1e-6, atol=1e-6)


def test_other_initializers_come_as_they_are(path):
    """An int32 bias keeps its scale, and so do codes that two nodes scale differently."""
    constants = {
        "bias": draw("int32", 3),
        "w": draw("int4", 3, 3),
        "s": np.array(2, np.float32),
        "t": np.array(3, np.float32),
        "large": draw("bfloat16", 40, 40),
    }
    pairs = ["bias", "s"], ["w", "s"], ["w", "t"]
    model = model_of([helper.make_node("DequantizeLinear", p, [str(p)]) for p in pairs], constants)
    model.graph.initializer.append(
        helper.make_tensor("listed", onnx.TensorProto.INT64, [2], [4, 5])
    )
    onnx.save(model, path)
    loaded = jaxq.load(path)
    assert loaded.pop("listed").tolist() == [4, 5]
    for name, array in constants.items():
        np.testing.assert_array_equal(np.asarray(loaded[name]), array, strict=True)


def test_nodes_in_branches_and_constant_scales(path):
    model = blocked()
    (expected,) = ReferenceEvaluator(model).run(None, {})
    scale = helper.make_node("Constant", [], ["s"], value=model.graph.initializer.pop(1))
    branch = helper.make_graph([scale, model.graph.node.pop()], "branch", [], model.graph.output)
    model.graph.node.append(
        helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)
    )
    onnx.save(model, path)
    np.testing.assert_array_equal(jaxq.dequantize(jaxq.load(path)["w"]), expected)


def test_external_data_stays_inside_the_folder(path):
    onnx.save(blocked(), path, save_as_external_data=True, location="data")
    model, outside = onnx.load(path, load_external_data=False), path.parent.parent / "data"
    path.with_name("data").rename(outside)
    path.with_name("link").symlink_to(outside)
    path.with_name("short").write_bytes(outside.read_bytes()[:-1])
    messages = dict.fromkeys(["../data", str(outside), "link"], "not a file inside")
    for location, message in (messages | {"data": "missing", "short": "past the end"}).items():
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match=rf"m\.onnx, tensor 'w': .*{message}"):
            jaxq.load(path)


def test_linked_files_as_in_the_hubs_cache(path):
    onnx.save(blocked(), path, save_as_external_data=True, location="data")
    for name in ("m.onnx", "data"):
        (path.parent.parent / name).symlink_to(
            path.with_name(name).rename(path.with_name(f"{name}0"))
        )
    assert jaxq.load(path.parent.parent / "m.onnx")["w"].shape == (64, 35)


def test_bad_files(path):
    def refused(data, message):
        path.write_bytes(data if isinstance(data, bytes) else data.SerializeToString())
        with pytest.raises(ValueError, match=rf"m\.onnx.*{message}"):
            jaxq.load(path)

    refused(b"", "not an ONNX model")
    refused(b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer")
    refused(blocked().SerializeToString()[:700], "cut short")
    refused(dequantizing(axis=0, block_size=16), r"'w'.*implies \(4, 35\)")
    refused(dequantizing(axis=2, block_size=32), "'w'.*axis=2")
    model = blocked()
    model.graph.initializer[0].dims[0] = 1 << 50
    refused(model, "'w'.*has 1120 bytes")
    model = blocked()
    model.graph.initializer[1].raw_data = np.full(70, np.inf, np.float32).tobytes()
    refused(model, "'w'.*NaN or Inf")


def test_damage_gives_a_value_error_or_tensors(path):
    whole, rng = np.frombuffer(blocked().SerializeToString(), np.uint8), RNG(0)
    errors = []
    for place in range(120):  # The graph comes first, then the data.
        data = whole.copy()
        data[place] = rng.integers(256)
        path.write_bytes(data)
        try:
            jaxq.load(path)
        except ValueError as error:
            errors.append(str(error))
    assert errors
    assert all("m.onnx" in error for error in errors)
