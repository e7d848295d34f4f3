import chex
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxq import dequantize, from_codes, quantize

# A few float32 operations, each good to 2**-24, and possibly fused, make a dequantized value.
FLOAT32_ROUNDING = 1e-6
# A scale is rounded up to bfloat16, whose values are at most this far apart.
BFLOAT16_SPACING = 2.0**-7


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def levels(name):
    """The codes of a format, and the numbers that they mean."""
    if name.startswith("float"):
        codes = np.arange(2 ** ml_dtypes.finfo(np.dtype(name)).bits, dtype=np.uint8)
        values = codes.view(name).astype(np.float64)
        return codes[np.isfinite(values)], values[np.isfinite(values)]
    count = 2 ** int(name[-1])
    codes = np.arange(count) - (count // 2 if name.startswith("int") else 0)
    return codes, codes.astype(np.float64)


def per_value(part, shape, axis, size):
    part = np.zeros([1] * len(shape)) if part is None else np.asarray(part).astype(np.float64)
    return np.take(part, np.arange(shape[axis]) // size, axis, mode="clip")


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_worked_case(self):
        x = jnp.array([0.1, 1.2, -2.5, 6.7, -0.8, 3.4, 8.1, -9.2, 0])
        q = self.variant(lambda x: quantize(x, "int4", scale=0.5))(x)
        assert q.codes.tolist() == [0, 2, -5, 7, -2, 7, 7, -8, 0]
        assert q.words.nbytes == 5
        assert self.variant(dequantize)(q).tolist() == [0, 1, -2.5, 3.5, -1, 3.5, 3.5, -4, 0]

    @chex.variants(with_jit=True, without_jit=True)
    def test_fitted_scales_and_codes(self):
        w = jnp.array([[-4, 16], [1, -4], [2.1, 1]])
        q = self.variant(lambda w: quantize(w, "int4"))(w)
        assert (q.scale.dtype, q.scale.tolist()) == (jnp.bfloat16, [[0.5, -2]])
        assert q.codes.tolist() == [[-8, -8], [2, 2], [4, 0]]

    @chex.variants(with_jit=True, without_jit=True)
    def test_ties_survive_the_division(self):
        # Multiplying by 1/7 in place of dividing makes 45.5 / 7 more than 6.5.
        x, scale = jnp.full((4, 32), 45.5), jnp.full((4, 1), 7.0)
        by_array = self.variant(lambda x, s: quantize(x, "int4", axis=-1, scale=s).codes)
        by_constant = self.variant(lambda x: quantize(x, "int4", scale=7).codes)
        assert (by_array(x, scale) == 6).all()
        assert (by_constant(x) == 6).all()

    @chex.variants(with_jit=True, without_jit=True)
    def test_fp8_saturates(self):
        round_trip = self.variant(lambda x: dequantize(quantize(x, "float8_e4m3fn", scale=1)))
        assert round_trip(jnp.array([448, 465, -1e4])).tolist() == [448, 448, -448]

    @chex.variants(with_jit=True, without_jit=True)
    def test_closed_over_scales_and_zero_points(self):
        scale, zero_point = np.float32([[0.5], [2]]), jnp.array([[8], [1]])
        options = {"scale": scale, "zero_point": zero_point, "group_size": 2}
        q = self.variant(lambda w: quantize(w, "uint4", **options))(jnp.array([[-4.0], [1], [6]]))
        assert q.codes.tolist() == [[0], [10], [4]]
        rebuilt = self.variant(lambda codes: from_codes(codes, "uint4", **options))(q.codes)
        assert dequantize(rebuilt).tolist() == [[-4], [1], [6]]


@pytest.mark.parametrize(
    ("name", "shape", "axis", "group_size"),
    [
        ("int4", (70, 5), None, None),
        ("int4", (3, 7), -1, 2),
        ("int4", (70,), None, 64),
        ("int4", (2, 3, 33), 2, 16),
        ("int4", (5, 2, 3), 0, 1),
        ("int4", (2, 9, 3), 1, "tensor"),
        ("uint4", (3, 130), 1, 100),
        ("uint4", (2, 45, 2, 3), -3, 20),
        ("uint4", (7, 5), -1, "tensor"),
        ("int8", (301, 3), 0, None),
        ("int8", (2, 600), 1, 256),
        ("uint8", (2, 8, 3), None, 3),
        ("float8_e4m3fn", (3, 40), -1, "channel"),
        ("float8_e5m2", (70, 2), 0, 32),
        ("float8_e4m3fnuz", (30,), 0, 7),
        ("float6_e2m3fn", (50, 2), 0, 20),
        ("float4_e2m1fn", (2, 40), 1, 32),
        ("uint1", (40, 2), 0, 16),
        ("int2", (20, 3), 0, 7),
        ("int3", (610, 2), 0, 300),
        ("uint5", (2, 70), 1, 32),
        ("int6", (3, 7), None, 64),
        ("uint7", (110,), 0, 100),
    ],
)
def test_every_value_takes_the_nearest_code(name, shape, axis, group_size):
    w, (codes, values) = normal(*shape), levels(name)
    q = quantize(w, name, axis=axis, group_size=group_size)
    axis = max(-2, -w.ndim) if axis is None else axis
    size = group_size or ("channel" if "8" in name else 32)
    size = shape[axis] if isinstance(size, str) else size
    scale_shape = list(shape)
    scale_shape[axis] = -(-shape[axis] // size)
    assert (q.shape, q.dtype, q.codes.shape) == (shape, w.dtype, shape)
    if group_size == "tensor":
        assert len(np.unique(q.scale)) == 1
    else:
        chex.assert_shape(q.scale, scale_shape)

    scale, offset = (per_value(part, shape, axis, size) for part in (q.scale, q.offset))
    exact = scale * values[np.searchsorted(codes, np.asarray(q.codes))] + offset
    nearest = np.abs(scale[..., None] * values + (offset - w)[..., None]).min(-1)
    slack = FLOAT32_ROUNDING * np.abs(w).max()
    np.testing.assert_allclose(dequantize(q), exact, rtol=0, atol=slack)
    np.testing.assert_allclose(np.abs(exact - w), nearest, rtol=0, atol=slack)

    # The grid covers the data, and is not needlessly coarse.
    widest_gap = np.diff(np.unique(values)).max()
    assert (nearest <= np.abs(scale) * widest_gap / 2 + slack).all()
    reach = 2 * np.abs(w).max() if name.startswith("uint") else np.abs(w).max()
    assert (np.abs(scale) * values.max() <= reach * (1 + 2 * BFLOAT16_SPACING)).all()


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("int4", (70, 5), {}),
        ("int8", (3, 40), {"axis": -1}),
        ("uint4", (70, 5), {}),
        ("int4", (2, 9, 3), {"group_size": "tensor"}),
        ("float8_e4m3fn", (3, 40), {"axis": -1, "group_size": "channel"}),
    ],
)
def test_a_tensors_parts_rebuild_it(name, shape, options):
    w = normal(*shape)
    q = quantize(w, name, **options)
    rebuilt = from_codes(q.codes, name, q.scale, q.zero_point, **options)
    np.testing.assert_array_equal(rebuilt.codes, q.codes)
    slack = FLOAT32_ROUNDING * np.abs(w).max()
    np.testing.assert_allclose(dequantize(rebuilt), dequantize(q), rtol=0, atol=slack)
    again = quantize(w, name, scale=q.scale, zero_point=q.zero_point, **options)
    np.testing.assert_array_equal(again.codes, q.codes)
    exact = from_codes(q.codes, name, q.scale, offset=q.offset, **options)
    chex.assert_trees_all_equal(exact, q)


@pytest.mark.parametrize(
    ("scale_shape", "options", "as_matrix"),
    [
        ((), {}, (1, 1)),
        ((1,), {"group_size": 32}, (1, 1)),
        ((3,), {}, (1, 3)),
        ((1, 3), {}, (1, 3)),
        ((2, 3), {}, (2, 3)),
        ((2, 1), {}, (2, 1)),
        ((40,), {"axis": -1}, (40, 1)),
    ],
)
def test_given_scales_and_zero_points_follow_the_onnx_formula(scale_shape, options, as_matrix):
    rng, w = np.random.default_rng(1), normal(40, 3)
    scale = rng.uniform(0.1, 0.3, scale_shape).astype(np.float32)
    zero_point = rng.integers(4, 12, scale_shape)
    q = quantize(w, "uint4", scale=scale, zero_point=zero_point, **options)
    rows = np.arange(40) // (32 if as_matrix[0] == 2 else 1)
    s, z = (part.reshape(as_matrix).take(rows, 0, mode="clip") for part in (scale, zero_point))
    codes = np.clip(np.rint(w / s) + z, 0, 15)
    assert (q.scale.dtype, q.zero_point.dtype) == (np.float32, np.uint8)
    np.testing.assert_array_equal(q.codes, codes)
    np.testing.assert_array_equal(dequantize(q), (s * (codes - z)).astype(np.float32))


def test_a_scalar_scale_goes_with_a_zero_point_per_channel():
    q = from_codes([[0, 255], [3, 8]], "uint8", 0.5, zero_point=[255, -3])
    assert dequantize(q).tolist() == [[-127.5, 129], [-126, 5.5]]


def test_from_codes_takes_arrays_of_the_formats_dtype():
    values = [0.0, -0.875, 2.0**-9, 448.0]
    q = from_codes(jnp.array(values, jnp.float8_e4m3fn), jnp.float8_e4m3fn, 2, dtype=jnp.float16)
    assert (q.dtype, dequantize(q).tolist()) == (np.float16, [2 * value for value in values])
    q = from_codes(jnp.array([-8, 7], jnp.int4), jnp.int4, np.float16(0.5), jnp.int4(-1))
    assert (q.scale.dtype, dequantize(q).tolist()) == (np.float16, [-3.5, 4])


@pytest.mark.parametrize(
    ("name", "zero_point", "rounding", "x", "expected"),
    [
        ("int4", None, "even", [0.5, 1.5, -2.5, 0.49999997], [0, 2, -2, 0]),
        ("int4", None, "away", [0.5, 1.5, -2.5, 0.49999997], [1, 2, -3, 0]),
        ("uint4", 3, "even", [0.5, 1.5, -2.5, -9], [0, 2, -2, -3]),
        ("float4_e2m1fn", None, "even", [0.25, 1.25, -2.5, 5], [0, 1, -2, 4]),
        ("float4_e2m1fn", None, "away", [0.25, 1.25, -2.5, 5], [0.5, 1.5, -3, 6]),
    ],
)
def test_ties(name, zero_point, rounding, x, expected):
    q = quantize(np.float32(x), name, scale=1, zero_point=zero_point, rounding=rounding)
    assert dequantize(q).tolist() == expected


@pytest.mark.parametrize("name", ["int4", "float4_e2m1fn"])
def test_stochastic_rounding_is_unbiased(name):
    count, means = 2**14, np.float32([2.25, -2.9, 0.1, 3, 1e-20])
    w = np.tile(means, (count, 1))
    first, same, other = (
        dequantize(quantize(w, name, scale=1, rounding="stochastic", key=jax.random.key(seed)))
        for seed in (0, 0, 1)
    )
    five_standard_errors = 5 * 0.5 / np.sqrt(count)
    np.testing.assert_allclose(np.mean(first, 0), means, rtol=0, atol=five_standard_errors)
    assert (np.asarray(first)[:, 3:] == [3, 0]).all()
    assert (first == same).all()
    assert (first != other).any()


@pytest.mark.parametrize(
    ("shape", "name", "options"),
    [
        ((0,), "int4", {}),
        ((0, 8), "uint4", {"zero_point": 8}),
        ((64, 0), "int4", {"fit": "percentile"}),
        ((0, 4, 8), "uint8", {"group_size": "tensor"}),
        ((3, 0), "float8_e5m2", {"axis": -1, "scale": 1.0}),
    ],
)
def test_empty_arrays(shape, name, options):
    q = quantize(np.zeros(shape, np.float32), name, **options)
    assert q.shape == q.codes.shape == dequantize(q).shape == shape
    rebuilt = from_codes(q.codes, name, q.scale, q.zero_point, q.axis, q.group_size)
    assert f"shape={shape}" in repr(rebuilt)


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_bfloat16_weights_get_the_codes_of_their_float32_values(name):
    w = (0.005 * normal(70, 5)).astype(jnp.bfloat16)
    q = quantize(w, name)
    np.testing.assert_array_equal(q.codes, quantize(w.astype(np.float32), name).codes)
    assert (dequantize(q).dtype, dequantize(q, jnp.float32).dtype) == (jnp.bfloat16, np.float32)


@pytest.mark.parametrize("name", ["int4", "uint4", "int8", "float8_e4m3fn"])
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_weights_at_their_dtypes_limit_stay_finite(name, dtype):
    largest = float(jnp.finfo(dtype).max)
    w = (largest * np.array([1, -1, 0.5, 0])).astype(dtype)
    if (name, dtype) == ("uint4", jnp.bfloat16):  # The range is wider than any float32.
        with pytest.raises(ValueError, match="too large for float32"):
            quantize(w, name)
        return
    half_an_int4_step = largest / 15 * (1 + 2 * BFLOAT16_SPACING)
    back = np.asarray(dequantize(quantize(w, name))).astype(np.float64)
    np.testing.assert_allclose(back, w.astype(np.float64), rtol=0, atol=half_an_int4_step)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("int4", {}),
        ("uint4", {"fit": "percentile"}),
        ("int4", {"fit": "mse"}),
        ("int4", {"scale": 0.5}),
        ("float8_e5m2", {"scale": np.ones((4, 64))}),
    ],
)
def test_under_jit_a_non_finite_weight_makes_its_group_nan(name, options):
    round_trip = jax.jit(lambda w: dequantize(quantize(w, name, group_size=32, **options)))
    for bad in (np.nan, np.inf, -np.inf):
        w, spoiled = normal(128, 64), np.zeros((128, 64), bool)
        w[37, 5], spoiled[32:64, 5] = bad, True
        np.testing.assert_array_equal(np.isnan(round_trip(w)), spoiled)


