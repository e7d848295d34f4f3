"""How far rounding moves a model's outputs, in all and for each weight."""

import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp

from jaxq.calibration.subject import Subject, fetched
from jaxq.support.progress import progress
from jaxq.tensors.dequantization import dequantize
from jaxq.tensors.tensor import QuantizedTensor
from jaxq.tracing.mixed import Mixed

Loss = Literal["mse", "kl"]


@functools.partial(jax.jit, static_argnums=2)
def divergence(outputs: list[jax.Array], wanted: list[jax.Array], loss: Loss) -> jax.Array:
    """Half the squared error, or the KL divergence of logits along their last axis."""

    def one(output: jax.Array, target: jax.Array) -> jax.Array:
        output, target = output.astype(jnp.float32), target.astype(jnp.float32)
        if loss == "mse":
            return jnp.square(output - target).sum() / 2
        logs, target_logs = jax.nn.log_softmax(output), jax.nn.log_softmax(target)
        shares = jnp.exp(target_logs)  # A logit that is masked with -inf has none.
        return jnp.where(shares > 0, shares * (target_logs - logs), 0).sum()

    return jnp.sum(jnp.stack(list(map(one, outputs, wanted))))


def effects(
    subject: Subject, tensors: Mapping[str, QuantizedTensor], batches: Sequence[Mixed], loss: Loss
) -> dict[str, float]:
    """Each tensor's share of `divergence`, to second order, from one backward pass a batch.

    Random signs are pulled back from the outputs. The square of their product with a tensor's
    error then has that share as its mean. Squaring each channel's part alone lowers the variance.
    """
    totals = dict.fromkeys(tensors, 0.0)
    for index, batch in enumerate(progress(batches, "measuring effects", "batches")):
        run = functools.partial(subject.outputs, batch=fetched(batch))
        outputs, pull_back = jax.vjp(run, dict(subject.weights))
        (gradients,) = pull_back(_probes(outputs, jax.random.key(index), loss))
        del outputs, pull_back
        for path, q in tensors.items():
            totals[path] += float(_effect(gradients.pop(path), subject.weights[path], q))
    if not all(map(math.isfinite, totals.values())):
        raise ValueError("the model's gradients hold NaN or Inf; check calibration, or pass format")
    # A weight that these batches never reached counts as typical, and not as free.
    typical = statistics.median([t / tensors[path].size for path, t in totals.items() if t] or [1])
    return {path: total or typical * tensors[path].size for path, total in totals.items()}


@functools.partial(jax.jit, static_argnums=2)
def _probes(outputs: list[jax.Array], key: jax.Array, loss: Loss) -> list[jax.Array]:
    """Noise whose covariance is the curvature of `divergence`."""

    def probe(output: jax.Array, key: jax.Array) -> jax.Array:
        noise = jax.random.rademacher(key, output.shape, jnp.float32)
        if loss == "kl":
            shares = jax.nn.softmax(output.astype(jnp.float32))
            noise *= jnp.sqrt(shares)
            noise -= shares * noise.sum(-1, keepdims=True)
        return noise.astype(output.dtype)

    return list(map(probe, outputs, jax.random.split(key, len(outputs))))


@jax.jit
def _effect(gradient: jax.Array, weight: jax.Array, q: QuantizedTensor) -> jax.Array:
    errors = dequantize(q, jnp.float32) - weight
    return jnp.square((gradient * errors).sum(q.axis)).sum() / 2
