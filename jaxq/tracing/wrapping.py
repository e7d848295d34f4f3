"""`wrap`, and the JAX operations that take a quantized operand by way of it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.codes import checks
from jaxq.kernels.strategy import Activations
from jaxq.support.paths import flatten_with_paths
from jaxq.tensors.tensor import QuantizedTensor
from jaxq.tracing import modules
from jaxq.tracing.interpreter import Interpreter
from jaxq.tracing.joined import is_view
from jaxq.tracing.policy import OnDequantize, Policy, Ranges
from jaxq.tracing.view import Adapted, View


def wrap(
    fn: Callable[..., Any],
    activations: Activations | Ranges = None,
    on_dequantize: OnDequantize = "error",
) -> Callable[..., Any]:
    """Make a function that was written for floats take quantized weights, and keep them packed.

    The result is traced and compiled as by `jax.jit`. Arguments that are not arrays are static.
    A Flax NNX module among the arguments is updated in place, as by `nnx.jit`.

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
    return _wrap(fn, Policy(activations, on_dequantize))


def _wrap(fn: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    activations = policy.activations

    def with_changes(arguments: Any, sharing: dict[int, int]) -> Any:
        args, kwargs = modules.shared_again(arguments, sharing)
        changes = modules.watch((args, kwargs))
        try:
            return fn(*args, **kwargs), changes()
        except TypeError as error:
            if QuantizedTensor.__name__ in str(error):
                error.add_note("jaxq.wrap sees only the weights that are passed as arguments")
            raise

    def run(args: Any, kwargs: Any, sharing: dict[int, int]) -> Any:
        paths, leaves, structure = flatten_arguments(args, kwargs)
        if isinstance(activations, Mapping) and (unknown := activations.keys() - set(paths)):
            raise ValueError(
                f"activations has a range for {min(unknown)}, which is not among the arguments; "
                "use the ranges that jaxq.calibrate gave for this function"
            )
        pairs = list(zip(leaves, paths, strict=True))
        inputs = [View.of(leaf, path) if is_weight(leaf) else leaf for leaf, path in pairs]
        interpreter, arguments = Interpreter(policy), structure.unflatten(inputs)
        result, changes = interpreter.call(with_changes, arguments, sharing)
        given = {id(view): leaf for view, leaf in zip(inputs, leaves, strict=True)}

        def returned(x: Any) -> Any:
            return given[id(x)] if id(x) in given else interpreter.returned(x)

        changes = modules.without_weights(changes)
        return jax.tree.map(returned, (result, changes), is_leaf=is_view)

    compiled = jit_arrays(run)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        result, changes = compiled(args, kwargs, modules.sharing((args, kwargs)))
        modules.update((args, kwargs), changes)
        return result

    return wrapped


def is_weight(leaf: object) -> bool:
    return isinstance(leaf, QuantizedTensor | Adapted)


def is_matrix(leaf: object) -> bool:
    """Whether `leaf` is a weight, or floats that could be one."""
    if isinstance(leaf, jax.Array | np.ndarray):
        return leaf.ndim > 1 and jnp.issubdtype(leaf.dtype, jnp.floating)
    return isinstance(leaf, QuantizedTensor | Adapted) and len(leaf.shape) > 1


def flatten_arguments(args: Any, kwargs: Any) -> tuple[list[str], list[Any], Any]:
    """Paths, leaves and structure. The first argument's paths are those of that tree alone."""
    paths, leaves, structure = flatten_with_paths((args, kwargs), is_weight)

    def short(path: str) -> str:
        kind, name, *rest = path.split("/", 2)
        if (kind, name) == ("0", "0") and rest:
            return rest[0]
        return "/".join([f"argument {name}", *rest])

    return list(map(short, paths)), leaves, structure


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
    def compiled(arguments: Mixed) -> tuple[Mixed, Mixed]:
        args, kwargs = arguments.tree()
        result = Mixed.of(function(*args, **kwargs))
        # `jit` would copy each argument that is returned, so only its place is.
        places = {id(array): place for place, array in enumerate(arguments.arrays)}
        arrays = [places.get(id(array), array) for array in result.arrays]
        return dataclasses.replace(result, arrays=[]), Mixed.of(arrays)

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = Mixed.of((args, kwargs))
        for leaf, kind in filter(None, arguments.others):
            # `jit` would take a changed object for the one that it has compiled for.
            if not isinstance(leaf, Hashable):
                raise TypeError(
                    f"an argument holds a {kind.__name__}, which is static but can change; make "
                    "it hashable, as a frozen dataclass is, or register it as a pytree"
                )
        outline, made = compiled(arguments)
        arrays = [jnp.asarray(arguments.arrays[x]) if type(x) is int else x for x in made.tree()]
        return dataclasses.replace(outline, arrays=arrays).tree()

    return call


class _OperationPolicy(Policy):
    def remedy(self, path: str) -> str:
        return "Pass jaxq.dequantize(q) in its place"


@functools.cache
def _operation(function: Callable[..., Any], activations: Activations) -> Callable[..., Any]:
    checks.choice(activations, "activations", (None, "int8"))
    return _wrap(function, _OperationPolicy(activations))


def _static(options: Any) -> Any:
    """`options` with lists for its arrays, such as strides, which must not be traced."""
    return jax.tree.map(
        lambda x: x.tolist() if isinstance(x, jax.Array | np.ndarray) else x, options
    )


def dot_general(
    lhs: Any, rhs: Any, *args: Any, activations: Activations = None, **kwargs: Any
) -> jax.Array:
    """`lax.dot_general`, where an operand may be quantized. `activations` is as in `dot`."""
    return _operation(lax.dot_general, activations)(lhs, rhs, *_static(args), **_static(kwargs))


def einsum(*args: Any, activations: Activations = None, **kwargs: Any) -> jax.Array:
    """`jnp.einsum`, where an operand may be quantized. `activations` is as in `dot`.

    >>> from jaxq import quantize
    >>> einsum("d,dhk->hk", jnp.ones(4), quantize(jnp.ones((4, 1, 2)), "int4", axis=0)).tolist()
    [[4.0, 4.0]]
    """
    return _operation(jnp.einsum, activations)(*args, **kwargs)


def conv_general_dilated(
    lhs: Any, rhs: Any, *args: Any, activations: Activations = None, **kwargs: Any
) -> jax.Array:
    """`lax.conv_general_dilated` with a kernel that is quantized along its input features."""
    convolve = _operation(lax.conv_general_dilated, activations)
    return convolve(lhs, rhs, *_static(args), **_static(kwargs))


def ragged_dot(*args: Any, activations: Activations = None, **kwargs: Any) -> jax.Array:
    """`lax.ragged_dot` with quantized experts. Only those that have rows are read."""
    return _operation(lax.ragged_dot, activations)(*args, **kwargs)
