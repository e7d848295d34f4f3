"""Rounding a model's weights in the order of their use, each against the errors of those before.

All batches are run up to the next product. Their inputs to it give one Hessian, the weight is
rounded, and they go on with the result. Beside each runs the float model, to show the drift.

A weight in a loop cannot wait for all of its inputs, so the float model gathers those beforehand.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxq.algorithms.arrangement import Arrangement
from jaxq.calibration.operands import input_columns, weight_matrices
from jaxq.calibration.pieces import Piece
from jaxq.calibration.shelf import Held, Shelf
from jaxq.calibration.stepping import Product, Run, Stepper
from jaxq.calibration.subject import Subject, fetched
from jaxq.support.precision import exact_matmul
from jaxq.support.progress import Progress, progress
from jaxq.tensors.dequantization import dequantize
from jaxq.tensors.tensor import QuantizedTensor
from jaxq.tracing.mixed import Mixed


class Statistics(NamedTuple):
    """For inputs x to `arrangement.apply(weight)`: `x.T @ x`, and `x.T @ (clean - x)` if known."""

    arrangement: Arrangement
    hessian: jax.Array
    drift: jax.Array | None


# From a path, the floats of one layer of that weight, and what is known of its inputs.
Rounder = Callable[[str, jax.Array, Statistics], QuantizedTensor]
Layers = dict[tuple[int, ...], QuantizedTensor]


@dataclasses.dataclass
class _Paused:
    run: Run
    product: Product | None = None

    def resume(self, operand: Any) -> None:
        try:
            self.product = self.run.send(operand)
        except StopIteration:
            self.product = None

    def awaits(self, product: Product) -> bool:
        own = self.product
        return own is not None and (own.piece, _form(own)) == (product.piece, _form(product))


def round_in_sequence(
    subject: Subject,
    batches: Sequence[Mixed],
    shelf: Shelf,
    axes: Mapping[str, int],
    multiplied: Collection[str],
    rounder: Rounder,
    with_drift: bool,
) -> dict[str, Layers]:
    """For each weight, the layers that met a product, by their index in its stack."""
    weights = subject.weights

    def floats(piece: Piece) -> jax.Array:
        return piece.arrangement.apply(weights[piece.path][piece.layer])

    def whole(path: str) -> Piece:
        shape = weights[path].shape
        return Piece(path, (), len(shape) + min(axes[path], -2), Arrangement(shape))

    def start(batch: Mixed) -> _Paused:
        args: list[Any] = [
            *map(whole, sorted(weights)),
            *map(Held, subject.rest.arrays),
            *batch.arrays,
        ]
        paused = _Paused(stepper.run(subject.jaxpr(fetched(batch)), args))
        paused.resume(None)
        shelf.settle()
        return paused

    def float_products(batch: Mixed) -> Iterator[Product]:
        run = start(batch)
        while run.product:
            yield run.product
            run.resume(floats(run.product.piece))
            shelf.settle()

    stepper = Stepper(shelf, floats)
    gathered: dict[Hashable, Statistics] = {}
    if repeated := _repeated(float_products(batches[0])):
        runs = map(float_products, progress(batches, "following loops", "batches"))
        gathered = _gathered(itertools.chain.from_iterable(runs), repeated)
    pairs = [[start(batch) for _ in range(1 + with_drift)] for batch in batches]
    rounded: dict[str, Layers] = {}
    total, done = sum(weights[path].size for path in multiplied), 0
    report = Progress(f"rounding on {len(batches)} batches", total, "weights")
    while product := next((pair[0].product for pair in pairs if pair[0].product), None):
        piece, layers = product.piece, rounded.setdefault(product.piece.path, {})
        arrived = [pair for pair in pairs if pair[0].awaits(product)]
        for pair in arrived:  # A float run that has taken another branch is of no more use.
            pair[1:] = [run for run in pair[1:] if run.awaits(product)]
        # A weight that is used again in another way keeps the rounding of its first use.
        if piece.layer not in layers and all(len(index) == len(piece.layer) for index in layers):
            layer = weights[piece.path][piece.layer]
            seen = gathered.pop(_use(product), None) or _statistics(product, arrived)
            if not all(jnp.isfinite(part).all() for part in seen[1:] if part is not None):
                raise ValueError(f"the input of {piece.path} holds NaN or Inf; check calibration")
            layers[piece.layer] = rounder(piece.path, layer, seen)
            done += layer.size
            report(done)
        if done >= total:
            break
        operands = [floats(piece)] * 2
        if piece.layer in layers:
            operands[0] = piece.arrangement.apply(dequantize(layers[piece.layer], jnp.float32))
        for pair in arrived:
            for run, operand in zip(pair, operands, strict=False):
                run.resume(operand)
            shelf.settle()
    return rounded


def _form(product: Product) -> Arrangement:
    return weight_matrices(product.eqn, product.side, product.piece.arrangement)


def _use(product: Product) -> Hashable:
    return product.piece.path, product.piece.layer, _form(product)


def _repeated(products: Iterable[Product]) -> set[Hashable]:
    """The uses that come again with another input."""
    firsts: dict[Hashable, weakref.ref[Held]] = {}
    return {
        _use(product)
        for product in products
        if firsts.setdefault(_use(product), weakref.ref(x := product.operands[0]))() is not x
    }


def _gathered(products: Iterable[Product], uses: set[Hashable]) -> dict[Hashable, Statistics]:
    found: dict[Hashable, Statistics] = {}
    for product in products:
        if (use := _use(product)) in uses:
            before = found[use].hessian if use in found else _zeros(product)
            found[use] = Statistics(_form(product), _added([before], [product])[0], None)
    return found


def _statistics(product: Product, pairs: list[list[_Paused]]) -> Statistics:
    sums = [_zeros(product) for _ in max(pairs, key=len)]
    for pair in pairs:
        products = [run.product for run in pair if run.product]
        sums[: len(products)] = _added(sums[: len(products)], products)
    return Statistics(_form(product), sums[0], sums[1] if sums[1:] else None)


def _zeros(product: Product) -> jax.Array:
    stack, length, _ = _form(product).shape
    return jnp.zeros((stack, length, length), jnp.float32)


def _added(sums: list[jax.Array], products: list[Product]) -> list[jax.Array]:
    inputs = [input_columns(p.eqn, p.side, *(x.get() for x in p.operands)) for p in products]
    # Without the wait, the inputs of all batches could pile up.
    return jax.block_until_ready(_add(sums, *inputs))


@functools.partial(jax.jit, donate_argnums=0)
def _add(sums: list[jax.Array], x: jax.Array, *clean: jax.Array) -> list[jax.Array]:
    others = jax.lax.optimization_barrier([x.mT, *((each - x).mT for each in clean)])
    return [total + exact_matmul(x, other) for total, other in zip(sums, others, strict=True)]
