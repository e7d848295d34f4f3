"""`quantize_model`: a plan, carried out with calibration or without."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_args

from jaxq.calibration.effects import Loss
from jaxq.calibration.recipe import Recipe
from jaxq.calibration.spending import check_bits
from jaxq.codes import checks
from jaxq.codes.formats import FormatLike
from jaxq.models.calibrated import Budget, quantize_calibrated
from jaxq.models.plan import plan_model
from jaxq.models.selection import Rules
from jaxq.support.paths import flatten_with_paths, match_rules
from jaxq.tracing.weights import is_weight


def quantize_model(
    apply: Callable[..., Any],
    params: Any,
    *example_args: Any,
    format: FormatLike | None = "auto",
    rules: Rules | None = None,
    method: str | Sequence[str] | None = None,
    calibration: Iterable[Any] | None = None,
    bits: float | None = None,
    together: Sequence[str] = (),
    loss: Loss = "mse",
    **options: Any,
) -> Any:
    """Quantize the weights that `apply(params, *example_args)` multiplies by or looks rows up in.

    Each gets its groups along the axis that is contracted. Other leaves stay as they are, and
    `report` says why. Run the result with `wrap(apply)`.

    Args:
        format: For weights that no rule matches. None leaves them in float. "auto" is "int8", or
            "int4" with `calibration`. Without that, 4 bits ruin some models.
        rules: From a pattern for `/`-joined key paths to a format, None, or a dict of `quantize`'s
            arguments. The first match counts, and a rule that matches nothing raises.
        method: One or several of "importance", "gptq", "awq", "smoothquant", "outliers",
            "hadamard" and "tune". With `calibration` the default is `("hadamard", "gptq")`.
        calibration: Batches. Each is the argument that follows `params`, or a tuple of them.
        bits: A budget for the mean bits of all parameters. It picks the format and group size of
            each weight that no rule matches, in the place of `format`. A given `group_size` stays.
        together: Patterns, as in `rules`. Under `bits`, all that one matches get the same format.
        loss: What `bits` and "tune" lower: "mse" of the results, or "kl" if they are logits.
        options: More arguments of `quantize`, such as `group_size`, for every weight.

    >>> import jax.numpy as jnp
    >>> params = {"w": jnp.ones((64, 8)), "b": jnp.ones(8)}
    >>> quantize_model(lambda p, x: x @ p["w"] + p["b"], params, jnp.ones(64))["w"].axis
    -2
    """
    checks.choice(loss, "loss", get_args(Loss))
    recipe = Recipe.of(method)
    check_bits(bits)
    if calibration is None and (method is not None or bits is not None):
        raise ValueError(
            f"{'bits' if method is None else 'method'} needs to see the model at work; pass "
            "calibration=batches, a list of example inputs"
        )
    if bits is not None or (isinstance(format, str) and format == "auto"):
        format = "int8" if calibration is None else "int4"
    plan = plan_model(apply, params, *example_args, format=format, rules=rules, **options)
    if calibration is None:
        return plan.quantize(params)
    paths = flatten_with_paths(params, is_weight)[0]
    patterns = [together] if isinstance(together, str) else together
    ruled, kinds = match_rules(rules or {}, paths), match_rules(dict.fromkeys(patterns), paths)
    free = plan.options.keys() - {plan.ties.get(path, path) for path in ruled}
    budget = None if bits is None else Budget(bits, {path: kinds.get(path, path) for path in free})
    return quantize_calibrated(apply, params, example_args, plan, recipe, calibration, budget, loss)
