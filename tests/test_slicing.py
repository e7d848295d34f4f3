"""Parts of a tensor, against NumPy's slices of its values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq

pytestmark = pytest.mark.usefixtures("unoptimized")
OLD, NEW = np.random.default_rng(0).standard_normal((2, 2, 64, 64), np.float32)


@pytest.fixture
def unoptimized():
    jax.config.update("jax_disable_most_optimizations", True)  # Until the end of this module.


@pytest.mark.parametrize(
    ("format", "options", "starts", "sizes"),
    [
        ("int8", {"axis": -1}, (1, 7, 0), (1, 1, 64)),
        ("uint3", {"group_size": 24, "scale_dtype": "float16"}, (0, 0, 5), (2, 64, 3)),
        ("mxfp4", {"axis": -1}, (1, 3, 32), (1, 2, 32)),
        (
            "uint4",
            {"group_size": 16, "scale_format": "uint4", "super_group_size": 32},
            (0, 32, 9),
            (1, 32, 4),
        ),
        ("float8_e4m3fn", {"axis": -1, "scale": 0.002}, (1, 60, 0), (1, 4, 64)),
        ("int4", {"axis": 0}, (0, 5, 6), (2, 2, 1)),
    ],
)
def test_update_and_slice(format, options, starts, sizes):
    part = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
    q, new = jaxq.quantize(OLD, format, **options), jaxq.quantize(NEW[part], format, **options)
    expected = np.array(jaxq.dequantize(q))
    expected[part] = jaxq.dequantize(new)

    @jax.jit
    def round_trip(q, update, *traced):
        at = [*traced]
        at[q.axis] = starts[q.axis]
        updated = jaxq.dynamic_update_slice(q, update, at)
        return jaxq.dequantize(updated), jaxq.dequantize(jaxq.dynamic_slice(updated, at, sizes))

    whole, piece = round_trip(q, NEW[part], *starts)
    np.testing.assert_allclose(whole, expected, atol=1e-6)
    np.testing.assert_allclose(piece, expected[part], atol=1e-6)


@pytest.mark.parametrize("stage", [lambda function: function, jax.jit], ids=["known", "traced"])
def test_a_negative_start_counts_from_the_end(stage):
    q, new = (jaxq.quantize(x, "int8", axis=-1) for x in (OLD[0], NEW[0, :2]))
    floats = jaxq.dequantize(q)
    part = stage(lambda at: jaxq.dynamic_slice(q, (at, 0), (2, 64)))(-3)
    np.testing.assert_array_equal(part[:], jax.lax.dynamic_slice(floats, (-3, 0), (2, 64)))
    whole = stage(lambda at: jaxq.dynamic_update_slice(q, new, (at, 0)))(-3)
    np.testing.assert_array_equal(whole[:], jax.lax.dynamic_update_slice(floats, new[:], (-3, 0)))


def test_donated_tensor_is_updated_in_place():
    q = jaxq.quantize(jnp.zeros((4096, 64)), "int8", axis=-1)
    write = jax.jit(lambda q, x, at: jaxq.dynamic_update_slice(q, x, (at, 0)), donate_argnums=0)
    memory = write.lower(q, NEW[0, :1], 5).compile().memory_analysis()
    assert memory.alias_size_in_bytes == q.nbytes > 100 * memory.temp_size_in_bytes
    assert np.isnan(write(q, np.full((1, 64), np.inf, np.float32), 5)[5]).all()


@pytest.mark.parametrize(
    ("options", "shape", "starts", "error", "message"),
    [
        ({}, (1, 64), (64, 0), IndexError, r"start_indices\[0\]=64 is out of range"),
        ({}, (1, 64), (0.0, 0), TypeError, "pass an integer"),
        ({}, (64,), (0,), ValueError, "does not fit"),
        ({}, (1, 32), (0, 16), ValueError, "split a group of 32"),
        ({"group_size": (32, 32)}, (32, 64), (0, 0), ValueError, "2-D blocks"),
        ({"zero_point": np.ones((64, 2), int)}, (1, 64), (0, 0), ValueError, "same arguments"),
    ],
)
def test_bad_update(options, shape, starts, error, message):
    q = jaxq.quantize(OLD[0], "int4", axis=-1, **{"group_size": 32} | options)
    with pytest.raises(error, match=message):
        jaxq.dynamic_update_slice(q, np.ones(shape, np.float32), starts)
