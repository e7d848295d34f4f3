"""The product on NVIDIA Hopper GPUs, in Pallas with the Mosaic GPU back end.

Weights are the tensor cores' left operand, which may come from registers, so they are decoded there
and never written out. Codes are exact in bfloat16. Scales are applied to float32 sums, a group at a
time, so no weight is ever rounded. One warpgroup copies operands into shared memory for the others.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector

from jaxq.codes.formats import FloatFormat
from jaxq.tensors.layout import Layout

TILE = 64  # The columns of weights in one tensor core instruction.
_UNIT = 2.0**-6  # Decoding gives values in this unit, the largest that one multiply can reach.
_RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # JAX 0.12 moved it.
_WGMMA = plgpu.Layout.WGMMA


class Plan(NamedTuple):
    """How a thread block shares out its work.

    Attributes:
        rows: The rows of x that it takes.
        tiles: The tiles of columns that each warpgroup takes.
        across: Warpgroups side by side along the columns.
        along: Warpgroups that share the contracted axis, and add up their results at the end.
        step: The contracted length that a warpgroup takes from each stage.
        stages: How many stages are in shared memory, or on their way there.
        cluster: How many blocks get x from one copy.
    """

    rows: int
    tiles: int = 1
    across: int = 1
    along: int = 1
    step: int = 128
    stages: int = 4
    cluster: int = 1


def centred_dot(
    x: jax.Array, words: jax.Array, scale: jax.Array, layout: Layout, plan: Plan, wide: bool
) -> jax.Array:
    """Bfloat16 `x` times scaled codes, an integer's counted from the middle of its range.

    Returns bfloat16 `[M, N]`, or if `wide` float32 `[N, M]` with M padded to whole blocks.
    """
    (rows, depth), columns = x.shape, words.shape[1]
    per_word, workers = layout.word_bits // layout.format.bits, plan.across * plan.along
    stage_depth, width = plan.step * plan.along, TILE * plan.tiles * plan.across
    steps = pl.cdiv(depth, stage_depth)
    # Tensor cores truncate their sums, so a wide result is gathered in short runs like a group's.
    scales_last = layout.groups == 1 and not wide
    group = layout.group_size if layout.groups > 1 else steps * stage_depth
    run, stage_groups = min(group, plan.step, 128), max(stage_depth // group, 1)
    runs = [(start, tile) for start in range(0, plan.step, run) for tile in range(plan.tiles)]
    accumulator = plgpu.ACC((TILE, plan.rows), jnp.float32)

    def kernel(x_ref: Any, words_ref: Any, scale_ref: Any, out_ref: Any, *scratch: Any) -> None:
        (x_smem, (out_smem, sums_smem)), words_smem, scale_smem, full, free, done = scratch
        worker = lax.axis_index("worker")
        block = lax.axis_index("columns") * plan.cluster
        first_column = (block + (lax.axis_index("cluster") if plan.cluster > 1 else 0)) * width
        own_rows = pl.ds(lax.axis_index("rows") * plan.rows, plan.rows)
        side, part = lax.rem(worker, plan.across), lax.div(worker, plan.across)

        def tile_columns(tile: int, first: Any = 0) -> Any:
            return pl.ds(first + (side * plan.tiles + tile) * TILE, TILE)

        def fetch(step: jax.Array) -> None:
            stage, own_columns = lax.rem(step, plan.stages), pl.ds(first_column, width)
            pl.when(step >= plan.stages)(lambda: plgpu.barrier_wait(free.at[stage]))
            copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=full.at[stage])
            own_words = pl.ds(step * (stage_depth // per_word), stage_depth // per_word)
            copy(words_ref.at[own_words, own_columns], words_smem.at[stage])
            copy(
                x_ref.at[own_rows, pl.ds(step * stage_depth, stage_depth)],
                x_smem.at[stage],
                collective_axes="cluster" if plan.cluster > 1 else None,
            )
            if not scales_last:
                own_groups = pl.ds(lax.div(step * stage_depth, group), stage_groups)
                copy(scale_ref.at[own_groups, own_columns], scale_smem.at[stage])

        def weights(stage: jax.Array, start: int, tile: int) -> jax.Array:
            first = part * (plan.step // per_word) + start // per_word
            stored = words_smem.at[stage, pl.ds(first, run // per_word), tile_columns(tile)]
            return _decode(plgpu.load(stored.transpose((1, 0)), layout=_WGMMA), layout)

        def activations(stage: jax.Array, start: int) -> Any:
            return x_smem.at[stage, :, pl.ds(part * plan.step + start, run)].transpose((1, 0))

        def scales(ref: Any) -> jax.Array:
            loaded = plgpu.load(ref, layout=_WGMMA.reduce(1), optimized=False).astype(jnp.float32)
            return plgpu.layout_cast(lax.broadcast_in_dim(loaded, accumulator.shape, (0,)), _WGMMA)

        def release(step: jax.Array, stage: jax.Array) -> None:
            pl.when(step < steps - plan.stages)(lambda: plgpu.barrier_arrive(free.at[stage]))

        def scale_each_run(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            stage, totals = lax.rem(step, plan.stages), list(totals)
            plgpu.barrier_wait(full.at[stage])

            def multiply(index: int, decoded: jax.Array, sums: Any) -> tuple[jax.Array, Any]:
                plgpu.wgmma(sums, decoded, activations(stage, runs[index][0]))
                following = weights(stage, *runs[index + 1]) if index + 1 < len(runs) else None
                return sums[...], following  # Decoding overlaps the product.

            decoded = weights(stage, *runs[0])
            for index, (start, tile) in enumerate(runs):
                own_group = lax.div(part * plan.step + start, group)
                factors = scales(scale_smem.at[stage, own_group, tile_columns(tile)])
                sums, decoded = pl.run_scoped(
                    functools.partial(multiply, index, decoded), accumulator
                )
                totals[tile] += sums * factors
            release(step, stage)
            return totals

        def scale_once(*sums: Any) -> list[jax.Array]:
            own = [scale_ref.at[0, tile_columns(tile, first_column)] for tile in range(plan.tiles)]
            factors = [scales(ref) for ref in own]

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                stage = lax.rem(step, plan.stages)
                plgpu.barrier_wait(full.at[stage])
                for start, tile in runs:
                    decoded = weights(stage, start, tile)
                    plgpu.wgmma_wait(0)
                    plgpu.wgmma(sums[tile], decoded, activations(stage, start))
                plgpu.wgmma_wait(0)
                release(step, stage)

            return [total[...] * factor for total, factor in zip(sums, factors, strict=True)]

        def meet() -> None:
            plgpu.barrier_arrive(done)
            plgpu.barrier_wait(done)

        def store(totals: list[jax.Array]) -> None:
            for tile, total in enumerate(totals):
                for other in range(1, plan.along):
                    theirs = sums_smem.at[other * plan.across + side, tile]
                    total += plgpu.load(theirs, layout=_WGMMA)
                total *= 1 / _UNIT
                if wide:
                    out_ref[tile_columns(tile, first_column), own_rows] = total
                    continue
                staged = out_smem.at[side * plan.tiles + tile]
                staged.transpose((1, 0))[...] = total.astype(x.dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(
                    staged, out_ref.at[own_rows, tile_columns(tile, first_column)]
                )
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        needs_registers = plan.rows * plan.tiles >= 128 and workers == 2

        @pl.when(worker == workers)
        def _() -> None:
            if needs_registers:
                plgpu.set_max_registers(24, action="decrease")
            pl.loop(0, steps)(fetch)

        @pl.when(worker < workers)
        def _() -> None:
            if needs_registers:
                plgpu.set_max_registers(240, action="increase")
            if scales_last:
                totals = pl.run_scoped(scale_once, *[accumulator] * plan.tiles)
            else:
                zeros = plgpu.layout_cast(jnp.zeros(accumulator.shape, jnp.float32), _WGMMA)
                totals = lax.fori_loop(0, steps, scale_each_run, [zeros] * plan.tiles)
            meet()  # Results take the place of x in shared memory.
            if plan.along > 1:
                for tile, total in enumerate(totals):
                    sums_smem[worker, tile] = total
                meet()
            pl.when(part == 0)(lambda: store(totals))

    grid = (pl.cdiv(columns, width * plan.cluster), pl.cdiv(rows, plan.rows))
    clustered: dict[str, Any] = {}
    free_barrier: Any = plgpu.Barrier
    if plan.cluster > 1:
        clustered = {"cluster": (plan.cluster,), "cluster_names": ("cluster",)}
        free_barrier = functools.partial(plgpu.ClusterBarrier, collective_axes=("cluster",))
    sums_shape = (workers, plan.tiles, TILE, plan.rows) if plan.along > 1 else (8, 32)
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((columns, grid[1] * plan.rows), jnp.float32)
        if wide
        else jax.ShapeDtypeStruct((rows, columns), x.dtype),
        scratch_types=[
            _RefUnion(
                _swizzled((plan.stages, plan.rows, stage_depth), x.dtype, min(run, TILE)),
                [
                    _swizzled((width // TILE, plan.rows, TILE), x.dtype),
                    _swizzled(sums_shape, jnp.float32, min(plan.rows, 32)),
                ],
            ),
            _swizzled((plan.stages, stage_depth // per_word, width), words.dtype),
            plgpu.SMEM((plan.stages, stage_groups, width), scale.dtype),
            plgpu.Barrier(num_arrivals=2 if scales_last else 3, num_barriers=plan.stages),
            free_barrier(num_arrivals=workers, num_barriers=plan.stages),
            plgpu.Barrier(num_arrivals=workers),
        ],
        grid=grid,
        grid_names=("columns", "rows"),
        num_threads=workers + 1,
        thread_name="worker",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        **clustered,
    )(x, words, scale)


def _swizzled(shape: tuple[int, ...], dtype: Any, line: int = TILE) -> Any:
    """Shared memory in lines of `line` values, arranged to avoid bank conflicts."""
    transforms = (
        plgpu.TilingTransform((8, line)),  # type: ignore[abstract]
        plgpu.SwizzleTransform(line * np.dtype(dtype).itemsize),  # type: ignore[abstract]
    )
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _decode(words: jax.Array, layout: Layout) -> jax.Array:
    """`[column, word]` as bfloat16 `[column, code]`, in `_UNIT`s. Every step is exact.

    A field's bits are read as a tiny bfloat16, subnormals included, and scaled up by a multiply.
    """
    format = layout.format

    def masked(shift: int, mask: int) -> jax.Array:
        return shifted(shift) & np.uint16(mask)

    def times(bits: jax.Array, factor: float) -> jax.Array:
        return lax.bitcast_convert_type(bits, jnp.bfloat16) * jnp.bfloat16(factor * _UNIT)

    def field(bit: int) -> jax.Array:
        if isinstance(format, FloatFormat):
            gap = 7 - format.mantissa_bits
            magnitude = masked(bit - gap, format.magnitude_mask << gap)
            return times(
                magnitude | masked(bit + format.bits - 16, 0x8000), 2.0 ** (127 - format.bias)
            )
        # The bfloat16 with bits n is n * 2**-133 for any n below 256.
        byte, place = bit // 8 * 8, bit % 8
        value = times(masked(byte, (1 << format.bits) - 1 << place), 2.0 ** (133 - place))
        return value - jnp.bfloat16(_UNIT * (1 << format.bits - 1))

    shifted = functools.cache(functools.partial(_shift_pairs, words))
    fields = [field(bit) for bit in range(0, layout.word_bits, format.bits)]
    blocks = range(0, words.shape[1], layout.streams)
    return jnp.concatenate([f[:, i : i + layout.streams] for i in blocks for f in fields], axis=1)


def _shift_pairs(words: jax.Array, right: int) -> jax.Array:
    """Shift each register's two words as one. Bits that cross over must be masked afterwards."""
    if right == 0:
        return words
    result = plgpu.ShapeDtypeStruct(words.shape, words.dtype, layout=_WGMMA)

    @plgpu.inline_mgpu(arg_types=(_WGMMA,), return_type=result)  # type: ignore[untyped-decorator]
    def shift(_: Any, array: Any) -> Any:
        whole = ir.VectorType.get((1,), ir.IntegerType.get_signless(32))
        operation = arith.shrui if right > 0 else arith.shli
        registers = np.empty_like(array.registers)
        for index, pair in np.ndenumerate(array.registers):
            moved = operation(vector.bitcast(whole, pair), mgpu.c(abs(right), whole))
            registers[index] = vector.bitcast(pair.type, moved)
        return mgpu.FragmentedArray(_registers=registers, _layout=array.layout, _is_signed=False)

    return shift(words)
