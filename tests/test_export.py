"""Every public operation lowers for accelerators, without the kernels that are meant for a CPU."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jaxq

W = jax.ShapeDtypeStruct((512, 256), jnp.float32)
BYTES = jax.ShapeDtypeStruct((512, 256), jnp.uint8)
INDEX = jax.ShapeDtypeStruct((), jnp.int32)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def rows(count, dtype=jnp.float32):
    return jax.ShapeDtypeStruct((count, 512), dtype)


def weight(format="int4", shape=W.shape, **options):
    quantize = functools.partial(jaxq.quantize, format=format, **options)
    return jax.eval_shape(quantize, floats(*shape))


def adapted(apply, q):
    return apply({"w": q}, jaxq.lora.init({"w": q}, {"w": 4}, key=jax.random.key(0)))


OPERATIONS = {
    "pack": (lambda codes: jaxq.pack(codes, "uint3"), BYTES),
    "unpack": (lambda data: jaxq.unpack(data, "int4", 511), BYTES),
    "encode": (lambda x: jaxq.encode(x, "float8_e4m3fn"), W),
    "decode": (lambda bits: jaxq.decode(bits, "float8_e5m2"), BYTES),
    "quantize": (lambda w: jaxq.quantize(w, "int4").words, W),
    "quantize by mse": (lambda w: jaxq.quantize(w, "uint4", fit="mse").words, W),
    "quantize by percentile": (lambda w: jaxq.quantize(w, "int8", fit="percentile").words, W),
    "quantize to ternary": (lambda w: jaxq.quantize(w, "ternary", group_size=64).words, W),
    "quantize on two levels": (lambda w: jaxq.quantize(w, "nvfp4").words, W),
    "from_codes": (lambda codes: jaxq.from_codes(codes, "uint8", 0.5, 3).words, BYTES),
    "dequantize": (jaxq.dequantize, weight("float8_e4m3fn")),
    "codes": (lambda q: q.codes, weight()),
    "rows": (lambda q: q[jnp.arange(3)], weight(axis=-1)),
    "dot": (jaxq.dot, rows(1), weight()),
    "dot in bfloat16": (jaxq.dot, rows(64, jnp.bfloat16), weight("int8")),
    "dot in int8": (functools.partial(jaxq.dot, activations="int8"), rows(2), weight("uint4")),
    "dot of a table": (jaxq.dot, rows(1), weight("nf4")),
    "dot of two levels": (jaxq.dot, rows(1), weight("nvfp4")),
    "integer dot": (lambda q: jaxq.dot(q.T, q, preferred_element_type=jnp.int32), weight("int8")),
    "dot of two grouped tensors": (lambda q: q.T @ q, weight()),
    "gradient": (jax.grad(lambda x, q: (x @ q).sum()), rows(4), weight()),
    "gradient in bfloat16": (jax.grad(lambda x, q: (x @ q).sum()), rows(4, "bfloat16"), weight()),
    "einsum": (functools.partial(jaxq.einsum, "mk,kn->nm"), rows(3), weight()),
    "dot_general": (lambda x, q: jaxq.dot_general(q, x, (([0], [1]), ([], []))), rows(3), weight()),
    "ragged_dot": (
        lambda x, q: jaxq.ragged_dot(x, q, jnp.array([5, 3])),
        rows(8),
        weight(shape=(2, 512, 64)),
    ),
    "convolution": (
        lambda x, q: jaxq.conv_general_dilated(x, q, (1,), "SAME"),
        floats(1, 64, 2),
        weight("int8", shape=(128, 64, 3), axis=1),
    ),
    "slice": (lambda q, i: jaxq.dynamic_slice(q, (0, i), (512, 8)).words, weight(), INDEX),
    "update": (
        lambda q, x, i: jaxq.dynamic_update_slice(q, x, (0, i)).words,
        weight(),
        floats(512, 2),
        INDEX,
    ),
    "fake_quantize": (jax.grad(lambda w: (jaxq.fake_quantize(w, "int4") ** 2).sum()), W),
    "wrap": (jaxq.wrap(lambda q, i: q.T[i][None] @ q), weight(), INDEX),
    "lora": (
        lambda q, x: jaxq.wrap(lambda p: x @ p["w"])(adapted(jaxq.lora.attach, q)),
        weight(),
        rows(2),
    ),
    "lora merged": (lambda q: adapted(jaxq.lora.merge, q)["w"], weight()),
    "gptq": (lambda w, h: jaxq.algorithms.gptq(w, h, "int4").words, W, floats(512, 512)),
    "awq": (lambda w, h: h @ jaxq.algorithms.awq(w, h, "int4"), W, floats(512, 512)),
    "hadamard": (lambda w, h: h @ jaxq.algorithms.hadamard(w, h, "int4"), W, floats(512, 512)),
}


def export(platforms, function, *args):
    leaves, structure = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: function(*structure.unflatten(leaves)))
    with jax.default_matmul_precision(None):
        return jax.export.export(flat, platforms=platforms)(*leaves)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_lower(platform, name):
    exported, expected = export([platform], *OPERATIONS[name]), jax.eval_shape(*OPERATIONS[name])
    (result,) = exported.out_avals
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    # By default, an accelerator would round the operands of a float32 product.
    for line in exported.mlir_module().splitlines():
        assert "HIGHEST" in line or not re.search(r"stablehlo.dot_general.*xf32>, ", line)


def test_each_platform_gets_its_own_kernel():
    on_cpu, on_tpu = (export([p], *OPERATIONS["dot"]).mlir_module() for p in ("cpu", "tpu"))
    assert "stablehlo.dot_general" not in on_cpu
    assert "precision = [HIGHEST, HIGHEST]" in on_tpu


def test_one_export_serves_several_platforms():
    x, q = jnp.ones((1, 512)), jaxq.quantize(jnp.ones(W.shape), "int4")
    exported = export(["cpu", "cuda", "tpu"], jaxq.dot, x, q)
    assert exported.call(x, *jax.tree.leaves(q)).tolist() == [[512.0] * 256]
