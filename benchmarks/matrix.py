"""Sets up the contestants for some cases, checks them, and races them at each row count."""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from bandwidth import STREAM_BYTES, streams
from cases import BANDWIDTH, DENSE, GGML, NATIVE, ORT, Case, Shape, targets
from peers import Product, Unsupported, ggml, ort
from products import TOLERANCES, Jitted, Weights, jaxq_dot, relative_error
from results import Comparison, Results
from timing import Calls, machine, race

import jaxq

_JAXQ = "jaxq"
_TURN = 0.012
# A race's time, for each contestant in it. Slow products get three rounds, and fast ones more.
_SECONDS_EACH = 0.11


@dataclasses.dataclass(frozen=True)
class Heat:
    """Cases that race together, and so share their baselines."""

    shape: Shape
    cases: Sequence[Case]
    rows: Sequence[int]


@dataclasses.dataclass(frozen=True)
class _Entrant:
    library: str
    detail: str
    activations: str

    @property
    def name(self) -> str:
        return f"{self.library} {self.detail} {self.activations}"


_DENSE = _Entrant(DENSE, "float32", "float")


def _peers(case: Case, activations: str) -> dict[_Entrant, Callable[[np.ndarray], Product]]:
    """The other libraries' matches for a case, and how to make each from float weights."""
    peers: dict[_Entrant, Callable[[np.ndarray], Product]] = {}
    wanted = targets(case, activations, rows=1).keys()
    if case.ggml and wanted & {GGML, NATIVE}:
        peers[_Entrant(GGML, case.ggml, activations)] = lambda w: ggml.Matmul(w, case.ggml)
    if (bits := case.ort_bits) and wanted & {ORT, NATIVE}:
        size = case.options["group_size"]
        peers[_Entrant(ORT, f"int{bits}/{size}", activations)] = functools.partial(
            ort.MatMulNBits, bits=bits, group_size=size, int8=activations == "int8"
        )
    return peers


@functools.lru_cache(maxsize=1)
def _matrix(shape: Shape) -> tuple[np.ndarray, Jitted]:
    w = np.random.default_rng(0).standard_normal(shape, np.float32)
    return w, Jitted(jnp.dot, Weights(jnp.asarray(w)))


class Runner:
    """Fills `results`."""

    def __init__(self, quick: bool) -> None:
        self._start = time.perf_counter()
        self._rounds = 3 if quick else 9
        self.results = Results(machine())
        for peer in (ggml, ort):
            try:
                self.results.machine += f", {peer.version()}"
            except ImportError as error:
                self._note(self.results.skipped, str(error))
        self._progress(self.results.machine)
        self._streams = streams()
        times = race(self._streams, 3, _TURN)
        self._best_stream = min(times, key=times.__getitem__)

    def run(self, heats: Sequence[Heat]) -> Iterator[None]:
        """Yields after each race."""
        done, total = 0, sum(len(heat.rows) for heat in heats)
        for heat in heats:
            products = self._set_up(heat)
            for rows in heat.rows:
                found = list(self._race(heat, products, rows))
                self.results.comparisons += found
                done += 1
                worst = min((comparison.margin for comparison in found), default=float("nan"))
                self._progress(
                    f"{done}/{total} {heat.shape[0]}x{heat.shape[1]} M={rows} "
                    f"{' '.join(case.name for case in heat.cases)}: worst {worst:.2f} of target"
                )
                yield
            # Frees the copies before the next are made, and the code of hundreds of products.
            del products
            jax.clear_caches()

    def _progress(self, text: str) -> None:
        print(f"[{time.perf_counter() - self._start:4.0f} s] {text}", file=sys.stderr, flush=True)

    def _note(self, notes: list[str], text: str) -> None:
        if text not in notes:
            notes.append(text)
            self._progress(text)

    def _set_up(self, heat: Heat) -> dict[_Entrant, Product]:
        w, dense = _matrix(heat.shape)
        products: dict[_Entrant, Product] = {_DENSE: dense}
        makers = {}
        for case in heat.cases:
            try:
                weights = Weights(jaxq.quantize(w, case.format, **case.options))
            except ValueError as error:
                self._note(self.results.failures, f"{case.name}: {str(error).split(';')[0]}")
                continue
            for activations in TOLERANCES:
                products[_Entrant(_JAXQ, case.name, activations)] = jaxq_dot(weights, activations)
                makers |= _peers(case, activations)
        for entrant, make in makers.items():
            try:
                products[entrant] = make(w)
            except ImportError as error:
                self._note(self.results.skipped, str(error))
            except Unsupported as error:
                self._note(self.results.skipped, f"{entrant.library} at K={len(w)}: {error}")
        return products

    def _race(
        self, heat: Heat, products: dict[_Entrant, Product], rows: int
    ) -> Iterator[Comparison]:
        if len(products) == 1:
            return
        x = np.random.default_rng(rows).standard_normal((rows, heat.shape[0]), np.float32)
        # A stream in every race also empties the cache between turns, however few copies they use.
        ways = list(self._streams) if rows == 1 else [self._best_stream]
        contestants: dict[str, Calls] = {way: self._streams[way] for way in ways}
        errors: dict[_Entrant, float] = {}
        for entrant, product in products.items():
            calls = product.calls(x)
            error = relative_error(calls[-1](), x, product.weights)
            if not error < TOLERANCES[entrant.activations]:
                where = f"{heat.shape[0]}x{heat.shape[1]} M={rows}"
                self._note(self.results.failures, f"{entrant.name} at {where}: error {error:.1e}")
                continue
            contestants[entrant.name], errors[entrant] = calls, error

        pools = {e.name: e.library if e.library in (GGML, ORT) else "XLA" for e in errors}
        times = race(contestants, self._rounds, _TURN, _SECONDS_EACH * len(contestants), pools)
        # A baseline that reads faster than the streams shows that the memory can.
        bandwidth = max(
            [STREAM_BYTES / times[way] for way in ways]
            + [products[e].nbytes / times[e.name] for e in errors if e.library != _JAXQ]
        )
        for case in heat.cases:
            for activations in TOLERANCES:
                ours = _Entrant(_JAXQ, case.name, activations)
                if ours not in errors:
                    continue
                product = products[ours]
                baselines = {BANDWIDTH: (product.nbytes / bandwidth, "reading the weights")}
                for peer in errors.keys() & {_DENSE, *_peers(case, activations)}:
                    baselines[peer.library] = times[peer.name], f"{peer.library} {peer.detail}"
                if natives := [baselines[key] for key in (GGML, ORT) if key in baselines]:
                    baselines[NATIVE] = min(natives)
                for against, target in targets(case, activations, rows).items():
                    if against in baselines:
                        yield Comparison(
                            case.name,
                            *heat.shape,
                            rows,
                            activations,
                            against,
                            peer=baselines[against][1],
                            seconds=times[ours.name],
                            peer_seconds=baselines[against][0],
                            target=target,
                            bandwidth=bandwidth,
                            weight_bytes=product.nbytes,
                            error=errors[ours],
                            compile_seconds=product.compile_seconds,
                            temporary_bytes=product.temporary_bytes,
                        )
