"""How thread blocks and their warpgroups share out a product."""

from typing import NamedTuple

from jaxq.kernels.hopper.weights import BLOCKS_ABREAST, TILE, Weights

_ENOUGH_BLOCKS = 96  # Fewer leave too many of the 132 multiprocessors idle.


class Plan(NamedTuple):
    """The work of one thread block.

    Attributes:
        rows: The rows of x that it takes.
        tiles: The tiles of columns that each warpgroup takes.
        across: Warpgroups side by side along the columns.
        along: Warpgroups that share the contracted axis, and add up their results at the end.
        step: The contracted length that a warpgroup takes from each stage.
        stages: The most stages that are in shared memory, or on their way there.
    """

    rows: int
    tiles: int = 1
    across: int = 1
    along: int = 1
    step: int = 128
    stages: int = 6

    @property
    def workers(self) -> int:
        return self.across * self.along

    @property
    def width(self) -> int:
        return TILE * self.tiles * self.across

    @property
    def depth(self) -> int:
        return self.step * self.along


def choose_plan(rows: int, weights: Weights, at_once: bool) -> Plan:
    """The largest block that keeps the GPU busy. Sums not taken `at_once` are held twice."""
    own = min(max(1 << (rows - 1).bit_length(), 8), 128 if weights.terms < 3 else 64)
    if weights.terms > 1:
        plans = [Plan(own, across=2), Plan(min(own, 64), along=2)]
        plans = [Plan(own, across=4), Plan(own, along=4)] if rows <= 16 else plans
        plans = [plan._replace(step=32 * BLOCKS_ABREAST) for plan in plans]
    elif rows <= 16:
        step = 64 * weights.streams["words"].span
        plans = [Plan(own, across=4, step=step, stages=4), Plan(own, along=4, stages=4)]
    else:
        plans = [Plan(256, across=2)] if at_once and -rows % 256 < 128 < rows else []
        # Beside shorter runs, the compiler would spill the sums of two tiles.
        plans += [Plan(own, tiles=2, across=2)] if weights.run == 128 else []
        plans += [Plan(own, across=2), Plan(own, along=2), Plan(min(own, 64), along=2)]

    def fills(plan: Plan) -> bool:
        blocks, spare = divmod(weights.columns, plan.width)
        return not spare and blocks * -(-rows // plan.rows) >= _ENOUGH_BLOCKS

    return next(filter(fills, plans), plans[-1])
