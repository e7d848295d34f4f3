import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq import algorithms

RNG = np.random.default_rng(0)
# Correlated inputs, a few of them far larger than the rest.
X = RNG.normal(size=(512, 16)) @ RNG.normal(size=(16, 64)) + RNG.normal(size=(512, 64))
X = (X * np.where(np.arange(64) % 29 == 3, 20, 1)).astype(np.float32)
W, H = RNG.normal(size=(64, 24)).astype(np.float32), X.T @ X


def loss(q):
    return np.square(X @ (np.asarray(jaxq.dequantize(q), np.float64) - W)).sum()


def textbook_gptq(w, hessian, scale):
    """Optimal brain quantization as the paper derives it, with the inverse updated at each step."""
    w, inverse, codes = w.astype(np.float64), np.linalg.inv(hessian.astype(np.float64)), 0 * w
    for k in np.argsort(-hessian.diagonal()):
        codes[k] = np.clip(np.rint(w[k] / scale[k]), -8, 7)
        w -= np.outer(inverse[k], w[k] - codes[k] * scale[k]) / inverse[k, k]
        inverse -= np.outer(inverse[k], inverse[k]) / inverse[k, k]
    return codes


@pytest.mark.parametrize("length", [64, 50])
def test_gptq_gives_the_textbook_codes(length):
    w, hessian = W[:length], H[:length, :length]
    scale = RNG.uniform(0.3, 0.5, (2, 24)).astype(np.float32)
    q = algorithms.gptq(w, hessian, "int4", scale=scale, group_size=32, damping=0, refinements=0)
    # Float32 may tip a tie, which then changes the rest of that column.
    assert (q.codes == textbook_gptq(w, hessian, scale.repeat(32, 0))).all(0).sum() >= 23


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4", {}),
        ("uint4", {"scale_format": "uint6", "super_group_size": 64}),
        ("nf4", {}),
        ("mxfp4", {}),
        ("ternary", {}),
        ("float8_e4m3fn", {"group_size": (32, 8)}),
    ],
)
@pytest.mark.slow
def test_gptq_and_importance_lower_the_loss_in_any_format(format, options):
    plain = jaxq.quantize(W, format, **options)
    weighted, fed_back = (
        f(W, H, format, **options) for f in (algorithms.importance, algorithms.gptq)
    )
    assert jax.tree.structure(fed_back) == jax.tree.structure(plain)
    assert loss(weighted) < loss(plain)
    assert loss(fed_back) < 0.7 * loss(weighted)


@pytest.mark.parametrize("hessian", [0 * H, X[:3].T @ X[:3], 2 * np.diag(H.diagonal()) - H])
def test_gptq_recovers_from_a_singular_or_indefinite_hessian(hessian):
    q = algorithms.gptq(W, hessian, "int4", damping=0)
    assert np.isfinite(jaxq.dequantize(q)).all()
    assert np.abs(jaxq.dequantize(q) - W).mean() < 0.5


@pytest.mark.parametrize("name", ["awq", "smoothquant", "outliers"])
def test_a_change_of_basis_lowers_the_loss(name):
    q = getattr(algorithms, name)(W, H, "int4")
    assert loss(q) < 0.75 * loss(jaxq.quantize(W, "int4"))


def test_awq_runs_under_jit_and_passes_options_on():
    awq = functools.partial(algorithms.awq, format="int4", then=algorithms.gptq, damping=0.01)
    assert loss(jax.jit(awq)(W, H)) < 0.7 * loss(algorithms.awq(W, H, "int4"))


def test_hadamard_evens_out_large_rows():
    w = W * np.where(np.arange(64) % 32 == 0, 30, 1)[:, None].astype(np.float32)
    rotated, plain = (
        f(w, np.eye(64), "int4") for f in (algorithms.hadamard, algorithms.importance)
    )
    assert (
        np.square(jaxq.dequantize(rotated) - w).sum()
        < 0.7 * np.square(jaxq.dequantize(plain) - w).sum()
    )


def test_changes_nest_in_one_order_and_on_either_axis():
    inner = functools.partial(algorithms.hadamard, then=algorithms.gptq)
    q = algorithms.outliers(
        W.T, H, "int4", axis=-1, then=functools.partial(algorithms.awq, then=inner)
    )
    assert loss(q.T) < 0.1 * loss(jaxq.quantize(W, "int4"))
    with pytest.raises(ValueError, match="nest them"):
        algorithms.hadamard(W, H, "int4", then=algorithms.awq)


def test_bad_statistics_are_named():
    with pytest.raises(ValueError, match="hessian has shape"):
        algorithms.gptq(W.T, H, "int4")
    with pytest.raises(ValueError, match="hessian must be finite"):
        algorithms.gptq(W, H * np.nan, "int4")
    with pytest.raises(ValueError, match="up to 4096"):  # No saved file may hold a longer run.
        algorithms.hadamard(W, H, "int4", size=8192)
    with pytest.raises(ValueError, match="importance has shape"):
        jaxq.quantize(W, "int4", fit="mse", importance=H.diagonal())


@pytest.mark.parametrize("seed", range(5))
def test_allocate_fits_and_is_near_the_best(seed):
    rng = np.random.default_rng(seed)
    effects = rng.lognormal(0, 2, 5)
    choices = {i: {b: (b, e * 4.0**-b) for b in range(2, 7)} for i, e in enumerate(effects)}
    chosen = np.array(list(algorithms.allocate(choices, 19).values()))
    fitting = np.array([c for c in itertools.product(range(2, 7), repeat=5) if sum(c) <= 19])
    assert chosen.sum() <= 19
    assert effects @ 4.0**-chosen == pytest.approx((4.0**-fitting @ effects).min())


def test_tuning_keeps_the_codes_and_only_a_gain():
    q, batches = jaxq.quantize(W, "int4"), list(X.reshape(32, 16, 64))
    error = jax.jit(lambda w, x: jnp.square(x @ (w - W)).sum())
    tuned = algorithms.tune_scales(error, q, batches, rate=1e-2)
    np.testing.assert_array_equal(tuned.codes, q.codes)
    assert loss(tuned) < 0.8 * loss(q)
    assert algorithms.tune_scales(error, q, batches[:3], rate=10.0) is q
