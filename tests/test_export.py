"""Every public operation lowers for accelerators, without the kernels that are meant for a CPU."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxq

W = jax.ShapeDtypeStruct((512, 256), jnp.float32)
BYTES = jax.ShapeDtypeStruct((512, 256), jnp.uint8)


def rows(count, dtype=jnp.float32):
    return jax.ShapeDtypeStruct((count, 512), dtype)


def weight(format="int4", **options):
    return jax.eval_shape(functools.partial(jaxq.quantize, format=format, **options), W)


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
}


def export(platforms, function, *args):
    leaves, structure = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: function(*structure.unflatten(leaves)))
    return jax.export.export(flat, platforms=platforms)(*leaves)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_lower(platform, name):
    (result,) = export([platform], *OPERATIONS[name]).out_avals
    expected = jax.eval_shape(*OPERATIONS[name])
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)


def test_each_platform_gets_its_own_kernel():
    on_cpu, on_tpu = (export([p], *OPERATIONS["dot"]).mlir_module() for p in ("cpu", "tpu"))
    assert "stablehlo.dot_general" not in on_cpu
    assert "precision = [HIGHEST, HIGHEST]" in on_tpu


def test_one_export_serves_several_platforms():
    x, q = jnp.ones((1, 512)), jaxq.quantize(jnp.ones(W.shape), "int4")
    exported = export(["cpu", "cuda", "tpu"], jaxq.dot, x, q)
    assert exported.call(x, *jax.tree.leaves(q)).tolist() == [[512.0] * 256]
