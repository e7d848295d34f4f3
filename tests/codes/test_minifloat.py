import chex
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxq import FloatFormat, decode, encode
from jaxq.codes.formats import FORMATS

FLOATS = [name for name in FORMATS if name.startswith("float") and hasattr(ml_dtypes, name)]
ALL_16_BITS = np.arange(2**16, dtype=np.uint16)

# NumPy warns when it casts NaN, or overflows.
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def code_points(name):
    dtype = getattr(ml_dtypes, name)
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8)
    return codes, codes.view(dtype).astype(np.float32)


def boundaries(name):
    """Each value, each tie (the one that overflows too), and their float32 neighbours."""
    values = code_points(name)[1].astype(np.float64)
    values = np.unique(np.append(np.abs(values[np.isfinite(values)]), 0))
    step = 2.0 ** (np.floor(np.log2(values[-1])) - ml_dtypes.finfo(np.dtype(name)).nmant)
    values = np.append(values, values[-1] + step)
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [np.inf]]).astype(np.float32)
    points = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])
    return np.concatenate([points, -points])


def assert_encodes(actual, x, name, saturate):
    if name == "float8_e8m0fnu" and ml_dtypes.__version__.startswith(("0.5.", "0.6.")):
        pytest.skip("before 0.7, ml_dtypes rounds every float32 subnormal above 2**-127 up")
    values, x = code_points(name)[1], x.astype(np.float32)
    if saturate:
        largest = values[np.isfinite(values)].max()
        x = np.where(np.isinf(x) & np.isinf(values).any(), x, x.clip(-largest, largest))
    actual, expected = np.asarray(actual), x.astype(name).view(np.uint8)
    assert actual.dtype == np.uint8
    wrong = (actual != expected) & ~(np.isnan(values[actual]) & np.isnan(values[expected]))
    assert not wrong.any(), f"{x[wrong]} gave {actual[wrong]}, not {expected[wrong]}"


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_saturation_keeps_nan_and_a_formats_own_inf(self):
        x = jnp.array([465, -1e9, jnp.inf, -jnp.inf, jnp.nan])
        round_trip = self.variant(lambda x, name: decode(encode(x, name), name), static_argnums=1)
        np.testing.assert_array_equal(round_trip(x, "float8_e4m3fn"), [448, -448] * 2 + [np.nan])
        np.testing.assert_array_equal(
            round_trip(x, "float8_e5m2"), [448, -57344, np.inf, -np.inf, np.nan]
        )


@pytest.mark.parametrize("name", FLOATS)
def test_decode_every_code_point(name):
    codes, expected = code_points(name)
    actual, numbers = np.asarray(decode(codes, name)), ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), ~numbers)
    np.testing.assert_array_equal(
        actual.view(np.uint32)[numbers], expected.view(np.uint32)[numbers]
    )


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("saturate", [False, True])
def test_encode_boundaries_and_every_16_bit_value(name, saturate):
    halves = [ALL_16_BITS.view(dtype).astype(np.float32) for dtype in (np.float16, jnp.bfloat16)]
    anywhere = np.random.default_rng(0).integers(2**32, size=2**16, dtype=np.uint32)
    x = np.concatenate([boundaries(name), *halves, anywhere.view(np.float32)])
    assert_encodes(encode(x, name, saturate), x, name, saturate)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_encode_takes_16_bit_arrays_with_their_subnormals(name, dtype):
    x = ALL_16_BITS.view(dtype)
    assert_encodes(encode(x, name, saturate=False), x, name, saturate=False)


@pytest.mark.parametrize("x64", [False, True])
def test_wide_input_saturates(x64):
    with jax.enable_x64(x64):
        floats = decode(encode([1e300, -np.inf, 1.0], "float8_e5m2"), "float8_e5m2")
        integers = decode(encode([2**31 + 5, -(2**32), 1], "float8_e5m2"), "float8_e5m2")
    assert (floats.dtype, floats.tolist()) == (np.float32, [57344, -np.inf, 1])
    assert integers.tolist() == [57344, -57344, 1]


def test_scalars_and_empty_arrays():
    assert decode(encode(1.5, jnp.float8_e4m3fn), jnp.float8_e4m3fn).tolist() == 1.5
    chex.assert_shape(decode(encode(np.zeros((0, 3)), "float8_e5m2"), "float8_e5m2"), (0, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: encode([1.0], "int4"), ValueError, "not a float format.*jaxq.pack"),
        (lambda: encode([1j], "float8_e5m2"), TypeError, "complex128, but must hold real"),
        (lambda: decode([1.0], "float8_e5m2"), TypeError, "bits has dtype float64"),
        (lambda: decode([16], "float4_e2m1fn"), ValueError, "range from 0 to 15"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("fields", [(2, 2, 1), (3, 0, 3), (1, 2, 0), (3, 3, -2), (4, 2, 100)])
def test_a_users_own_float_rounds_to_its_nearest_value(fields):
    exponent_bits, mantissa_bits, bias = fields
    format = FloatFormat("mine", *fields, "none")
    exponent, mantissa = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 2**mantissa_bits)
    values = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (exponent.clip(1) - bias)
    np.testing.assert_array_equal(decode(np.arange(2 * len(values)), format), [*values, *-values])
    x = np.interp(np.arange(0, len(values), 0.2), np.arange(len(values)), values)
    np.testing.assert_array_equal(encode(x, format), np.abs(x[:, None] - values).argmin(1))
