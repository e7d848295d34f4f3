"""The GPU kernels against the plain reference. Without a Hopper GPU, its kernel is only lowered."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxq
from jaxq import gemm
from jaxq.kernels import strategy
from jaxq.kernels.hopper import has_hopper
from jaxq.kernels.reference import reference_dot

# Float32 sums of up to 2,000 terms, which tensor cores truncate.
FLOAT32_ROUNDING = 3e-6
# Beside bfloat16 x, a weight that is scaled before the product keeps 16 bits.
TWO_TERMS = 2.0**-16
FP8_SUMS = 2.0**-11
ZERO_POINT = {"zero_point": np.uint8(3)}
# Format, group size, rows, depth, columns, the dtype of x, and more options.
CODES = [
    ("int4", 128, 1, 1024, 512, "bfloat16"),
    ("int4", 32, 13, 576, 192, "bfloat16"),
    ("int4", 64, 40, 2048, 256, "bfloat16"),
    ("int4", 128, 300, 1536, 512, "bfloat16"),
    ("int4", 256, 5, 1280, 96 * 256, "bfloat16"),
    ("int4", 128, 64, 576, 96 * 256, "bfloat16"),
    ("int4", 32, 1000, 1024, 3072, "bfloat16"),
    ("int4", 128, 2500, 256, 1280, "bfloat16"),
    ("int4", 128, 100, 512, 97 * 64, "bfloat16"),
    ("int4", 32, 1, 1024, 128, "float32"),
    ("int4", 128, 70, 64, 64, "float32"),
    ("uint4", 32, 9, 1024, 128, "float16"),
    ("uint4", 128, 30, 1024, 192, "bfloat16", ZERO_POINT),
    ("uint8", "channel", 3, 1088, 128, "bfloat16"),
    ("uint8", "channel", 600, 576, 3072, "bfloat16", ZERO_POINT),
    ("uint8", "channel", 300, 576, 3072, "float32"),
    ("int8", "channel", 16, 2048, 256, "bfloat16"),
    ("int8", "channel", 1000, 576, 3072, "bfloat16"),
    ("int8", "tensor", 200, 1024, 512, "bfloat16"),
    ("int8", 32, 2, 576, 96 * 256, "float32"),
    ("float8_e4m3fn", "channel", 2, 1024, 256, "bfloat16"),
    ("float8_e4m3fn", (128, 128), 24, 1024, 256, "bfloat16"),
    ("float8_e5m2", 128, 20, 1024, 256, "float32"),
    ("mxfp4", None, 4, 512, 128, "float32"),
]
VALUES = [
    ("nf4", None, 1, 2048, 128, "bfloat16"),
    ("nvfp4", None, 16, 1152, 96 * 256, "bfloat16"),
    ("int3", 32, 600, 768, 3072, "bfloat16"),
    ("uint5", 32, 40, 1024, 192, "float32"),
    ("int6", 16, 3, 512, 64, "float16", {"super_group_size": 256}),
    ("uint2", 64, 7, 500, 128, "bfloat16", ZERO_POINT),
    ("binary", "channel", 20, 1280, 64, "float32"),
    ("uint8", 16, 5, 1024, 128, "float32"),
]
# The formats of a and b, their group size, the shape of a, the columns, and the result's dtype.
PAIRS = [
    ("int8", "int8", "channel", (1, 1024), 256, "bfloat16"),
    ("int8", "int8", "tensor", (3, 7, 576), 192, "float32"),
    ("int8", "int8", "channel", (1000, 1024), 3072, "bfloat16"),
    ("int8", "int8", "channel", (900, 512), 3072, "float32"),
    ("int8", "int8", "channel", (1024,), 96 * 256, "float16"),
    ("float8_e4m3fn", "float8_e4m3fn", "tensor", (16, 2048), 256, "bfloat16"),
    ("float8_e5m2", "float8_e4m3fn", "channel", (1000, 1024), 3072, "bfloat16"),
    ("float8_e4m3fn", "float8_e5m2", "channel", (50, 1088), 128, "bfloat16"),
]
on_hopper = pytest.mark.skipif(not has_hopper(), reason="needs a Hopper GPU")
can_lower = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")


def normal(*shape):
    return jax.random.normal(jax.random.key(sum(shape)), shape)


def operands(format, group_size, rows, depth, columns, dtype, options=None):
    options = dict(options or {})
    if "zero_point" in options:
        options["scale"] = 0.25
    q = jaxq.quantize(normal(depth, columns), format, group_size=group_size, **options)
    return normal(rows, depth).astype(dtype), q


def pair(a_format, b_format, group_size, shape, columns, dtype):
    a = jaxq.quantize(normal(*shape).astype(dtype), a_format, axis=-1, group_size=group_size)
    b = jaxq.quantize(normal(shape[-1], columns).astype(dtype), b_format, group_size=group_size)
    return a, b


def assert_only_rounded(product, expected, noise):
    rounding, expected = float(jnp.finfo(product.dtype).eps) / 2, np.asarray(expected)
    product = np.asarray(product, np.float32)
    np.testing.assert_allclose(product, expected, rounding, noise * np.abs(expected).max())


@pytest.fixture
def lower(monkeypatch):
    """The text of a function's program for a Hopper GPU."""
    for module in (gemm, strategy):
        monkeypatch.setattr(module, "has_hopper", lambda: True)
    return lambda f, *args: jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@on_hopper
