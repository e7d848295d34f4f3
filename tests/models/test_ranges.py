import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq

rng = np.random.default_rng(0)
PARAMS = {
    "first": rng.standard_normal((32, 32), np.float32),
    "rest": rng.standard_normal((2, 32, 32), np.float32) / 6,
}
BATCHES = [rng.standard_normal((rows, 32), np.float32) for rows in (500, 3, 100)]


def apply(p, x):
    return lax.scan(
        lambda h, w: (jax.nn.relu(h @ w), None), jax.nn.relu(x @ p["first"]), p["rest"]
    )[0]


def test_ranges_are_those_of_all_values_in_either_order():
    x = np.concatenate(BATCHES)
    hidden = np.maximum(x @ PARAMS["first"], 0)
    ranges = jaxq.calibrate(apply, PARAMS, iter(BATCHES))
    assert ranges["first"] == (x.min(), x.max())
    largest = max(hidden.max(), (hidden @ PARAMS["rest"][0]).max())
    assert ranges["rest"] == pytest.approx((0, largest))

    clipped = jaxq.calibrate(apply, PARAMS, BATCHES, "percentile", 99)
    assert clipped["first"] == pytest.approx(np.percentile(x, [1, 99]), rel=2**-7)
    assert clipped == jaxq.calibrate(apply, PARAMS, BATCHES[::-1], "percentile", 99)


def test_a_wrapped_model_rounds_to_its_ranges():
    def layer(p, x):
        return x @ p["first"]

    q, x = jaxq.quantize_model(layer, PARAMS, BATCHES[0], format="int8"), BATCHES[1]
    rounded = np.clip(np.rint(x * 100), -55, 200) / 100
    result = jaxq.wrap(layer, activations={"first": (-0.55, 2.0)})(q, x)
    np.testing.assert_allclose(result, rounded @ jaxq.dequantize(q["first"]), atol=1e-4)
    with pytest.raises(ValueError, match="range for frist"):
        jaxq.wrap(layer, activations={"frist": (0, 1)})(q, x)


@pytest.mark.parametrize(("batches", "message"), [([], "empty"), ([BATCHES[1] * np.nan], "NaN")])
def test_bad_batches(batches, message):
    with pytest.raises(ValueError, match=message):
        jaxq.calibrate(apply, PARAMS, batches)


def test_params_may_be_one_weight():
    w, x = jnp.ones((2, 32)), jnp.linspace(0, 1, 32)
    ranges = jaxq.calibrate(jnp.dot, w, [x])
    y = jaxq.wrap(jnp.dot, activations=ranges)(jaxq.quantize(w, "int8", axis=-1), x)
    np.testing.assert_allclose(y, [16, 16], rtol=0.01)


def test_ranges_fit_params_that_are_passed_by_name_or_later():
    def layer(x, params):
        return x @ params["first"]

    q, x = {"first": jaxq.quantize(PARAMS["first"], "int8")}, BATCHES[1]
    wrapped = jaxq.wrap(layer, activations={"first": (0, 255)})
    expected = np.clip(np.rint(x), 0, 255) @ jaxq.dequantize(q["first"])
    for result in (wrapped(x, q), wrapped(x=x, params=q)):
        np.testing.assert_allclose(result, expected, atol=1e-4)
