import jax
import numpy as np
import pytest

from jaxq import TableFormat, decode, dequantize, encode, get_format, quantize

# A scale is rounded up to bfloat16, whose values are at most this far apart.
BFLOAT16_SPACING = 2.0**-7


def shuffled_table(size):
    return TableFormat("shuffled", np.random.default_rng(size).standard_normal(size))


@pytest.mark.parametrize("table", [get_format("nf4"), *map(shuffled_table, [2, 7, 40, 256])])
def test_the_nearest_entry_is_found_on_both_sides_of_every_border(table):
    values = np.array(table.values)
    borders = np.float32(np.convolve(np.sort(values), [0.5, 0.5], "valid"))
    x = np.concatenate([borders, np.nextafter(borders, 9), np.nextafter(borders, -9), [-1e3, 1e3]])
    codes = np.asarray(encode(x, table))
    distances = np.abs(x[:, None] - values)
    np.testing.assert_array_equal(distances[np.arange(len(x)), codes], distances.min(1))
    np.testing.assert_array_equal(decode(codes, table), values[codes])


@pytest.mark.parametrize(("rounding", "expected"), [("even", [-2, 1, 1]), ("away", [-2, 1, 2])])
def test_ties(rounding, expected):
    table = TableFormat("four", [2, -1, 1, -2])
    q = quantize(np.float32([-1.5, 0, 1.5]), table, scale=1, rounding=rounding)
    assert dequantize(q).tolist() == expected


@pytest.mark.parametrize("name", ["nf4", "ternary", "binary"])
def test_stochastic_rounding_is_unbiased(name):
    count, means = 2**14, np.float32([0.3, -0.9, 0, 1, -1])
    w = np.tile(means, (count, 1))
    q = quantize(w, name, scale=1, rounding="stochastic", key=jax.random.key(0))
    five_standard_errors = 5 / np.sqrt(count)
    np.testing.assert_allclose(dequantize(q).mean(0), means, rtol=0, atol=five_standard_errors)


def test_nf4_scales_are_the_largest_magnitude_of_each_64():
    w = np.random.default_rng(0).standard_normal((128, 5), np.float32)
    q = quantize(w, "nf4", scale_dtype=np.float32)
    np.testing.assert_array_equal(q.scale, np.abs(w).reshape(2, 64, 5).max(1))


@pytest.mark.parametrize("values", [[-8, 0, 1], [0, 2, 4], [-4, -2, 0]])
def test_a_lopsided_table_turns_to_face_the_data(values):
    w = np.float32([[3, -3], [0, 0]])
    q = quantize(w, TableFormat("lopsided", values))
    np.testing.assert_allclose(dequantize(q), w, rtol=BFLOAT16_SPACING)


def test_what_a_table_lacks_is_refused():
    table = shuffled_table(7)
    with pytest.raises(ValueError, match="no code"):
        encode([np.nan], table)
    with pytest.raises(ValueError, match="range from 0 to 6"):
        decode([7], table)
    assert np.isnan(jax.jit(lambda code: decode(code, table))(7))