def test_under_jit_a_nan_spoils_a_shared_scale():
    w = normal(128, 64)
    w[-1, -1] = np.nan
    q = jax.jit(lambda w: quantize(w, "int8", group_size="tensor"))(w)
    assert np.isnan(dequantize(q)).all()


@pytest.mark.parametrize(
    ("code", "scale", "offset"), [(16, 1, 0), (1, np.inf, 0), (1, np.nan, 0), (1, 1, -np.inf)]
)
def test_under_jit_bad_parts_give_nan(code, scale, offset):
    build = jax.jit(lambda codes, scale, offset: from_codes(codes, "uint4", scale, offset=offset))
    q = build(jnp.array([code, 2]), jnp.float32(scale), jnp.float32(offset))
    assert np.isnan(dequantize(q)).all()


def test_host_views_give_the_result_of_a_copy():
    w = normal(140, 5)
    for view in (w[::2], np.ascontiguousarray(w[:70].T).T, w[69::-1]):
        chex.assert_trees_all_equal(quantize(view, "int4"), quantize(view.copy(), "int4"))


def test_host_buffers_may_be_overwritten_after_the_call():
    def aligned(dtype, value):  # JAX may alias host memory that is aligned to 64 bytes.
        buffer = np.zeros(4096 + 64, np.uint8)
        array = buffer[-buffer.ctypes.data % 64 :][:4096].view(dtype)[:1024].reshape(1, 1024)
        array[:] = value
        return array

    w, scale, codes = aligned(np.float32, 6), aligned(np.float32, 2), aligned(np.uint8, 4)
    zero_point = aligned(np.uint8, 1)
    tensors = [
        quantize(w, "uint8", scale=scale, zero_point=zero_point),
        from_codes(codes, "uint8", scale, zero_point),
    ]
    w[:] = scale[:] = codes[:] = zero_point[:] = 0
    assert all((dequantize(q) == 6).all() for q in tensors)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("int4", {"fit": "mse"}),
        ("uint4", {"fit": "percentile"}),
        ("uint4", {"scale": 0.25, "zero_point": 8}),
        ("float8_e4m3fn", {"scale_dtype": jnp.float64}),
    ],
)
def test_64_bit_mode_gives_the_same_tensor(name, options):
    w = normal(32, 3).astype(np.float64)
    narrow = dequantize(quantize(w, name, **options))
    with jax.enable_x64():
        q = quantize(w, name, **options)
        wide, rows = dequantize(q), q[jnp.array([31, 0])]
    assert (narrow.dtype, wide.dtype, rows.dtype) == (np.float32, np.float64, np.float64)
    np.testing.assert_array_equal(np.asarray(wide), np.asarray(narrow))
    np.testing.assert_array_equal(np.asarray(rows), np.asarray(narrow)[[31, 0]])


