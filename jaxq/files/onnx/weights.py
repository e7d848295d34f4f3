"""An ONNX model's initializers. The nodes that read them tell which are codes, and their scales."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxq.codes.formats import FORMATS, IntFormat
from jaxq.files.arrays import Array
from jaxq.files.onnx.model import dtype_of, read_array, read_bytes, subgraphs
from jaxq.files.onnx.outline import read_outline
from jaxq.files.packed import from_packed, small_codes
from jaxq.files.problems import reading
from jaxq.files.tensors import Entry, Tensors
from jaxq.quantization.planning import GroupSize
from jaxq.tensors.tensor import QuantizedTensor


class _Operator(NamedTuple):
    """Which inputs hold a weight's parts, and the default axis of a vector of scales."""

    codes: int
    scale: int | None
    zero_point: int
    axis: int


_OPERATORS = {
    "DequantizeLinear": _Operator(0, 1, 2, axis=1),
    "MatMulNBits": _Operator(1, 2, 3, axis=0),
    "QLinearMatMul": _Operator(3, 4, 5, axis=-1),
    "QLinearConv": _Operator(3, 4, 5, axis=0),
    # A later node applies their scale, which ONNX Runtime's quantizer names after the codes.
    "MatMulInteger": _Operator(1, None, 3, axis=-1),
    "ConvInteger": _Operator(1, None, 3, axis=0),
}
_GROUP_INDEX_INPUT = 4


class _Weight(NamedTuple):
    """The TensorProtos that a node takes as one weight, and the node's integer attributes."""

    codes: Any
    scale: Any
    zero_point: Any
    group_of: Any
    attributes: dict[str, int]


def open_onnx(path: Path) -> Tensors:
    """A weight goes by the name of its codes. Other initializers come as they are stored."""
    model = read_outline(path)
    with reading(path):
        plain: dict[str, Any] = {}
        nodes = list(_walk(model.graph, {}, plain))
        weights, parts = _find_weights(nodes)
        entries = {
            name: Entry(path, functools.partial(read_array, tensor, path))
            for name, tensor in plain.items()
            if name not in parts and tensor.data_type != tensor.STRING
        }
        right_operands = {node.input[1] for node, _ in nodes if _multiplies_from_left(node)}
        for name, (node, weight) in weights.items():
            if node.op_type == "MatMulNBits":
                read = functools.partial(_read_n_bits, weight, path)
            else:
                is_in_out = "MatMul" in node.op_type or node.output[0] in right_operands
                read = functools.partial(_read_linear, weight, path, is_in_out)
            entries[name] = Entry(path, read)
    return Tensors(path, entries)


def _walk(
    graph: Any, outer: Mapping[str, Any], initializers: dict[str, Any]
) -> Iterator[tuple[Any, Mapping[str, Any]]]:
    """Each node, with the constants that it can see. A name that branches repeat gains `_`."""
    scope = {**outer, **{tensor.name: tensor for tensor in graph.initializer}}
    for tensor in graph.initializer:
        while tensor.name in initializers:
            tensor.name += "_"
        initializers[tensor.name] = tensor
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            scope[node.output[0]] = node.attribute[0].t
            node.attribute[0].t.name = node.output[0]
        yield node, scope
        for subgraph in subgraphs(node):
            yield from _walk(subgraph, scope, initializers)


def _find_weights(
    nodes: list[tuple[Any, Mapping[str, Any]]],
) -> tuple[dict[str, tuple[Any, _Weight]], set[str]]:
    """A node for each weight, and the names of the parts that nothing else needs."""
    gathered = {node.output[0]: node.input[0] for node, _ in nodes if node.op_type == "Gather"}
    found = [(node, scope, _weight_of(node, scope, gathered)) for node, scope in nodes]
    weights: dict[str, tuple[Any, _Weight]] = {}
    disputed = set()
    for node, _, weight in found:
        if weight and weights.setdefault(weight.codes.name, (node, weight))[1] != weight:
            disputed.add(weight.codes.name)  # Nodes scale the same codes in different ways.
    parts, needed = set(), set()
    for node, scope, weight in found:
        if weight and weight.codes.name not in disputed:
            parts |= {part.name for part in weight[1:4] if part is not None}
        elif node.op_type != "Mul":  # That one applies the scale of a MatMulInteger.
            needed |= {scope[name].name for name in node.input if name in scope}
    return {name: weights[name] for name in weights if name not in disputed}, parts - needed


