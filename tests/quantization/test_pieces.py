"""Large arrays take other paths through `quantize` than small ones, for speed and for memory."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq import dequantize, quantize
from jaxq.quantization import from_floats, pieces, ranges
from jaxq.support.fences import FUSES_THROUGH_BARRIERS


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uint4", {"group_size": 64}),
        ("int4", {"axis": -1, "group_size": 50, "fit": "mse"}),
        ("uint8", {"group_size": (32, 16), "fit": "percentile"}),
    ],
)
def test_pieces_give_the_result_of_the_whole(name, options, monkeypatch):
    w = np.random.default_rng(0).standard_normal((128, 100), np.float32)
    whole = quantize(w, name, **options)
    monkeypatch.setattr(ranges, "_CACHED", 0)
    monkeypatch.setattr(pieces, "_TILE_SIZE", 1)
    chex.assert_trees_all_equal(quantize(w[None], name, **options)[0], dequantize(whole))
    monkeypatch.setattr(from_floats, "_HOST_TILE_SIZE", 1)
    chex.assert_trees_all_equal(quantize(w, name, **options), whole)


@pytest.mark.parametrize("axis", [-2, -1])
def test_one_pass_ranges_keep_nan(axis, monkeypatch):
    monkeypatch.setattr(ranges, "_CACHED", 0)
    x = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    x[5, 5], x[40, 40] = np.nan, -np.nan
    low, high = jax.jit(lambda x: ranges.value_range(x, axis, whole=True))(x)
    np.testing.assert_array_equal(high - low, np.ptp(x, axis, keepdims=True))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="XLA:CPU's fusion is what is checked")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("int4", {}),
        ("int5", {"axis": -1}),
        ("int8", {"axis": -1, "group_size": 32}),
        ("int8", {"group_size": 1000}),
        ("mxfp4", {}),
        ("ternary", {}),
        ("iq4_nl", {"axis": -1, "fit": "mse"}),
        ("uint4", {"super_group_size": 256, "fit": "mse"}),
    ],
)
def test_peak_memory_is_under_twice_the_input(name, options):
    w = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    compiled = jax.jit(functools.partial(quantize, format=name, **options)).lower(w).compile()
    memory = compiled.memory_analysis()
    # JAX 0.10 stores the quotients before it compares them with a table.
    most = 1.25 if FUSES_THROUGH_BARRIERS and name == "iq4_nl" else 1
    added = memory.temp_size_in_bytes + memory.output_size_in_bytes
    assert added < most * memory.argument_size_in_bytes