@pytest.mark.parametrize("case", CODES + VALUES, ids=str)
def test_only_the_result_is_rounded(case):
    x, q = operands(*case)
    noise = TWO_TERMS if case in VALUES and x.dtype == jnp.bfloat16 else FLOAT32_ROUNDING
    assert_only_rounded(x @ q, jax.jit(reference_dot)(x, q), noise)


@on_hopper
@pytest.mark.parametrize("format", ["int4", "uint8", "float8_e4m3fn", "float8_e5m2fnuz", "int7"])
def test_every_code_is_decoded_exactly(format):
    every = jaxq.unpack(np.arange(256), format, 256)
    if "float" in format:
        every = jnp.where(jnp.isfinite(jaxq.decode(every, format)), every, 0)
    q = jaxq.from_codes(jnp.resize(every, (256, 257))[:, :256], format, 1.0)
    np.testing.assert_array_equal(jnp.eye(256, dtype=jnp.bfloat16) @ q, jaxq.dequantize(q))


@on_hopper
@pytest.mark.parametrize("case", PAIRS, ids=str)
def test_two_tensors_of_bytes(case):
    a, b = pair(*case)
    expected = jax.jit(reference_dot)(jaxq.dequantize(a, jnp.float32), b)
    assert_only_rounded(a @ b, expected, FP8_SUMS if "float" in case[0] else FLOAT32_ROUNDING)


@on_hopper
@pytest.mark.parametrize(("rows", "columns"), [(1, 64), (45, 256), (1000, 3072)])
def test_integer_sums_are_exact(rows, columns):
    a, b = pair("int8", "int8", "channel", (rows, 576), columns, "float32")
    expected = np.asarray(a.codes, np.float64) @ np.asarray(b.codes, np.float64)
    np.testing.assert_array_equal(jaxq.dot(a, b, preferred_element_type=jnp.int32), expected)


@pytest.mark.parametrize(("depth", "columns"), [(70, 3), (16, 16), (48, 32), (1024, 7)])
def test_integer_sums_of_narrow_tiles_are_exact(depth, columns):
    a, b = pair("int8", "int8", "channel", (2, depth), columns, "float32")
    expected = np.int64(a.codes) @ np.int64(b.codes)
    np.testing.assert_array_equal(jaxq.dot(a, b, preferred_element_type=jnp.int32), expected)


@can_lower
@pytest.mark.parametrize("case", CODES + VALUES + PAIRS, ids=str)
def test_the_kernel_lowers(case, lower):
    a, b = jax.eval_shape(functools.partial(pair if case in PAIRS else operands, *case))
    assert lower(jaxq.dot, a, b).count("@mosaic_gpu") == 1


@can_lower
@pytest.mark.parametrize("is_pair", [False, True])
def test_each_shard_gets_the_kernel_but_a_split_operand_does_not(lower, is_pair):
    mesh = jax.make_mesh((2,), ("n",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    a, b = jax.eval_shape(lambda: pair("int8", "int8", "channel", (8, 64), 256, "bfloat16"))
    a = a if is_pair else jax.ShapeDtypeStruct(a.shape, a.dtype)
    columns = PartitionSpec(None, "n")
    by_shards = jax.shard_map(
        jaxq.dot, mesh=mesh, in_specs=(PartitionSpec(), columns), out_specs=columns
    )
    assert "@mosaic_gpu" in lower(by_shards, a, b)
    split = jax.jit(jaxq.dot, in_shardings=(None, NamedSharding(mesh, columns)))
    assert "@mosaic_gpu" not in lower(split, a, b)


@can_lower
@pytest.mark.parametrize("format", ["uint4", "mxfp6"])
def test_the_kernel_lowers_in_x64_mode(lower, format):
    with jax.enable_x64(True):
        x, q = jax.eval_shape(lambda: operands(format, None, 3, 256, 64, "float64"))
        assert "@mosaic_gpu" in lower(jaxq.dot, x, q)


@pytest.mark.parametrize("format", ["int8", "float8_e4m3fn"])
def test_two_tensors_are_rounded_after_the_bias(format):
    a = jaxq.quantize(jnp.ones((8, 64), jnp.bfloat16), format, axis=-1, scale=1.0)
    b = jaxq.quantize(jnp.eye(64, dtype=jnp.bfloat16) + 8, format, scale=1.0)
    assert (jaxq.dot(a, b, bias=-512) == 1).all()


@can_lower
def test_two_tensors_can_be_mapped_and_differentiated(lower):
    a, b = pair("int8", "int8", "channel", (2, 3, 64), 64, "float32")
    expected = jax.jit(reference_dot)(jaxq.dequantize(a), b)
    assert_only_rounded(a @ b, expected, FLOAT32_ROUNDING)
    assert_only_rounded(jax.vmap(jaxq.dot, (0, None))(a, b), expected, FLOAT32_ROUNDING)
    gradient = jax.grad(lambda b: (a @ b).sum(), allow_int=True)(b).scale
    np.testing.assert_allclose(
        np.float32(gradient * b.scale), expected.sum((0, 1))[None], rtol=2e-2, atol=1e-2
    )


@pytest.mark.parametrize(("format", "axis"), [("uint3", -2), ("nvfp4", -1), ("int8", -1)])
def test_bfloat16_tiles(format, axis):
    x, q = normal(40, 330).astype(jnp.bfloat16), jaxq.quantize(normal(330, 410), format, axis=axis)
    product = jax.jit(functools.partial(strategy.matmul, activations=None, platform="cuda"))(x, q)
    assert_only_rounded(product, reference_dot(x, q), TWO_TERMS)
