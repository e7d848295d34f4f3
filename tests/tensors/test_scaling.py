"""Scales stored as small codes, on two levels, or for 2-D blocks."""

import chex
import gfloat
import gguf
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats as gfloat_formats

from jaxq import BlockFormat, dequantize, from_codes, get_format, quantize

# A few float32 operations, each good to 2**-24, and possibly fused, make a dequantized value.
FLOAT32_ROUNDING = 1e-6
# The relative error of ggml's own Q4_K quantizer on Gaussian weights.
Q4_K_ERROR = 0.072
ROWS, BLOCKS = 3, 2
INDEX = np.arange(256)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def two_bits(a):
    return a[..., 32 * (INDEX // 128) + INDEX % 32] >> 2 * (INDEX // 32 % 4) & 3


def one_bit(a):
    return a[..., INDEX % 32] >> INDEX // 32 & 1


def nibbles(a, run):
    """Each `run` bytes hold `run` low nibbles, and then as many high ones."""
    runs = a.reshape(ROWS, BLOCKS, -1, run)
    return np.concatenate([runs & 15, runs >> 4], -1).reshape(ROWS, BLOCKS, -1)


def half(a):
    return a.astype(np.uint8).view(np.float16)


def q2_k(sc, qs, d, dmin):
    parts = {"codes": two_bits(qs), "scale": sc & 15, "offset": sc >> 4}
    return "uint2", 16, "uint4", parts | {"super_scale": half(d), "super_offset": -half(dmin)}


def q3_k(hm, qs, sc, d):
    j = np.arange(16)
    scale = nibbles(sc[..., :8], 8) + 16 * (sc[..., 8 + j % 4] >> 2 * (j // 4) & 3) - 32
    codes = two_bits(qs) + 4 * one_bit(hm) - 4
    return "int3", 16, "int6", {"codes": codes, "scale": scale, "super_scale": half(d)}


def q4_k(d, dmin, sc, qs, qh=None):
    a, b, c = np.split(sc, 3, -1)
    parts = {
        "codes": nibbles(qs, 32) + (0 if qh is None else 16 * one_bit(qh)),
        "scale": np.concatenate([a & 63, (c & 15) + 16 * (a >> 6)], -1),
        "offset": np.concatenate([b & 63, (c >> 4) + 16 * (b >> 6)], -1),
        "super_scale": half(d),
        "super_offset": -half(dmin),
    }
    return "uint4" if qh is None else "uint5", 32, "uint6", parts


def q5_k(d, dmin, sc, qh, qs):
    return q4_k(d, dmin, sc, qs, qh)


def q6_k(ql, qh, sc, d):
    codes = nibbles(ql, 64) + 16 * two_bits(qh) - 32
    return "int6", 16, None, {"codes": codes, "scale": sc.astype(np.int8), "super_scale": half(d)}


def iq4_xs(d, sh, sl, qs):
    high = (sh[..., :1] + 256 * sh[..., 1:]) >> 2 * np.arange(8) & 3
    parts = {"codes": nibbles(qs, 16), "scale": nibbles(sl, 1) + 16 * high - 32}
    return "iq4_nl", 32, "int6", parts | {"super_scale": half(d)}


def mxfp4(e, qs):
    return "mxfp4", None, None, {"codes": nibbles(qs, 16), "scale": e.astype(np.uint8)}


def nvfp4(s, qs):
    return "nvfp4", None, None, {"codes": nibbles(qs, 8), "scale": s.astype(np.uint8)}


@pytest.mark.parametrize(
    ("parse", "sizes", "scale_fields"),
    [
        (q2_k, [16, 64, 2, 2], [2, 3]),
        (q3_k, [32, 64, 12, 2], [3]),
        (q4_k, [2, 2, 12, 128], [0, 1]),
        (q5_k, [2, 2, 12, 32, 128], [0, 1]),
        (q6_k, [128, 64, 16, 2], [3]),
        (iq4_xs, [2, 2, 4, 128], [0]),
        (mxfp4, [1, 16], [0]),
        (nvfp4, [4, 32], [0]),
    ],
)
def test_gguf_blocks_are_held_exactly_and_compactly(parse, sizes, scale_fields):
    rng = np.random.default_rng(0)
    fields = [rng.integers(256, size=(ROWS, BLOCKS, size)) for size in sizes]
    for index in scale_fields:  # Keep them finite.
        fields[index] &= 0x7B if parse is nvfp4 else 0xBF
    data = np.concatenate(fields, -1).astype(np.uint8).reshape(ROWS, -1)
    expected = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[parse.__name__.upper()])

    format, group_size, scale_format, parts = parse(*fields)
    parts = {name: part.reshape(ROWS, -1) for name, part in parts.items()}
    q = from_codes(
        format=format, axis=-1, group_size=group_size, scale_format=scale_format, **parts
    )
    np.testing.assert_array_equal(dequantize(q), expected)
    np.testing.assert_array_equal(q.scale_codes, parts["scale"])
    assert q.nbytes <= 1.05 * data.nbytes


@pytest.mark.parametrize(
    ("name", "theirs", "bits"),
    [
        ("mxfp4", "mxfp4_e2m1", 4.25),
        ("mxfp6", "mxfp6_e2m3", 6.25),
        ("mxfp6_e3m2", "mxfp6_e3m2", 6.25),
        ("mxfp8", "mxfp8_e4m3", 8.25),
        ("mxfp8_e5m2", "mxfp8_e5m2", 8.25),
        ("mxint8", "mxint8", 8.25),
    ],
)
def test_mx_formats_match_gfloat(name, theirs, bits):
    w = normal(32, 12) * np.float32(10) ** np.linspace(-25, 35, 12, dtype=np.float32)
    w[:, 0] = 0
    w[:, 1] = np.linspace(-8192, 4096, 32)  # At a power of two, and just below one.
    w[:, 2] = np.linspace(-np.nextafter(np.float32(256), 0), 255, 32)
    w[:, 3] = np.arange(32) / 4  # Ties.
    info = getattr(gfloat_formats, f"format_info_{theirs}")
    expected = [
        gfloat.quantize_block(info, block, gfloat.compute_scale_amax)
        for block in w.T.astype(np.float64)
    ]
    q = quantize(w, name)
    np.testing.assert_array_equal(dequantize(q).T, expected)
    assert (q.format, q.nbytes * 8 / q.size) == (get_format(name), bits)
    assert q.scale_codes[0, 0] == 0
    chex.assert_trees_all_equal(from_codes(q.codes, name, q.scale), q)


@pytest.mark.parametrize(("name", "code", "value"), [("mxfp4", 7, 6), ("mxint8", -128, -2)])
def test_scales_below_float32s_normal_range(name, code, value):
    exponents = np.uint8([0, 1, 6, 7, 127])
    q = from_codes(np.full((5, 32), code), name, exponents[:, None], axis=-1)
    expected = value * 2.0 ** (exponents - 127.0)
    for column in (dequantize(q)[:, 0], q[:][:, 0], q.T[0]):
        np.testing.assert_array_equal(np.asarray(column), expected)


def test_nvfp4_follows_its_specification():
    w = normal(64, 24) * np.float32(10) ** np.linspace(-6, 1, 24, dtype=np.float32)
    blocks = w.reshape(4, 16, 24)
    t = np.abs(w).max() / np.float32(448 * 6)
    s = np.clip(np.abs(blocks).max(1) / 6 / t, 2.0**-6, 448).astype(ml_dtypes.float8_e4m3fn)
    scale = s.astype(np.float32) * t
    codes = np.clip(blocks / scale[:, None], -6, 6).astype(ml_dtypes.float4_e2m1fn).reshape(w.shape)

    q = quantize(w, "nvfp4")
    np.testing.assert_array_equal(q.codes, codes.view(np.uint8))
    np.testing.assert_array_equal(q.scale, scale)
    assert (q.super_scale.tolist(), q.nbytes) == ([[t]], w.size * 4.5 / 8 + 4)
    chex.assert_trees_all_equal(from_codes(codes, "nvfp4", s, super_scale=t), q)
    chex.assert_trees_all_equal(quantize(w, "nvfp4", super_scale=t), q)


def test_two_levels_are_as_accurate_as_q4_k():
    w = normal(512, 128)
    q = quantize(w, BlockFormat("q4_k", "uint4", 32, "uint6", 256), fit="mse")
    assert np.linalg.norm(dequantize(q) - w) <= Q4_K_ERROR * np.linalg.norm(w)
    assert q.nbytes * 8 / q.size == 4.625


@pytest.mark.parametrize(
    ("name", "scale_format"), [("uint4", None), ("uint3", "uint4"), ("int4", "uint6")]
)
def test_two_levels_keep_every_value_within_half_a_step(name, scale_format):
    w = normal(160, 6) * np.float32([1, 1e-6, 1e6, 1, 1, 0]) + np.float32([0, 0, 0, 10, -10, 0])
    w[32:64] *= 1e-3
    q = quantize(w, name, super_group_size=128, scale_format=scale_format)
    step = np.abs(np.repeat(q.scale, 32, 0))
    assert (np.abs(dequantize(q) - w) <= step / 2 + FLOAT32_ROUNDING * np.abs(w).max(0)).all()
    assert q.super_scale.shape == (2, 6)
    parts = {"offset": q.offset_codes, "super_offset": q.super_offset, "super_scale": q.super_scale}
    sizes = {"scale_format": q.scale_format, "super_group_size": q.super_group_size}
    chex.assert_trees_all_equal(from_codes(q.codes, name, q.scale_codes, **parts, **sizes), q)


@pytest.mark.parametrize(("axis", "fit"), [(-2, "minmax"), (-1, "percentile")])
def test_each_2d_block_is_fitted_to_its_own_values(axis, fit):
    w, options = normal(2, 70, 21), {"axis": axis, "group_size": (32, 8)}
    q = quantize(w, "int8", fit=fit, percentile=100, scale_dtype=jnp.float32, **options)
    largest = np.maximum.reduceat(np.maximum.reduceat(np.abs(w), [0, 32, 64], 1), [0, 8, 16], 2)
    np.testing.assert_array_equal(q.scale, largest / np.float32(127))
    assert (q.group_size, q.mT.group_size, q.nbytes - q.words.nbytes) == ((32, 8), (8, 32), 72)

    scale = np.asarray(q.scale).repeat(32, 1).repeat(8, 2)[:, :70, :21]
    np.testing.assert_array_equal(q.codes, np.rint(w / scale))
    np.testing.assert_array_equal(dequantize(q), scale * q.codes)
    np.testing.assert_array_equal(dequantize(q.T), (scale * q.codes).T)
    chex.assert_trees_all_equal(from_codes(q.codes, "int8", q.scale, **options), q)


def test_cutting_through_a_2d_block_raises():
    q = quantize(normal(32, 200), "int8", group_size=(32, 128))
    with pytest.raises(ValueError, match="no longer fit"):
        dequantize(jax.tree.map(lambda leaf: leaf[:, : leaf.shape[1] // 2], q))


@pytest.mark.parametrize(
    ("name", "options", "spoiled"),
    [
        ("mxfp4", {}, np.s_[32:64, 5]),
        ("nvfp4", {}, np.s_[:]),
        ("uint4", {"super_group_size": 64}, np.s_[:64, 5]),
        ("ternary", {"group_size": 8}, np.s_[32:40, 5]),
        ("nf4", {"group_size": (32, 4)}, np.s_[32:64, 4:8]),
    ],
)
def test_under_jit_a_non_finite_weight_spoils_what_shares_its_scale(name, options, spoiled):
    round_trip = jax.jit(lambda w: dequantize(quantize(w, name, **options)))
    for bad in (np.nan, np.inf, -np.inf):
        w, expected = normal(128, 64), np.zeros((128, 64), bool)
        w[37, 5], expected[spoiled] = bad, True
        np.testing.assert_array_equal(np.isnan(round_trip(w)), expected)


@pytest.mark.parametrize(
    ("format", "arguments", "message"),
    [
        ("mxfp4", {"scale": 0.3}, "holds 0.3.*cannot store"),
        ("mxfp4", {"scale": np.uint8(255)}, "scale must be finite"),
        ("mxfp4", {"super_scale": 1.0}, "one level of scales"),
        ("nvfp4", {"super_group_size": 64}, "nvfp4 fixes"),
        ("int4", {"scale": 200, "super_scale": 1.0}, "holds 200.*'int8'"),
        ("int4", {"super_group_size": 64}, "needs super_scale"),
        ("int4", {"super_scale": np.ones((2, 3)), "group_size": 32}, r"needs \(1, 3\)"),
        ("uint4", {"offset": 1, "super_scale": 1.0}, "super_offset goes with"),
        ("int4", {"scale": np.ones((2, 3)), "group_size": (32, 2)}, r"\(32, 2\) needs \(2, 2\)"),
        ("int4", {"group_size": (2, 2, 2)}, r"\(rows, columns\)"),
        ("nf4", {"zero_point": 1}, "takes no zero_point"),
        ("binary", {}, "holds a 0"),
    ],
)
def test_bad_parts_are_refused(format, arguments, message):
    with pytest.raises(ValueError, match=message):
        from_codes(np.zeros((64, 3), np.int8), format, **{"scale": 1.0, **arguments})


def test_a_scale_too_large_for_its_format_is_an_error():
    with pytest.raises(ValueError, match="too large for scales of scale_format='float8_e4m3fn'"):
        quantize(np.full(32, 1e4, np.float32), "int4", scale_format="float8_e4m3fn")
