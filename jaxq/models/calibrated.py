"""Carrying out a plan with the help of example batches."""

import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxq.algorithms import allocate, tune_scales
from jaxq.algorithms.arrangement import Arrangement
from jaxq.algorithms.tuning import check_batches
from jaxq.calibration import spending
from jaxq.calibration.effects import Loss, divergence, effects
from jaxq.calibration.recipe import Recipe
from jaxq.calibration.sequence import Layers, Statistics, round_in_sequence
from jaxq.calibration.shelf import Shelf
from jaxq.calibration.subject import Subject, fetched, shelved
from jaxq.models.plan import ModelPlan, shaped
from jaxq.models.selection import Options
from jaxq.models.usage import Usage, find_usage
from jaxq.quantization.from_floats import quantize
from jaxq.support.paths import flatten_with_paths, naming
from jaxq.tensors.basis import Basis
from jaxq.tensors.tensor import QuantizedTensor
from jaxq.tracing.mixed import Mixed
from jaxq.tracing.weights import is_weight
from jaxq.tracing.wrapping import wrap

# For a budget, a few batches round every weight once, and a few others measure the effects.
_TRIAL_BATCHES = 4


@dataclasses.dataclass(frozen=True)
class Budget:
    """`bits` for each parameter, to spend on the paths in `kinds`. One kind gets one format."""

    bits: float
    kinds: Mapping[str, str]


def quantize_calibrated(
    apply: Callable[..., Any],
    params: Any,
    example_args: Sequence[Any],
    plan: ModelPlan,
    recipe: Recipe,
    calibration: Iterable[Any],
    budget: Budget | None,
    loss: Loss,
) -> Any:
    paths, leaves, structure = flatten_with_paths(params, is_weight)
    firsts = [plan.ties.get(path, path) for path in paths]
    names = [first if first in plan.options else None for first in firsts]
    unique = dict(zip(firsts, leaves, strict=True))
    shapes = {path: shaped(unique[path], own) for path, own in plan.options.items()}
    options: Mapping[str, Options]
    options = {path: {**plan.options[path], "axis": q.axis} for path, q in shapes.items()}

    # A tensor with a basis cannot be cut or joined along its grouped axis, and so shows who would.
    probes = {
        path: dataclasses.replace(q, basis=Basis(q.layout.length)) for path, q in shapes.items()
    }
    packed = [probes.get(first, leaf) for first, leaf in zip(firsts, leaves, strict=True)]
    watched = [first if is_weight(x) else None for first, x in zip(firsts, packed, strict=True)]
    usage = find_usage(apply, structure, packed, watched, example_args)

    subject = Subject.of(
        wrap(apply) if any(map(is_weight, leaves)) else apply, structure, leaves, names
    )
    with tempfile.TemporaryDirectory(prefix="jaxq-") as folder:
        shelf = Shelf(Path(folder))
        job = _Job(subject, shelved(calibration, shelf), shelf, usage, recipe, loss)
        if recipe.tunes:  # That comes last, so what would stop it is raised before any work.
            check_batches(job.batches)
            gradient = jax.grad(functools.partial(job.error, held=job.batches[0]))
            jax.eval_shape(gradient, dict(subject.weights))
        if budget is not None:
            options = job.within(budget, options, unique)
        tensors = job.rounded(options, job.batches, recipe.corrects)
        if recipe.tunes:
            tensors = tune_scales(job.error, tensors, job.batches)
    result = structure.unflatten(tensors.get(f, x) for f, x in zip(firsts, leaves, strict=True))
    return plan.finished(result, params)


@dataclasses.dataclass(frozen=True)
class _Job:
    subject: Subject
    batches: list[Mixed]
    shelf: Shelf
    usage: Usage
    recipe: Recipe
    loss: Loss

    def is_whole(self, path: str) -> bool:
        return path not in self.usage.obstacles and path not in self.usage.slices

    def rounded(
        self, options: Mapping[str, Options], batches: Sequence[Mixed], corrects: bool
    ) -> dict[str, QuantizedTensor]:
        weights, usage = self.subject.weights, self.usage
        arrangements: dict[str, Arrangement] = {}

        def round_layer(path: str, layer: jax.Array, seen: Statistics) -> QuantizedTensor:
            arrangements[path] = seen.arrangement
            if path in usage.look_ups:  # What corrects a product would spoil the look-ups.
                seen = seen._replace(drift=None)
            with naming(path):
                return self.recipe.round(layer, seen, options[path], self.is_whole(path))

        def assembled(path: str, layers: Layers, index: tuple[int, ...] = ()) -> QuantizedTensor:
            if not layers:
                searched = {} if "scale" in options[path] else {"fit": "mse"}
                with naming(path):
                    return quantize(weights[path], **{**searched, **options[path]})
            if len(index) < len(next(iter(layers))):
                count = weights[path].shape[len(index)]
                parts = [assembled(path, layers, (*index, i)) for i in range(count)]
                return jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts)
            if index in layers:
                return layers[index]
            stack, length, _ = arrangements[path].shape
            unseen = Statistics(arrangements[path], jnp.zeros((stack, length, length)), None)
            return round_layer(path, weights[path][index], unseen)

        axes = {path: own["axis"] for path, own in options.items()}
        multiplied = [path for path in weights if path in usage.products or not self.is_whole(path)]
        found = round_in_sequence(
            self.subject, batches, self.shelf, axes, multiplied, round_layer, corrects
        )
        return {path: assembled(path, found.pop(path, {})) for path in weights}

    def within(
        self, budget: Budget, options: Mapping[str, Options], leaves: Mapping[str, Any]
    ) -> dict[str, Options]:
        """`options`, with formats that bring all of `leaves` within the budget."""
        arrays = {path: x for path, x in leaves.items() if hasattr(x, "nbytes")}
        count = sum(x.size for x in arrays.values())
        free = [path for path in options if path in budget.kinds]
        guesses = {path: spending.first_guess(options[path], budget.bits) for path in free}
        tensors = self.rounded({**options, **guesses}, self.batches[:_TRIAL_BATCHES], False)
        fixed = sum(tensors.get(path, x).nbytes for path, x in arrays.items() if path not in free)
        tensors = {path: tensors[path] for path in free}
        measured = effects(self.subject, tensors, self.batches[-_TRIAL_BATCHES:], self.loss)
        choices: dict[str, spending.Choices] = {}
        for path, q in tensors.items():
            may_regroup = self.is_whole(path) and options[path].get("group_size") is None
            own = spending.choices(q, measured[path], guesses[path], may_regroup)
            kind = budget.kinds[path]
            choices[kind] = spending.shared(choices[kind], own) if kind in choices else own
        least = 8 * (fixed + sum(min(own.values())[0] for own in choices.values())) / count
        if budget.bits < least:
            raise ValueError(
                f"bits={budget.bits} is too few: with what rules fix and what stays in float, "
                f"this model needs {math.ceil(100 * least) / 100}; pass that or more"
            )
        chosen = allocate(choices, budget.bits * count / 8 - fixed)
        spent = {path: {**options[path], **chosen[budget.kinds[path]]._asdict()} for path in free}
        return {**options, **spent}

    def error(self, floats: Mapping[str, jax.Array], held: Mixed) -> jax.Array:
        run = functools.partial(self.subject.outputs, batch=fetched(held))
        return divergence(run(floats), run(self.subject.weights), self.loss)
