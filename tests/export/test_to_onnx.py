"""Exported ONNX models, run by ONNX Runtime."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import jaxq
from jaxq.export import onnx_writing, to_onnx

K, N = 80, 12
W = np.random.default_rng(0).standard_normal((K, N), np.float32)
X = np.random.default_rng(1).standard_normal((3, K), np.float32)


def float_model(folder, operator="MatMul", w=W, **saving):
    """`x @ w + bias`, with an old opset and a name that the export would like for itself."""
    kind = helper.np_dtype_to_tensor_dtype(w.dtype)
    x, y = (helper.make_tensor_value_info(name, kind, ["rows", None]) for name in "xy")
    add = helper.make_node("Add", ["w_scale", "bias"], ["y"])
    nodes = {
        "MatMul": [helper.make_node("MatMul", ["x", "w"], ["w_scale"]), add],
        "Gemm": [helper.make_node("Gemm", ["x", "w", "bias"], ["y"], transB=1, alpha=1.0)],
        "Einsum": [helper.make_node("Einsum", ["x", "w"], ["w_scale"], equation="mk,kn->mn"), add],
    }[operator]
    constants = {"w": w.T if operator == "Gemm" else w, "bias": np.ones(N, w.dtype), "spare": W}
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "graph", [x], [y], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=7)
    onnx.save(model, folder / "float.onnx", **saving)
    return folder / "float.onnx"


def run(path, x=X):
    onnx.checker.check_model(path)
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0]


def with_zero_points(bits, groups, size):
    rng = np.random.default_rng(bits)
    codes, zeros = (rng.integers(1 << bits, size=(rows, N)) for rows in (K, groups))
    return jaxq.from_codes(codes, f"uint{bits}", W[:groups] / 2**bits, zeros, group_size=size)


TENSORS = {
    "int4": lambda: jaxq.quantize(W, "int4"),
    "int8": lambda: jaxq.quantize(W, "int8"),
    "ternary": lambda: jaxq.quantize(W, "ternary"),
    "uint3 in 48s": lambda: with_zero_points(3, 2, 48),
    "uint8 in 20s": lambda: with_zero_points(8, 4, 20),
    "fp8": lambda: jaxq.quantize(W, "float8_e4m3fn", group_size="tensor"),
}


@pytest.mark.parametrize("operator", ["MatMul", "Gemm", "Einsum"])
@pytest.mark.parametrize("kind", TENSORS)
def test_onnx_runtime_gets_our_values(tmp_path, kind, operator):
    q, path = TENSORS[kind](), tmp_path / "m.onnx"
    w = q.T if operator == "Gemm" else q
    to_onnx(path, {"w": w, "bias": W[0]}, model=float_model(tmp_path, operator))
    values = np.asarray(jaxq.dequantize(q))
    np.testing.assert_allclose(run(path), X.astype(np.float64) @ values + W[0], atol=2e-5)

    is_n_bits = operator != "Einsum" and kind not in ("uint8 in 20s", "fp8")
    assert onnx.load(path).graph.node[0].op_type == (
        "MatMulNBits" if is_n_bits else "DequantizeLinear"
    )
    again = jaxq.load(path)
    assert again.keys() == {"w_quantized", "bias", "spare"}
    np.testing.assert_array_equal(again["spare"], W)
    back = again["w_quantized"].T if is_n_bits or operator == "Gemm" else again["w_quantized"]
    np.testing.assert_array_equal(back.codes, q.codes)
    np.testing.assert_array_equal(jaxq.dequantize(back), values)


def test_int8_activations(tmp_path):
    q, path = TENSORS["int4"](), tmp_path / "m.onnx"
    to_onnx(path, {"w": q}, model=float_model(tmp_path), activations="int8")
    exact = X @ np.asarray(jaxq.dequantize(q)) + 1
    assert 1e-4 < np.linalg.norm(run(path) - exact) / np.linalg.norm(exact) < 2e-2


def test_a_large_model_has_a_data_file_and_replaces_as_one(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writing, "MOST_INLINE_BYTES", 0)
    source = float_model(tmp_path, save_as_external_data=True, location="float.data")
    (tmp_path / "out").mkdir()
    path, q = tmp_path / "out" / "m.onnx", TENSORS["int8"]()
    for tensors in ({"w": q}, {"bias": W[0]}):
        to_onnx(path, tensors, model=source)
    files = sorted(path.parent.iterdir())
    assert [file.suffix for file in files] == [".onnx", ".data"]

    def fail_for_the_model(draft, target, replace=os.replace):
        if target == path:
            raise OSError("the disk is full")
        replace(draft, target)

    monkeypatch.setattr(os, "replace", fail_for_the_model)
    with pytest.raises(OSError, match="full"):
        to_onnx(path, {"w": q}, model=source)
    assert sorted(path.parent.iterdir()) == files
    np.testing.assert_allclose(run(path), X @ W + W[0], atol=2e-5)


def test_refusals(tmp_path):
    def refused(tensors, message, **options):
        with pytest.raises((TypeError, ValueError), match=message):
            to_onnx(tmp_path / "m.onnx", tensors, model=float_model(tmp_path, **options))
        assert [file.name for file in tmp_path.iterdir()] == ["float.onnx"]

    q, codes = TENSORS["int4"](), np.ones((K, N), np.int8)
    refused({"w": jaxq.from_codes(codes, "nf4", 1.0)}, "w: nf4 does not fit; use int2 to int8")
    refused({"w": jaxq.from_codes(codes, "uint4", 1.0, offset=0.3)}, "w: uint4 has real offsets")
    refused({"w": jaxq.from_codes(codes, "uint4", 1.0, 0.5)}, "w: its zero points are fractions")
    refused({"w": jaxq.from_codes(codes, "int4", 1.0, order=np.arange(K)[::-1])}, "reordered")
    refused({"w": jaxq.from_codes(codes, "int4", 0.1)}, "scale_dtype='float16'", w=W.astype("f2"))
    refused({"w": q.T}, r"w: it has shape \(12, 80\)")
    refused({"w": jaxq.quantize(W[:N], "int4").T}, "transpose of the initializer", w=W[:N])
    refused({"biass": W[0]}, "no initializer of that name; use bias")
    refused({"bias": W[0].astype(np.float64) / 3}, "would be rounded")
    refused({"w": {"a": q}}, "flat dict")
