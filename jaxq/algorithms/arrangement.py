"""How a weight of any shape is read as the stack of matrices that a product multiplies by."""

import math
from typing import Any, Literal, NamedTuple

import jax
import numpy as np


class _Step(NamedTuple):
    method: Literal["transpose", "reshape"]
    forth: tuple[int, ...]
    back: tuple[int, ...]


class Arrangement(NamedTuple):
    """Transposes and reshapes that end in `shape`."""

    shape: tuple[int, ...]
    steps: tuple[_Step, ...] = ()

    def transpose(self, *order: int) -> "Arrangement":
        if order == tuple(range(len(order))):
            return self
        step = _Step("transpose", order, tuple(np.argsort(order).tolist()))
        return Arrangement(tuple(self.shape[axis] for axis in order), (*self.steps, step))

    def reshape(self, *shape: int) -> "Arrangement":
        if shape == self.shape:
            return self
        return Arrangement(shape, (*self.steps, _Step("reshape", shape, self.shape)))

    def matrices(self, stack: Any, contracted: Any) -> "Arrangement":
        """On to `[stack, contracted, the other axes]`."""
        free = [axis for axis in range(len(self.shape)) if axis not in (*stack, *contracted)]
        sizes = (math.prod(self.shape[axis] for axis in axes) for axes in (stack, contracted, free))
        return self.transpose(*stack, *contracted, *free).reshape(*sizes)

    def apply(self, x: Any) -> Any:
        for step in self.steps:
            x = getattr(x, step.method)(step.forth)
        return x

    def undo(self, x: Any) -> Any:
        for step in reversed(self.steps):
            x = getattr(x, step.method)(step.back)
        return x

    def reads_along(self, axis: int) -> bool:
        """Whether this is one matrix whose rows are those of the weight's `axis`, in order."""
        shape = jax.eval_shape(self.undo, jax.ShapeDtypeStruct(self.shape, np.int32)).shape
        if self.shape[:2] != (1, shape[axis]):
            return False
        rows = self.apply(np.broadcast_to(np.indices(shape, np.int32, sparse=True)[axis], shape))
        return np.array_equal(rows[0, :, 0], np.arange(shape[axis]))
