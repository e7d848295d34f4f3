"""How well a model predicts a text, and how closely it follows another, by llama.cpp's method."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.codes import checks
from jaxq.llm.chunks import chunks as cut
from jaxq.llm.model import Model
from jaxq.support.progress import progress


class Estimate(NamedTuple):
    """A measured value, and its standard error."""

    value: float
    standard_error: float


class Scores(NamedTuple):
    """What `evaluate` measured. The last three are None without `against`.

    Attributes:
        tokens: How many predictions were scored.
        perplexity: The model's.
        base_perplexity: That of `against`.
        kl: The mean of KL(against || model), in nats.
        same_top_token: The share of predictions in which both find the same token likeliest.
    """

    tokens: int
    perplexity: Estimate
    base_perplexity: Estimate | None = None
    kl: Estimate | None = None
    same_top_token: Estimate | None = None


def evaluate(model: Model, text: str, *, against: Model | None = None, chunks: int = 24) -> Scores:
    """Score the second half of each of the first `chunks` runs of 512 tokens.

    Standard errors take the tokens as independent.
    """
    if checks.integer(chunks, "chunks") < 1:
        raise ValueError(f"chunks={chunks} is below 1; pass how many runs of 512 tokens to score")
    runs = cut(model, text, chunks, least=1, spread=False)
    if against is not None and not (
        against.config.vocabulary == model.config.vocabulary
        and np.array_equal(cut(against, text, chunks, least=1, spread=False), runs)
    ):
        raise ValueError("against has other tokens than the model; pass the one it was made from")
    models = [model] if against is None else [model, against]
    measures = [
        np.asarray(_measures(run, *(each.logits(run) for each in models)), np.float64)
        for run in progress(list(runs), "scoring", "chunks")
    ]
    losses, *others = np.concatenate(measures, axis=1)
    kinds: list[Callable[[Any], Estimate]] = [_perplexity, _mean, _mean]
    compared = (kind(values) for kind, values in zip(kinds, others, strict=False))
    return Scores(len(losses), _perplexity(losses), *compared)


@jax.jit
def _measures(tokens: jax.Array, *logits: jax.Array) -> jax.Array:
    """For each scored token: its loss under each model, and with two, the KL and the agreement."""
    half = len(tokens) // 2
    logs = [jax.nn.log_softmax(each[half:-1]) for each in logits]
    rows = [-jnp.take_along_axis(each, tokens[half + 1 :, None], 1)[:, 0] for each in logs]
    if len(logs) == 2:
        own, base = logs
        rows += [(jnp.exp(base) * (base - own)).sum(1), own.argmax(1) == base.argmax(1)]
    return jnp.stack(rows)


def _mean(values: Any) -> Estimate:
    return Estimate(float(values.mean()), float(values.std()) / math.sqrt(max(len(values) - 1, 1)))


def _perplexity(losses: Any) -> Estimate:
    loss, error = _mean(losses)
    perplexity = float(np.exp(loss))
    return Estimate(perplexity, perplexity * error)
