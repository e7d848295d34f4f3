"""The CPU benchmark's results as text, worst first."""

import statistics
from collections.abc import Iterator, Sequence

from cases import SATURATED
from results import Comparison, Results


def _table(lines: Sequence[Sequence[str]], left: int) -> Iterator[str]:
    """Aligns the first `left` columns to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = enumerate(zip(line, widths, strict=True))
        yield "  ".join(f"{cell:{'<' if i < left else '>'}{w}}" for i, (cell, w) in cells).rstrip()


def _where(c: Comparison) -> str:
    return f"{c.case}, {c.shape}, {c.rows} row{'s' * (c.rows > 1)}, {c.activations} activations"


def _summary(comparisons: Sequence[Comparison], ranked: Sequence[Comparison]) -> Iterator[str]:
    if ranked:
        c = ranked[0]
        yield f"Worst: {c.ratio:.2f}x {c.peer} for a target of {c.target:g}x ({_where(c)})"
        yield f"Targets held: {sum(c.margin >= 1 for c in ranked)} of {len(ranked)}"
    rates = sorted({c.bandwidth / 1e9 for c in comparisons})
    yield f"Read bandwidth: {statistics.median(rates):.1f} GB/s ({rates[0]:.1f} to {rates[-1]:.1f})"
    c = max(comparisons, key=lambda c: c.compile_seconds)
    yield f"Longest compilation: {c.compile_seconds:.2f} s ({_where(c)})"

    def share(c: Comparison) -> float:
        return c.temporary_bytes / (4 * c.depth * c.columns)

    for what, size in {"": lambda c: c.temporary_bytes, " for its matrix": share}.items():
        c = max(comparisons, key=size)
        yield (
            f"Largest temporary memory{what}: {c.temporary_bytes / 1e6:.2f} MB, "
            f"{share(c):.0%} of the float32 weights ({_where(c)})"
        )
    c = max(comparisons, key=lambda c: c.error)
    yield f"Largest error against float64: {c.error:.1e} ({_where(c)})"


def _ranking(ranked: Sequence[Comparison]) -> Iterator[str]:
    head = "format,shape,x,against,rows,ms,their ms,ratio,target,bandwidth,margin"
    lines = [
        [
            *(c.case, c.shape, c.activations, c.peer, str(c.rows)),
            *(f"{1e3 * c.seconds:.3f}", f"{1e3 * c.peer_seconds:.3f}", f"{c.ratio:.2f}x"),
            *(f"{c.target:g}x", f"{c.bandwidth_share:.0%}", f"{c.margin:.2f}"),
        ]
        for c in ranked
    ]
    yield f"Worst first. The margin is ratio / target or bandwidth / {SATURATED:.0%}, if more."
    yield from _table([head.split(","), *lines], left=4)


def _grids(comparisons: Sequence[Comparison]) -> Iterator[str]:
    grids: dict[tuple[str, str], dict[tuple[str, str], dict[int, str]]] = {}
    for c in comparisons:
        line = grids.setdefault((c.activations, c.against), {}).setdefault((c.case, c.shape), {})
        line[c.rows] = f"{c.ratio:.2f}{'*' if c.margin < 1 else ' '}"
    for (activations, against), grid in grids.items():
        rows = sorted({count for line in grid.values() for count in line})
        lines = [
            [*key, *(grid[key].get(count, "") for count in rows)]
            for key in sorted(grid, key=lambda key: key[0])
        ]
        yield f"\n{activations} activations: speed over {against}, by rows (* misses its target)"
        yield from _table([["", "", *(f"{count} " for count in rows)], *lines], left=2)


def report(results: Results, worst: int) -> Iterator[str]:
    """The lines to print, with times for the `worst` comparisons."""
    comparisons = results.comparisons
    ranked = sorted((c for c in comparisons if c.target is not None), key=lambda c: c.margin)
    yield results.machine
    yield from (f"FAILED: {failure}" for failure in results.failures)
    if comparisons:
        yield from _summary(comparisons, ranked)
    yield from (f"Skipped: {note}" for note in results.skipped)
    if ranked:
        yield ""
        yield from _ranking(ranked[:worst])
    yield from _grids(comparisons)