def _weight_of(node: Any, scope: Mapping[str, Any], gathered: dict[str, str]) -> _Weight | None:
    if (operator := _OPERATORS.get(node.op_type)) is None:
        return None
    inputs = collections.defaultdict(str, enumerate(node.input))
    is_n_bits, name = node.op_type == "MatMulNBits", inputs[operator.codes]
    by_name = name.removesuffix("_quantized") + "_scale"
    scale = scope.get(by_name if operator.scale is None else inputs[operator.scale])
    if scale is not None and math.prod(scale.dims) == 1:
        name = gathered.get(name, name)  # An embedding's rows are looked up first.
    optional = inputs[operator.zero_point], inputs[_GROUP_INDEX_INPUT] if is_n_bits else ""
    codes = scope.get(name)
    if codes is None or scale is None or any(part and part not in scope for part in optional):
        return None
    if dtype_of(codes).name not in FORMATS or not codes.dims:  # Such as an int32 bias.
        return None
    attributes = {"axis": operator.axis} | {each.name: each.i for each in node.attribute}
    attributes.pop("accuracy_level", None)
    zero_point, group_of = (scope[part] if part else None for part in optional)
    return _Weight(codes, scale, zero_point, group_of, attributes)


def _multiplies_from_left(node: Any) -> bool:
    transposes = any(each.name == "transB" and each.i for each in node.attribute)
    return node.op_type in ("MatMul", "Gemm") and not transposes


def _read_linear(weight: _Weight, path: Path, is_in_out: bool) -> QuantizedTensor:
    """`(codes - zero_point) * scale`. Unless blocks decide, groups run along the inputs."""
    shape, format = tuple(weight.codes.dims), FORMATS[dtype_of(weight.codes).name]
    data, scale = read_bytes(weight.codes, path), _read_scale(weight, path)
    rank, block = len(shape), weight.attributes.get("block_size", 0)
    axis = max(rank - 2, 0) if is_in_out else min(1, rank - 1)
    size: GroupSize = "tensor"
    stored = wanted = (1,) * rank
    if block or scale.size != 1:
        if not -rank <= (scaled := weight.attributes["axis"]) < rank or block < 0:
            raise ValueError(
                f"axis={scaled}, block_size={block} do not fit {shape}; export it again"
            )
        scaled %= rank
        if block or rank == 1:
            axis, size = scaled, block or 1
            stored = wanted = (*shape[:axis], -(-shape[axis] // (block or 1)), *shape[axis + 1 :])
        else:
            if axis == scaled or not is_in_out:  # Longer groups need fewer copies of a scale.
                axis = max((a for a in range(rank) if a != scaled), key=lambda a: shape[a])
            size, stored = "channel", (shape[scaled],)
            wanted = tuple(shape[a] if a == scaled else 1 for a in range(rank))
        if scale.shape != stored:
            raise ValueError(
                f"its scale has shape {scale.shape}, but its node implies {stored}; export it again"
            )
    is_signed = isinstance(format, IntFormat) and format.signed
    zero_point = None
    if weight.zero_point is not None:
        zero_point = _sized(read_array(weight.zero_point, path), wanted, "zero point")
        zero_point = zero_point.astype(np.float32)
        if not zero_point.any():
            zero_point = None
        elif isinstance(format, IntFormat):
            zero_point = zero_point.astype(np.int8 if is_signed else np.uint8)
    data, scale = data.view(np.int8) if is_signed else data, scale.reshape(wanted)
    return from_packed(data, shape, format, size, scale, axis=axis, zero_point=zero_point)


def _read_n_bits(weight: _Weight, path: Path) -> QuantizedTensor:
    """`[out, in]`, in whole blocks. Without zero points, the middle code means zero."""
    attributes = {"bits": 4} | weight.attributes
    width, depth, bits, size = (attributes[name] for name in ("N", "K", "bits", "block_size"))
    if bits not in (2, 4, 8) or min(width, depth, size) < 1 or attributes.get("weight_prepacked"):
        raise ValueError(f"MatMulNBits with {attributes} is not supported; quantize it again")
    groups = -(-depth // size)
    data = _sized(read_bytes(weight.codes, path), (width, groups * size * bits // 8), "codes")
    scale = _sized(_read_scale(weight, path), (width, groups), "scales")
    format = f"int{bits}"
    parts: dict[str, Any] = {}
    if weight.zero_point is not None:
        zeros = read_array(weight.zero_point, path)
        if zeros.dtype == np.uint8:
            packed = _sized(zeros, (width, -(-groups * bits // 8)), "zero points")
            zeros = small_codes(packed, bits, groups)
        format, parts["zero_point"] = f"uint{bits}", _sized(zeros, scale.shape, "zero points")
    if weight.group_of is not None:
        parts["group_of"] = read_array(weight.group_of, path)[:depth]
    return from_packed(data, (width, depth), format, size, scale, **parts)


def _read_scale(weight: _Weight, path: Path) -> Array:
    scale = read_array(weight.scale, path)
    return scale.astype(np.float32) if scale.itemsize == 1 else scale


def _sized(array: Array, shape: tuple[int, ...], what: str) -> Array:
    if array.size != math.prod(shape):
        raise ValueError(
            f"it has {array.size} entries of {what}, but its node implies {list(shape)}; "
            "export it again"
        )
    return array.reshape(shape)
