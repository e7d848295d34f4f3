"""The Hopper kernel against the plain reference. Without that GPU, it is only lowered."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq.kernels.gpu import fits_hopper, has_hopper, hopper_dot
from jaxq.kernels.reference import reference_dot

# Float32 sums of up to 2,000 terms, which tensor cores truncate.
FLOAT32_ROUNDING = 3e-6
CASES = [
    ("int4", 128, 1, 1024, 512, "bfloat16"),
    ("int4", 32, 13, 576, 192, "bfloat16"),
    ("int4", 64, 40, 2048, 256, "bfloat16"),
    ("int4", 128, 300, 1536, 512, "bfloat16"),
    ("int4", 256, 5, 1280, 272 * 64, "bfloat16"),
    ("int4", 128, 64, 512, 272 * 64, "bfloat16"),
    ("int4", 32, 1, 1024, 128, "float32"),
    ("int4", 128, 70, 64, 64, "float32"),
    ("uint4", 32, 9, 1024, 128, "float16"),
    ("uint8", "channel", 3, 1088, 128, "bfloat16"),
    ("int8", "channel", 16, 2048, 256, "bfloat16"),
    ("int8", "tensor", 200, 1024, 512, "bfloat16"),
    ("int8", "channel", 50, 1024, 256, "float32"),
    ("float8_e4m3fn", "channel", 2, 1024, 256, "bfloat16"),
    ("float8_e5m2", 128, 20, 1024, 256, "float32"),
    ("float4_e2m1fn", 32, 4, 512, 128, "float32"),
]
on_hopper = pytest.mark.skipif(not has_hopper(), reason="needs a Hopper GPU")


def operands(format, group_size, rows, depth, columns, dtype):
    x, w = (jax.random.normal(jax.random.key(size), (size, depth)) for size in (rows, columns))
    return x.astype(dtype), jaxq.quantize(w.T, format, group_size=group_size)


@on_hopper
@pytest.mark.parametrize("case", CASES, ids=str)
def test_only_the_result_is_rounded(case):
    x, q = operands(*case)
    assert fits_hopper(q)
    expected = np.asarray(jax.jit(reference_dot)(x, q))
    noise = FLOAT32_ROUNDING * np.abs(expected).max()
    product = np.asarray(x @ q, np.float32)
    np.testing.assert_allclose(product, expected, float(jnp.finfo(x.dtype).eps) / 2, noise)


@on_hopper
@pytest.mark.parametrize("format", ["int4", "uint8", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_every_code_is_decoded_exactly(format):
    every = jaxq.unpack(np.arange(256), format, 256)
    if "float" in format:
        every = jnp.where(jnp.isfinite(jaxq.decode(every, format)), every, 0)
    q = jaxq.from_codes(jnp.resize(every, (64, 257))[:, :256], format, 1.0)
    np.testing.assert_array_equal(jnp.eye(64, dtype=jnp.bfloat16) @ q, jaxq.dequantize(q))


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernel_lowers(case):
    x, q = jax.eval_shape(lambda: operands(*case))
    lowered = jax.jit(hopper_dot).trace(x, q).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()
    assert lowered.out_info.shape == (len(x), q.shape[1])
