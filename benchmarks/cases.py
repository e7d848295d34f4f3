"""What the CPU benchmark runs, and the targets that it holds the results to."""

import dataclasses
from collections.abc import Mapping
from typing import Any

Shape = tuple[int, int]

SHAPES = [
    (576, 1536),
    (960, 2560),
    (1000, 3001),
    (4096, 4096),
    (576, 49152),
    (4096, 11008),
    (14336, 4096),
]
ROWS = [1, 2, 3, 4, 8, 16, 32, 128, 512]
# Where `OTHERS` run by default.
FEW_SHAPES = [(576, 1536), (4096, 11008)]
FEW_ROWS = [1, 8, 128]


@dataclasses.dataclass(frozen=True)
class Case:
    """`jaxq.quantize(w, format, **options)`, and what matches it in the other libraries."""

    name: str
    format: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    ggml: str | None = None
    ort_bits: int | None = None  # In groups of `options["group_size"]`.


INT4 = [
    Case("int4/32", "int4", {"group_size": 32}, ggml="Q4_0", ort_bits=4),
    Case("int4/128", "int4", {"group_size": 128}, ggml="Q4_0", ort_bits=4),
]
OTHERS = [
    Case("int2", "int2", {"group_size": 32}, ggml="Q2_0", ort_bits=2),
    Case("int3", "int3", ggml="Q3_K"),
    Case("int5", "int5", ggml="Q5_0"),
    Case("int6", "int6", ggml="Q6_K"),
    Case("int8/channel", "int8", {"group_size": "channel"}, ggml="Q8_0"),
    Case("int8/32", "int8", {"group_size": 32}, ggml="Q8_0", ort_bits=8),
    Case("mxint8", "mxint8", ggml="Q8_0"),
    Case("uint4", "uint4", ggml="Q4_1"),
    Case("uint4/two-level", "uint4", {"super_group_size": 256}, ggml="Q4_K"),
    Case("float8_e4m3fn", "float8_e4m3fn", ggml="F8_E4M3"),
    Case("float8_e5m2", "float8_e5m2"),
    Case("nf4", "nf4"),
    Case("iq4_nl", "iq4_nl", ggml="IQ4_NL"),
    Case("mxfp4", "mxfp4", ggml="MXFP4"),
    Case("mxfp6", "mxfp6"),
    Case("mxfp8", "mxfp8"),
    Case("nvfp4", "nvfp4", ggml="NVFP4"),
    Case("ternary", "ternary", ggml="TQ2_0"),
    Case("binary", "binary", ggml="Q1_0"),
]

# What jaxq is compared with. Of several peers, the fastest counts.
NATIVE, GGML, ORT, DENSE, BANDWIDTH = "best native", "llama.cpp", "ORT", "dense", "bandwidth"
# Any target also holds once the weights are read at this share of the read bandwidth.
SATURATED = 0.9


def targets(case: Case, activations: str, rows: int) -> dict[str, float | None]:
    """How many times as fast as each baseline the product should be. None only reports it."""
    int8 = activations == "int8"
    if case in INT4:
        if int8:
            return {NATIVE: 1.1 if rows == 1 else 1.2 if rows < 128 else 2, DENSE: 0.95}
        return {ORT: 2 if rows == 1 else 1.5 if rows < 128 else 1, DENSE: 0.95}
    if int8:
        return {GGML: 1, ORT: None, DENSE: 0.95} | ({BANDWIDTH: 0.6} if rows == 1 else {})
    # Not ORT: on AVX2 its float product at 2 and 8 bits is a fallback, 30 times as slow as dense.
    return {DENSE: 2 if rows == 1 else 0.95}
