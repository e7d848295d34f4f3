"""The kernel: one warpgroup copies operands into shared memory, and the others multiply them.

Weights are the tensor cores' left operand, which may come from registers, so they are decoded there
and never written out. Tiles of the result are therefore transposed: `[column, row]`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.codes.packing import resize
from jaxq.kernels.hopper.memory import Memory, is_staged, scratch_types, sum_dtype
from jaxq.kernels.hopper.plans import Plan, choose_plan
from jaxq.kernels.hopper.weights import TILE, TURNED, WGMMA, Weights, line, spread

_BAND = 16  # The most blocks along the rows in a patch.


def multiply(
    x: jax.Array, weights: Weights, dtype: Any, row_scale: jax.Array | None = None
) -> jax.Array:
    """`row_scale[:, None] * x @ weights` in `dtype`."""
    rows = len(x)
    x = x if rows <= 8 else resize(x, 8 * pl.cdiv(rows, 8), 0)  # Copies cannot cut a later tile.
    # Tensor cores truncate float sums, which a long one shows in all but a bfloat16 result.
    is_coarse = x.dtype == dtype == jnp.bfloat16 and "scale" not in weights.streams
    at_once = is_coarse or x.dtype == jnp.int8
    plan = choose_plan(len(x), weights, at_once)
    grid = pl.cdiv(len(x), plan.rows), weights.columns // plan.width
    arrays = {name: stream.array for name, stream in weights.streams.items()}
    given = {"rows": row_scale, "columns": weights.scale, "table": weights.table}
    vectors = {name: vector for name, vector in given.items() if vector is not None}

    def dequant_dot(x: Any, arrays: Any, vectors: Any, out: Any, *scratch: Any) -> None:
        block = _Block(plan, weights, Memory.of(scratch), grid, pl.cdiv(x.shape[1], plan.depth))
        needs_registers = plan.rows * plan.tiles >= 128 and plan.workers == 2

        @pl.when(block.worker == plan.workers)
        def _() -> None:
            if needs_registers:
                plgpu.set_max_registers(24, action="decrease")
            block.fetch(x, arrays, vectors)

        @pl.when(block.worker < plan.workers)
        def _() -> None:
            if needs_registers:
                plgpu.set_max_registers(240, action="increase")
            block.store(block.totals(at_once), vectors, out)

    stored_rows = len(x) if is_staged(dtype) else grid[0] * plan.rows
    kernel = plgpu.kernel(
        dequant_dot,
        out_type=jax.ShapeDtypeStruct((stored_rows, weights.columns), dtype),
        scratch_types=scratch_types(x, weights, vectors, plan, dtype),
        grid=(grid[0] * grid[1],),
        grid_names=("block",),
        num_threads=plan.workers + 1,
        thread_name="worker",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    with jax.enable_x64(False):  # The kernel's indices are all int32.
        return kernel(x, arrays, vectors)[:rows]


class _Block:
    """A thread block, as one of its warpgroups sees it."""

    def __init__(
        self, plan: Plan, weights: Weights, memory: Memory, grid: tuple[int, int], steps: int
    ) -> None:
        self.plan, self.weights, self.memory = plan, weights, memory
        self.steps, self.stages = steps, memory.x.shape[0]
        starts = range(0, plan.step, weights.run)
        self.runs = [(start, tile) for start in starts for tile in range(plan.tiles)]
        self.sums = plgpu.ACC((TILE, plan.rows), sum_dtype(memory.x.dtype))
        # Blocks that run at the same time cover a patch, and share their operands in the cache.
        index = lax.axis_index("block")
        if grid[0] <= _BAND:
            row, column = lax.rem(index, grid[0]), lax.div(index, grid[0])
        else:
            row, column = plgpu.planar_snake(index, grid, 0, _BAND)
        self.row, self.column = row * plan.rows, column * plan.width
        self.worker = lax.axis_index("worker")
        self.side, self.part = lax.rem(self.worker, plan.across), lax.div(self.worker, plan.across)

    def fetch(self, x: Any, arrays: dict[str, Any], vectors: dict[str, Any]) -> None:
        plan, memory = self.plan, self.memory

        def piece(name: str, step: jax.Array) -> Any:
            stream = self.weights.streams[name]
            lines = pl.ds(_line(step, plan.depth, 0, stream.span), memory.streams[name].shape[1])
            word = () if stream.word is None else (stream.word,)
            return arrays[name].at[lines, *word, pl.ds(self.column, plan.width)]

        for name, buffer in memory.vectors.items():
            first = self.column if name == "columns" else self.row
            # A copy may pass the end of its source, if Pallas cannot tell where it starts.
            first *= int(name != "table" and vectors[name].shape != (1,))
            own = vectors[name].at[pl.ds(first, buffer.shape[0])]
            plgpu.copy_gmem_to_smem(own, buffer, memory.has_vectors)

        @pl.loop(0, self.steps)
        def _(step: jax.Array) -> None:
            stage = lax.rem(step, self.stages)
            pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(memory.free.at[stage]))
            copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=memory.full.at[stage])
            for name, buffer in memory.streams.items():
                copy(piece(name, step), buffer.at[stage])
            own = x.at[pl.ds(self.row, plan.rows), pl.ds(step * plan.depth, plan.depth)]
            copy(own, memory.x.at[stage])

    def totals(self, at_once: bool) -> list[jax.Array]:
        """This warpgroup's sums, which leave the tensor cores `at_once`, or after each run."""
        if self.memory.vectors:
            plgpu.barrier_wait(self.memory.has_vectors)
        if at_once:
            return pl.run_scoped(self._sum_at_once, *[self.sums] * self.plan.tiles)
        zeros = plgpu.layout_cast(jnp.zeros(self.sums.shape, jnp.float32), WGMMA)
        return lax.fori_loop(0, self.steps, self._add_each_run, [zeros] * self.plan.tiles)

    def _sum_at_once(self, *sums: Any) -> list[jax.Array]:
        @pl.loop(0, self.steps)
        def _(step: jax.Array) -> None:
            stage = self._acquire(step)
            for start, tile in self.runs:
                terms = self._decode(stage, start, tile)
                plgpu.wgmma_wait(0)
                self._accumulate(sums[tile], terms, stage, start)
            plgpu.wgmma_wait(0)
            self._release(step, stage)

        return [total[...] for total in sums]

    def _add_each_run(self, step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        stage, totals, runs = self._acquire(step), list(totals), self.runs
        # Decoding the next run overlaps this one's product, unless the sums need its registers.
        overlaps = self.plan.rows * self.plan.tiles < 256

        def multiply_run(index: int, terms: Any, sums: Any) -> tuple[jax.Array, Any]:
            self._accumulate(sums, terms, stage, runs[index][0])
            ahead = overlaps and index + 1 < len(runs)
            following = self._decode(stage, *runs[index + 1]) if ahead else None
            return sums[...], following

        terms = None
        for index, (start, tile) in enumerate(runs):
            terms, scale = terms or self._decode(stage, start, tile), None
            if "scale" in self.memory.streams:
                scale = line(self._window(stage, tile, "scale", start, 1).at[0], 0)
            sums, terms = pl.run_scoped(functools.partial(multiply_run, index, terms), self.sums)
            totals[tile] += sums if scale is None else sums * spread(scale, sums.shape, 0)
        self._release(step, stage)
        return totals

    def _acquire(self, step: jax.Array) -> jax.Array:
        stage = lax.rem(step, self.stages)
        plgpu.barrier_wait(self.memory.full.at[stage])
        return stage

    def _release(self, step: jax.Array, stage: jax.Array) -> None:
        is_needed = step < self.steps - self.stages
        pl.when(is_needed)(lambda: plgpu.barrier_arrive(self.memory.free.at[stage]))

    def _columns(self, tile: int, first: Any = 0) -> Any:
        return pl.ds(first + (self.side * self.plan.tiles + tile) * TILE, TILE)

    def _window(self, stage: jax.Array, tile: int, name: str, start: int, length: int) -> Any:
        span = self.weights.streams[name].span
        lines = pl.ds(_line(self.part, self.plan.step, start, span), max(length // span, 1))
        return self.memory.streams[name].at[stage, lines, self._columns(tile)]

    def _decode(self, stage: jax.Array, start: int, tile: int) -> list[jax.Array]:
        window = functools.partial(self._window, stage, tile)
        return self.weights.decode(window, start, self.memory.vectors.get("table"))

    def _accumulate(self, sums: Any, terms: list[jax.Array], stage: jax.Array, start: int) -> None:
        own = pl.ds(self.part * self.plan.step + start, self.weights.run)
        for term in terms:
            plgpu.wgmma(sums, term, self.memory.x.at[stage, :, own].transpose((1, 0)))

    def store(self, totals: list[jax.Array], vectors: dict[str, Any], out: Any) -> None:
        plan, memory = self.plan, self.memory
        self._meet()  # Until all are here, some may still read x.
        if plan.along > 1:
            for tile, total in enumerate(totals):
                memory.parts[self.worker, tile] = total
            self._meet()

        @pl.when(self.part == 0)
        def _() -> None:
            for tile, total in enumerate(totals):
                for other in range(1, plan.along):
                    theirs = memory.parts.at[other * plan.across + self.side, tile]
                    total += plgpu.load(theirs, layout=WGMMA)
                if out.dtype != jnp.int32:
                    total = self._scaled(total, tile, vectors).astype(out.dtype)
                place = out.at[pl.ds(self.row, plan.rows), self._columns(tile, self.column)]
                if is_staged(out.dtype):
                    staged = memory.results.at[self.side * plan.tiles + tile]
                    staged.transpose((1, 0))[...] = total
                    plgpu.commit_smem()
                    plgpu.copy_smem_to_gmem(staged, place)
                else:
                    place.transpose((1, 0))[...] = plgpu.layout_cast(total, TURNED)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _meet(self) -> None:
        plgpu.barrier_arrive(self.memory.done)
        plgpu.barrier_wait(self.memory.done)

    def _scaled(self, total: jax.Array, tile: int, vectors: dict[str, Any]) -> jax.Array:
        total = total.astype(jnp.float32) * self.weights.unit
        places = {"columns": self._columns(tile), "rows": pl.ds(0, self.plan.rows)}
        for axis, (name, place) in enumerate(places.items()):
            if name in vectors and vectors[name].shape == (1,):
                total *= self.memory.vectors[name][0].astype(jnp.float32)
            elif name in vectors:
                total *= spread(line(self.memory.vectors[name].at[place], axis), total.shape, axis)
        return total


def _line(index: Any, length: int, start: int, span: int) -> Any:
    """The line that holds `index * length + start`, in a form that the compiler sees is aligned."""
    if length % span == 0:
        return index * (length // span) + start // span
    return lax.div(index * length + start, span)
