"""What stands for a weight in a run, until a product needs its values."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxq.algorithms.arrangement import Arrangement
from jaxq.tracing.jaxprs import result_type, size
from jaxq.tracing.view import with_size

_UNCHANGED = {"convert_element_type", "copy", "name", "sharding_constraint", "stop_gradient"}
_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim"}


class Piece(NamedTuple):
    """`arrangement.apply(weight[layer])`, for a weight that has `spare` more axes of layers."""

    path: str
    layer: tuple[int, ...]
    spare: int
    arrangement: Arrangement

    @property
    def is_stack(self) -> bool:
        return self.spare > 0 and not self.arrangement.steps

    def entry(self, index: int) -> "Piece":
        arrangement = Arrangement(self.arrangement.shape[1:])
        return Piece(self.path, (*self.layer, index), self.spare - 1, arrangement)

    def reshape(self, *shape: int) -> "Piece":
        steps = self.arrangement.steps
        # Indexing adds an axis and drops it, and may go on.
        if steps and (steps[-1].method, steps[-1].back) == ("reshape", shape):
            return self._replace(arrangement=Arrangement(shape, steps[:-1]))
        return self._replace(arrangement=self.arrangement.reshape(*shape))


class Spans(NamedTuple):
    """Pieces that are joined along `axis`, and then cut to `bounds` there."""

    pieces: tuple[Piece, ...]
    axis: int
    bounds: tuple[int, int]

    def of(self, floats: Sequence[jax.Array]) -> jax.Array:
        """The values, given those of the pieces."""
        return lax.slice_in_dim(jnp.concatenate(floats, self.axis), *self.bounds, axis=self.axis)

    @property
    def is_list(self) -> bool:
        """Whether each piece is one entry of the first axis, as layers are that were stacked."""
        are_entries = all(piece.arrangement.shape[0] == 1 for piece in self.pieces)
        return are_entries and self.axis == 0 and self.bounds == (0, len(self.pieces))

    def entry(self, index: int) -> Piece:
        return self.pieces[index].reshape(*self.pieces[index].arrangement.shape[1:])

    def are_outputs(self, eqn: JaxprEqn, side: int) -> bool:
        """Whether each piece meets all of the other operand, as it would if multiplied alone."""
        numbers = eqn.params["dimension_numbers"] if eqn.primitive.name == "dot_general" else None
        return numbers is not None and all(self.axis not in axes[side] for axes in numbers)


def rearranged(eqn: JaxprEqn, piece: Any) -> Piece | Spans | None:
    """The result of an equation that only moves a piece's values about."""
    name = eqn.primitive.name
    if name in _UNCHANGED and isinstance(piece, Piece | Spans):
        return piece
    if name == "transpose" and isinstance(piece, Spans):
        parts: Any = tuple(rearranged(eqn, part) for part in piece.pieces)
        return Spans(parts, eqn.params["permutation"].index(piece.axis), piece.bounds)
    if not isinstance(piece, Piece):
        return None
    if name == "transpose":
        return piece._replace(arrangement=piece.arrangement.transpose(*eqn.params["permutation"]))
    same_size = name in _RESHAPES and size(eqn.outvars[0]) == size(eqn.invars[0])
    if not same_size or (eqn.params.get("dimensions") and name == "reshape"):
        return None
    return piece.reshape(*result_type(eqn).shape)


def cut_or_joined(eqn: JaxprEqn, args: Sequence[Any]) -> list[Spans]:
    """The results of an equation that cuts or joins pieces along one axis. Others have none."""
    name, params, pieces = eqn.primitive.name, eqn.params, tuple(args)
    if not all(isinstance(piece, Piece) for piece in pieces):
        return []
    if name == "concatenate":
        axis = params["dimension"]
        return [Spans(pieces, axis, (0, result_type(eqn).shape[axis]))]
    if name == "stack":
        shape = with_size(result_type(eqn).shape, params["axis"], 1)
        return [Spans(tuple(p.reshape(*shape) for p in pieces), params["axis"], (0, len(pieces)))]
    if name == "split":
        ends = itertools.accumulate(map(int, params["sizes"]), initial=0)
        return [Spans(pieces, params["axis"], bounds) for bounds in itertools.pairwise(ends)]
    if name == "slice" and set(params["strides"] or ()) <= {1}:
        bounds = list(zip(params["start_indices"], params["limit_indices"], strict=True))
        axes = [a for a, n in enumerate(pieces[0].arrangement.shape) if bounds[a] != (0, n)]
        return [Spans(pieces, axis, bounds[axis]) for axis in axes if len(axes) == 1]
    return []
