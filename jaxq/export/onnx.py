"""An ONNX model with quantized weights in the place of its float initializers."""

import collections
import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxq.codes import checks
from jaxq.export.exact import checked_items
from jaxq.export.onnx_nodes import fits_n_bits, for_dequantize, for_n_bits
from jaxq.export.onnx_writing import write_model
from jaxq.files.arrays import FLOATS
from jaxq.files.names import new_name
from jaxq.files.onnx.model import all_graphs, dtype_of, read_array
from jaxq.files.onnx.outline import read_outline
from jaxq.files.problems import existing
from jaxq.files.writing import file_to_write
from jaxq.support.extras import require
from jaxq.support.paths import naming
from jaxq.tensors.dequantization import dequantize
from jaxq.tensors.tensor import QuantizedTensor

_ONNX_DOMAINS = ("", "ai.onnx")
_RUNTIME_DOMAIN = "com.microsoft"
_PARTS = ("quantized", "scale", "zero_point")


def to_onnx(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    *,
    model: str | os.PathLike[str],
    activations: Literal["int8"] | None = None,
) -> None:
    """Write a copy of a float model, with `tensors` in the place of the initializers so named.

    An integer matrix that only MatMul or Gemm reads, with groups along its inputs, runs on ONNX
    Runtime's MatMulNBits. Any other quantized tensor goes through DequantizeLinear.

    Args:
        tensors: Quantized tensors or arrays, each in the shape of its initializer.
        model: The float model's file. `jaxq.load(model)` gives its initializers.
        activations: "int8" lets MatMulNBits round its input too, which is faster.
    """
    onnx = require("onnx", "onnx")
    checks.choice(activations, "activations", (None, "int8"))
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model is a {type(model).__name__}; pass its file, as onnx.save writes it")
    target, source = file_to_write(path), existing(Path(model).expanduser())
    proto = read_outline(source)
    floats = {tensor.name: tensor for tensor in proto.graph.initializer}
    input_axes = _input_axes(proto.graph)

    operands, arrays = {}, {}
    for name, tensor in checked_items(tensors):
        with naming(name):
            dtype = _check_replaces(tensor, name, floats, source)
            if not isinstance(tensor, QuantizedTensor):
                arrays[name] = tensor.astype(dtype, copy=False)
            elif dtype != "bfloat16" and fits_n_bits(tensor, input_axes.get(name)):
                operands[name] = for_n_bits(tensor, dtype)
            else:
                operands[name] = for_dequantize(tensor, dtype)
    proto = _with_opset(proto, max((each.opset for each in operands.values()), default=1), source)

    graph, taken, products = proto.graph, _names(proto.graph), {}
    _remove(graph.initializer, {*operands, *arrays})
    _remove(graph.input, set(operands))
    for name, (constants, attributes, _) in operands.items():
        inputs = [new_name(f"{name}_{part}", taken) for part in _PARTS[: len(constants)]]
        arrays |= dict(zip(inputs, constants, strict=True))
        if "bits" in attributes:
            products[name] = inputs, attributes | {"accuracy_level": 4 if activations else 0}
        else:
            graph.node.insert(
                0, onnx.helper.make_node("DequantizeLinear", inputs, [name], **attributes)
            )
    _use_n_bits(proto, products, taken)
    for name, array in arrays.items():
        graph.initializer.add().CopyFrom(onnx.numpy_helper.from_array(array, name))
    write_model(proto, source, target)


