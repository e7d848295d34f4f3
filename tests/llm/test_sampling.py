"""Drawn tokens against probabilities from a sort in float64."""

import jax
import numpy as np
import pytest

from jaxq.llm.sampling import make_sampler, sample

LOGITS = np.float32(np.random.default_rng(0).normal(size=20))
DRAWS = 4000


def probabilities(temperature, top_k, top_p):
    order = np.argsort(-LOGITS)[:top_k]
    kept = np.exp((np.float64(LOGITS[order]) - LOGITS.max()) / temperature)
    kept *= np.cumsum(kept) - kept < (top_p or 1) * kept.sum()
    return np.bincount(order, kept / kept.sum(), len(LOGITS))


@pytest.mark.parametrize(
    "options",
    [(0.7, None, None), (1, 5, 0.7), (2, 10**12, 0.9), (1, 1, 0.5), (1, 9, 1e-60), (1e-30, 3, 0.5)],
)
def test_frequencies(options):
    draw = jax.jit(jax.vmap(sample, (None, None, None, 0)))
    tokens = draw(LOGITS, make_sampler(*options, seed=0), 0, np.arange(DRAWS))
    found, expected = np.bincount(tokens, minlength=20) / DRAWS, probabilities(*options)
    assert (np.abs(found - expected) <= 4 * np.sqrt(expected * (1 - expected) / DRAWS)).all()


def test_greedy_takes_the_first_of_the_likeliest():
    for logits in (LOGITS, np.float32([-np.inf, 2, 1, 2]), np.float32([0, 0, 1])):
        assert sample(jax.numpy.asarray(logits), None, 0, 0) == logits.argmax()


def test_only_a_filter_or_a_temperature_turns_sampling_on():
    assert make_sampler(None, None, None, seed=1) is None
    assert make_sampler(0, 5, 0.5, seed=1) is None
    assert make_sampler(None, 5, None, seed=1).temperature == 1
