"""`wrap`, and the JAX operations that take a quantized operand by way of it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq import checks
from jaxq.kernels.strategy import Activations
from jaxq.paths import flatten_with_paths
from jaxq.tensor import QuantizedTensor
from jaxq.tracing.interpreter import Interpreter, is_view
from jaxq.tracing.policy import OnDequantize, Policy, Ranges
from jaxq.tracing.view import Adapted, NoRuleError, View


def wrap(
    fn: Callable[..., Any],
    activations: Activations | Ranges = None,
    on_dequantize: OnDequantize = "error",
) -> Callable[..., Any]:
    """Make a function that was written for floats take quantized weights, and keep them packed.

    The result is traced and compiled as by `jax.jit`. Arguments that are not arrays are static.

    Args:
        activations: "int8" as in `dot`, or the ranges from `calibrate`.
        on_dequantize: What to do where `fn` would rebuild a whole float weight: "error", "warn" or
            "allow".

    >>> from jaxq import quantize
    >>> q = quantize(jnp.ones((2, 4)), "int4", axis=-1)
    >>> wrap(lambda w, x: jnp.dot(x, w.T))(q, jnp.ones(4)).tolist()
    [4.0, 4.0]
    """
    checks.choice(on_dequantize, "on_dequantize", get_args(OnDequantize))
    if isinstance(activations, Mapping):
        activations = {path: (float(low), float(high)) for path, (low, high) in activations.items()}
    else:
        checks.choice(activations, "activations", (None, "int8"))
    policy = Policy(activations, on_dequantize)

    def run(*args: Any, **kwargs: Any) -> Any:
        paths, leaves, structure = flatten_arguments(args, kwargs)
        if isinstance(activations, Mapping) and (unknown := activations.keys() - set(paths)):
            raise ValueError(
                f"activations has a range for {min(unknown)}, which is not among the arguments; "
                "use the ranges that jaxq.calibrate gave for this function"
            )
        pairs = list(zip(leaves, paths, strict=True))
        inputs = [View.of(leaf, path) if is_weight(leaf) else leaf for leaf, path in pairs]
        result = Interpreter(policy).call(lambda a, k: fn(*a, **k), *structure.unflatten(inputs))
        given = {id(view): leaf for view, leaf in zip(inputs, leaves, strict=True)}
        return jax.tree.map(lambda x: _returned(x, given, policy), result, is_leaf=is_view)

    return functools.update_wrapper(jit_arrays(run), fn, updated=())


def is_weight(leaf: object) -> bool:
    return isinstance(leaf, QuantizedTensor | Adapted)


def flatten_arguments(args: Any, kwargs: Any) -> tuple[list[str], list[Any], Any]:
    """Paths, leaves and structure. The first argument's paths are those of that tree alone."""
    paths, leaves, structure = flatten_with_paths((args, kwargs), is_weight)

    def short(path: str) -> str:
        kind, name, *rest = path.split("/", 2)
        if (kind, name) == ("0", "0") and rest:
            return rest[0]
        return "/".join([f"argument {name}", *rest])

    return list(map(short, paths)), leaves, structure


def _returned(x: Any, given: dict[int, Any], policy: Policy) -> Any:
    """A weight that a function returns, as it does with its state, comes back quantized."""
    if not is_view(x):
        return x
    if id(x) in given:
        return given[id(x)]
    try:
        return x.floats() if x.is_rows or not x.is_packed else x.weight()
    except NoRuleError:
        policy.on_floats(x, "the function's result")
        return x.floats()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixed:
    """A tree whose arrays are traced, and whose other leaves are static."""

    arrays: list[Any]
    others: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Mixed":
        leaves, structure = jax.tree.flatten(tree)
        is_array = [isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct) for x in leaves]
        pairs = list(zip(leaves, is_array, strict=True))
        # With its type, 1 is not taken for 1.0 or True.
        others = tuple(None if traced else (leaf, type(leaf)) for leaf, traced in pairs)
        return cls([leaf for leaf, traced in pairs if traced], others, structure)

    def tree(self) -> Any:
        supply = iter(self.arrays)
        return self.structure.unflatten(next(supply) if x is None else x[0] for x in self.others)


def jit_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, for arguments and results that hold other things too, as modules do."""

    @jax.jit
    def compiled(arguments: Mixed) -> Mixed:
        args, kwargs = arguments.tree()
        return Mixed.of(function(*args, **kwargs))

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = Mixed.of((args, kwargs))
        for leaf, kind in filter(None, arguments.others):
            # `jit` would take a changed object for the one that it has compiled for.
            if not isinstance(leaf, Hashable):
                raise TypeError(
                    f"an argument holds a {kind.__name__}, which is static but can change; make "
                    "it hashable, as a frozen dataclass is, or register it as a pytree"
                )
        return compiled(arguments).tree()

    return call


@functools.cache
def _operation(function: Callable[..., Any], activations: Activations) -> Callable[..., Any]:
    return wrap(function, activations)


def dot_general(*args: Any, activations: Activations = None, **kwargs: Any) -> jax.Array:
    """`lax.dot_general`, where an operand may be quantized. `activations` is as in `dot`."""
    return _operation(lax.dot_general, activations)(*args, **kwargs)


def einsum(*args: Any, activations: Activations = None, **kwargs: Any) -> jax.Array:
    """`jnp.einsum`, where an operand may be quantized. `activations` is as in `dot`.

    >>> from jaxq import quantize
    >>> einsum("d,dhk->hk", jnp.ones(4), quantize(jnp.ones((4, 1, 2)), "int4", axis=0)).tolist()
    [[4.0, 4.0]]
    """
    return _operation(jnp.einsum, activations)(*args, **kwargs)


def conv_general_dilated(*args: Any, activations: Activations = None, **kwargs: Any) -> jax.Array:
    """`lax.conv_general_dilated` with a kernel that is quantized along its input features."""
    return _operation(lax.conv_general_dilated, activations)(*args, **kwargs)


def ragged_dot(*args: Any, activations: Activations = None, **kwargs: Any) -> jax.Array:
    """`lax.ragged_dot` with quantized experts. Only those that have rows are read."""
    return _operation(lax.ragged_dot, activations)(*args, **kwargs)
