import itertools

import numpy as np
import pytest

from jaxq import dequantize, quantize

# Scales come from float32 sums of up to a hundred terms.
FLOAT32_ROUNDING = 1e-5


def weights(size):
    w = np.random.default_rng(0).standard_t(2, (size, 60)).astype(np.float32)
    return w * np.float32(10) ** np.linspace(-25, 25, 60, dtype=np.float32)


def squared_error(w, name):
    q = quantize(w, name, group_size="channel", scale_dtype=np.float32)
    assert q.codes.dtype == np.int8
    np.testing.assert_array_equal(dequantize(q), q.scale * q.codes)
    return np.square(np.asarray(dequantize(q), np.float64) - w).sum(0)


@pytest.mark.parametrize(("name", "codes"), [("ternary", [-1, 0, 1]), ("binary", [-1, 1])])
def test_no_choice_of_codes_and_scale_does_better(name, codes):
    w = weights(7).astype(np.float64)
    every = np.array([c for c in itertools.product(codes, repeat=7) if any(c)])
    kept = np.square(every @ w) / np.square(every).sum(1, keepdims=True)
    least = np.square(w).sum(0) - kept.max(0)
    np.testing.assert_allclose(squared_error(weights(7), name), least, FLOAT32_ROUNDING)


@pytest.mark.parametrize("size", [21, 32, 100])
def test_ternary_keeps_the_best_number_of_values(size):
    w = weights(size).astype(np.float64)
    sums = np.sort(np.abs(w), 0)[::-1].cumsum(0)
    least = np.square(w).sum(0) - (sums**2 / np.arange(1, size + 1)[:, None]).max(0)
    np.testing.assert_allclose(squared_error(weights(size), "ternary"), least, FLOAT32_ROUNDING)
