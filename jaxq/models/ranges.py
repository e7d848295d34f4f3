"""The ranges of the activations that meet each weight."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.codes import checks
from jaxq.models.usage import watch
from jaxq.tracing.mixed import jit_arrays
from jaxq.tracing.policy import Policy
from jaxq.tracing.view import View
from jaxq.tracing.weights import is_matrix, is_weight
from jaxq.tracing.wrapping import flatten_arguments

Method = Literal["minmax", "percentile"]

# A histogram has a bin for each bfloat16, so it needs no range, and resolves 1 part in 128.
_BIN_STARTS = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
_BIN_ORDER = np.concatenate([np.arange(0xFFFF, 0x7FFF, -1), np.arange(0x8000)])


@dataclasses.dataclass
class _Seen:
    low: float = np.inf
    high: float = -np.inf
    counts: Any = 0

    def range(self, percentile: float) -> tuple[float, float]:
        if percentile == 100:
            return self.low, self.high
        below = np.cumsum(self.counts[_BIN_ORDER])
        tail = (below[-1] - 1) * (1 - percentile / 100)
        bins = _BIN_ORDER[np.searchsorted(below, [tail, below[-1] - 1 - tail], side="right")]
        middles = (_BIN_STARTS[bins].view(np.uint32) | 0x8000).view(np.float32)
        low, high = np.clip(middles, self.low, self.high).tolist()
        return low, high


@dataclasses.dataclass
class _Recorder(Policy):
    """Sends each product's input to the host, which works inside loops and branches too."""

    histograms: bool = False
    seen: dict[str, _Seen] = dataclasses.field(default_factory=dict)
    lock: Any = dataclasses.field(default_factory=threading.Lock)

    def on_product(self, view: View, contracted: list[int], x: jax.Array) -> None:
        if x.size:
            jax.debug.callback(functools.partial(self._record, view.path), x.astype(jnp.float32))

    def _record(self, path: str, x: Any) -> None:
        values = np.asarray(x).ravel()
        with self.lock:
            seen = self.seen.setdefault(path, _Seen())
            seen.low = float(np.minimum(seen.low, values.min()))
            seen.high = float(np.maximum(seen.high, values.max()))
            if self.histograms:
                seen.counts += np.bincount(values.view(np.uint32) >> 16, minlength=1 << 16)


def calibrate(
    apply: Callable[..., Any],
    params: Any,
    batches: Iterable[Any],
    method: Method = "minmax",
    percentile: float = 99.99,
) -> dict[str, tuple[float, float]]:
    """The range of the input to each weight's products, for `wrap(apply, activations=ranges)`.

    Args:
        params: Float or quantized.
        batches: Each is the argument that follows `params`, or a tuple of the arguments.
        method: "minmax" covers every value, and "percentile" clips each end at `percentile`.
    """
    checks.choice(method, "method", get_args(Method))
    checks.percentile(percentile)
    paths, leaves, _ = flatten_arguments((params,), {})
    structure = jax.tree.structure(params, is_weight)
    names = [path if is_matrix(leaf) else None for path, leaf in zip(paths, leaves, strict=True)]
    recorder = _Recorder(on_dequantize="allow", histograms=method == "percentile")
    run = jit_arrays(lambda leaves, args: watch(apply, structure, leaves, names, args, recorder))
    count = 0
    for batch in batches:
        jax.block_until_ready(run(leaves, batch if type(batch) is tuple else (batch,)))
        count += 1
    jax.effects_barrier()
    if count == 0:
        raise ValueError("batches is empty; pass a list of example inputs")
    for path, seen in recorder.seen.items():
        if not np.isfinite([seen.low, seen.high]).all():
            raise ValueError(f"the input of {path} holds NaN or Inf; check the batches")
    percentile = percentile if method == "percentile" else 100
    return {path: recorder.seen[path].range(percentile) for path in paths if path in recorder.seen}