W = np.ones((70, 5), np.float32)
ONE_NAN = np.where(np.arange(350).reshape(70, 5) == 17, np.nan, W)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": "int44"}, ValueError, "unknown; did you mean int4"),
        ({"format": "float8_e8m0fnu"}, ValueError, "no zero or no sign"),
        ({"axis": 2}, ValueError, r"axis=2 is out of range for shape \(70, 5\); use -2 to 1"),
        ({"axis": -3}, ValueError, "axis=-3 is out of range"),
        ({"axis": 1.0}, TypeError, "axis=1.0 is not an integer"),
        ({"group_size": 0}, ValueError, "group_size=0 is below 1"),
        ({"group_size": -1}, ValueError, "group_size=-1 is below 1"),
        ({"group_size": 2.5}, TypeError, "group_size=2.5 is not an integer"),
        ({"group_size": "row"}, ValueError, "use 'channel' or 'tensor'"),
        ({"x": 1.0}, ValueError, "a scalar has no axis"),
        ({"x": W.astype(np.int32)}, TypeError, "x has dtype int32.*from_codes"),
        ({"x": W.astype(np.complex64)}, TypeError, "x has dtype complex64"),
        ({"x": ONE_NAN}, ValueError, r"x must be finite.*nan at index \(3, 2\)"),
        ({"x": ONE_NAN, "scale": 1.0}, ValueError, "x must be finite"),
        ({"x": -np.inf * W}, ValueError, "350 NaN or Inf.*-inf"),
        ({"x": np.full(W.shape, 1e300)}, ValueError, r"1e\+300, too large for float32"),
        ({"scale": np.ones((2, 5))}, ValueError, r"scale has shape \(2, 5\).*needs \(3, 5\)"),
        ({"scale": np.ones(70)}, ValueError, r"scale has shape \(70,\)"),
        ({"scale": np.ones(5), "group_size": "tensor"}, ValueError, r"needs \(1, 1\)"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"scale": 0.0}, ValueError, "scale is 0 for a group"),
        ({"scale": 1j}, TypeError, "scale has dtype complex128"),
        ({"scale": 1.0, "fit": "mse"}, ValueError, "nothing to fit"),
        ({"zero_point": np.ones((2, 2))}, ValueError, r"zero_point has shape \(2, 2\)"),
        (
            {"x": np.ones((2, 1, 1)), "zero_point": [[[1]], [[2]]], "group_size": "tensor"},
            ValueError,
            r"needs \(1, 1, 1\)",
        ),
        ({"format": "float8_e5m2", "zero_point": 1}, ValueError, "takes no zero_point"),
        ({"rounding": "up"}, ValueError, "rounding='up' is unknown"),
        ({"rounding": "stochastic"}, ValueError, "key="),
        ({"fit": "best"}, ValueError, "fit='best' is unknown"),
        ({"percentile": 0.999}, ValueError, "percentile=0.999 is out of range"),
        ({"scale_dtype": jnp.int8}, TypeError, "scale_dtype=int8 is not a float type"),
        ({"scale_dtype": jnp.float8_e8m0fnu}, ValueError, "lacks a sign"),
    ],
)
def test_quantize_refuses_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        quantize(**{"x": W, "format": "int4", **arguments})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"codes": [0, 15]}, ValueError, "from 0 to 15, but int4 codes range from -8 to 7"),
        ({"codes": [0, 2**32]}, ValueError, "from 0 to 4294967296"),
        ({"codes": [0.0, 1.0]}, TypeError, "codes has dtype float64"),
        ({"codes": [0, 0x7F], "format": "float8_e4m3fn"}, ValueError, "NaN or Inf"),
        ({"scale": None}, TypeError, "scale is None"),
        ({"scale": [1.0, 2.0]}, ValueError, r"scale has shape \(2,\)"),
        ({"zero_point": 1, "offset": 1.0}, ValueError, "pass only one"),
        ({"dtype": jnp.int8}, TypeError, "dtype=int8 is not a float type"),
    ],
)
def test_from_codes_refuses_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        from_codes(**{"codes": [0, 1], "format": "int4", "scale": 1.0, **arguments})