def _check_replaces(tensor: Any, name: str, floats: dict[str, Any], source: Path) -> np.dtype[Any]:
    """Give the dtype of the initializer that `tensor` stands for."""
    if name not in floats:
        near = " or ".join(difflib.get_close_matches(name, floats)) or "a key of jaxq.load(model)"
        raise ValueError(f"{source} has no initializer of that name; use {near}")
    shape, dtype = tuple(floats[name].dims), dtype_of(floats[name])
    if tensor.shape != shape:
        raise ValueError(f"it has shape {tensor.shape}; pass the initializer's, which is {shape}")
    if not isinstance(tensor, QuantizedTensor):
        if not np.array_equal(tensor.astype(dtype), tensor, equal_nan=True):
            raise ValueError(f"it would be rounded to the initializer's {dtype}; cast it first")
    elif dtype.name not in FLOATS or not tensor.size:
        raise ValueError(f"the initializer is {dtype}{list(shape)}, and not weights; leave it out")
    elif shape == shape[::-1] and len(shape) == 2:  # Its shape cannot show that it is transposed.
        own, new = read_array(floats[name], source), np.asarray(dequantize(tensor, np.float32))
        if 2 * np.abs(new.T - own).mean() < np.abs(new - own).mean():
            raise ValueError("it is the transpose of the initializer; pass its .T")
    return dtype


def _input_axes(graph: Any) -> dict[str, int | None]:
    """For each value that serves only as the weight of products, the axis that they contract."""
    uses = collections.defaultdict(set)
    for each in all_graphs(graph):
        for node in each.node:
            for index, name in enumerate(node.input):
                uses[name].add(_contracted_axis(node) if index == 1 else None)
        for value in (*each.output, *(() if each is graph else (*each.input, *each.initializer))):
            uses[value.name].add(None)
    return {name: axes.pop() for name, axes in uses.items() if len(axes) == 1}


def _contracted_axis(node: Any) -> int | None:
    settings = {each.name: each.f or each.i for each in node.attribute}
    transposed = settings.pop("transB", 0)
    is_plain = settings.items() <= {"alpha": 1, "beta": 1, "transA": 0}.items()
    is_product = node.op_type in ("MatMul", "Gemm") and node.domain in _ONNX_DOMAINS
    return (-1 if transposed else -2) if is_product and is_plain else None


def _use_n_bits(
    proto: Any, products: dict[str, tuple[list[str], dict[str, int]]], taken: set[str]
) -> None:
    helper = require("onnx", "onnx").helper
    for graph in list(all_graphs(proto.graph)):
        _remove(graph.value_info, set(products))
        for index, node in reversed(list(enumerate(graph.node))):
            if len(node.input) < 2 or node.input[1] not in products:
                continue
            (x, weight, *bias), (y,) = node.input, node.output
            if any(bias):  # A Gemm's may have any shape that broadcasts.
                y = new_name(f"{y}_product", taken)
                graph.node.insert(index + 1, helper.make_node("Add", [y, *bias], node.output))
            inputs, attributes = products[weight]
            place = {"name": node.name, "domain": _RUNTIME_DOMAIN}
            node.CopyFrom(helper.make_node("MatMulNBits", [x, *inputs], [y], **place, **attributes))
    if products and _RUNTIME_DOMAIN not in (each.domain for each in proto.opset_import):
        proto.opset_import.add(domain=_RUNTIME_DOMAIN, version=1)


def _with_opset(proto: Any, opset: int, source: Path) -> Any:
    onnx = require("onnx", "onnx")
    own = max(
        (each.version for each in proto.opset_import if each.domain in _ONNX_DOMAINS), default=0
    )
    if own < opset:
        try:
            if proto.functions:
                raise RuntimeError("it has local functions")
            proto = onnx.version_converter.convert_version(proto, opset)
        except (
            RuntimeError,
            onnx.version_converter.ConvertError,
            onnx.shape_inference.InferenceError,
        ) as error:
            raise ValueError(
                f"{source} has opset {own}, and could not be raised to the {opset} that these "
                f"tensors need ({error}); export the float model with opset {opset}"
            ) from error
    # Before version 4, each initializer had to be an input too.
    needed = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = max(proto.ir_version, needed, 4)
    return proto


def _names(graph: Any) -> set[str]:
    values = [value for each in all_graphs(graph) for value in (*each.input, *each.initializer)]
    outputs = {name for each in all_graphs(graph) for node in each.node for name in node.output}
    return {value.name for value in values} | outputs


def _remove(values: Any, names: set[str]) -> None:
    for index in reversed(range(len(values))):
        if values[index].name in names:
            del values[index]
