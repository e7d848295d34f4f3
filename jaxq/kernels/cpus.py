"""The kinds of CPU, and the row counts at which each changes from one kernel to the next."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxq.codes.formats import TableFormat
from jaxq.codes.tables import polynomial
from jaxq.kernels.rows.floats import is_small_int8_by_channel
from jaxq.tensors.tensor import QuantizedTensor


class Cpu(NamedTuple):
    """What differs between kinds of CPU.

    Attributes:
        fast_dots: Whether the library's dots have instructions that XLA's own loops do not use.
        strip_rows: The most rows for `by_strips`, which needs 32 registers of 16 floats.
        int8_share: The share of the budget for an int8 tile.
        int8_caches: Its size, in caches. A fast dot ends so soon that handing each tile to the
            threads costs more than misses do.
        short_side_rows: The fewest rows at which `rounded_rows` gives way beside a short side,
            where other kernels' passes over x and the result weigh more.
        few_weights: With fewer weights than this for each entry of a row of x and of the result,
            those passes cost more than `int8_tiles` saves.
    """

    fast_dots: bool
    strip_rows: int
    int8_share: float
    int8_caches: int
    short_side_rows: int
    few_weights: int


AVX2 = Cpu(
    fast_dots=False, strip_rows=0, int8_share=0.8, int8_caches=1, short_side_rows=0, few_weights=480
)
AVX512 = Cpu(
    fast_dots=True,
    strip_rows=32,
    int8_share=0.55,
    int8_caches=3,
    short_side_rows=48,
    few_weights=240,
)
ARM = AVX512._replace(strip_rows=0)


class Crossovers(NamedTuple):
    """The most rows for `lookup_row` and `float_rows`, and the fewest for the other kernels.

    Attributes:
        unrounded_strips: The fewest at which strips are faster even than `rounded_rows`.
    """

    lookup: int
    float_rows: int
    int8_tiles: int
    strips: int = 3
    unrounded_strips: int = 64


_SHORT_SIDE = 768
# With VNNI, an int8 dot takes 2.5 times as long on JAX 0.10 as on 0.12.
_TILE_ROWS = 24 if jax.__version_info__ >= (0, 12) else 48
# Without fast dots, and with them. The cheaper the unpacking, the later tiles take over.
_CROSSOVERS = {
    "up to 4 bits": (Crossovers(0, 16, 192), Crossovers(0, 8, _TILE_ROWS)),
    "5 to 7 bits": (Crossovers(0, 8, 64), Crossovers(0, 4, _TILE_ROWS, unrounded_strips=17)),
    "8 bits": (Crossovers(0, 8, 64), Crossovers(0, 4, _TILE_ROWS, unrounded_strips=8)),
    "small int8": (Crossovers(0, 16, 64), Crossovers(0, 4, _TILE_ROWS)),
    "float": (Crossovers(0, 8, 32), Crossovers(0, 4, _TILE_ROWS)),
    "polynomial": (Crossovers(1, 6, 32), Crossovers(1, 3, _TILE_ROWS, strips=1)),
    "table": (Crossovers(5, 2, 32), Crossovers(2, 2, _TILE_ROWS, strips=1)),
}


@functools.cache
def this_cpu() -> Cpu:
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    present = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    if present & {"X86_V4", "AVX512_SKX"}:
        return AVX512
    return ARM if "ASIMDDP" in present else AVX2


def crossovers(q: QuantizedTensor, cpu: Cpu) -> Crossovers:
    usual = _CROSSOVERS[_kind(q)][cpu.fast_dots]
    if min(q.shape) > _SHORT_SIDE:
        return usual
    rounded = max(usual.int8_tiles, cpu.short_side_rows)
    return usual._replace(int8_tiles=rounded, unrounded_strips=rounded)


def _kind(q: QuantizedTensor) -> str:
    format = q.layout.format
    if format.ladder is None and isinstance(format, TableFormat):
        return "polynomial" if polynomial(format.values) else "table"
    if format.ladder is None:
        return "float"
    if format.bits == 8:
        return "small int8" if is_small_int8_by_channel(q) else "8 bits"
    return "up to 4 bits" if format.bits <= 4 else "5 to 7 bits"
