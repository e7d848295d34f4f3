"""Number formats: frozen values that say what a code of a few bits means."""

import dataclasses
import difflib
from typing import Literal

import numpy as np
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class IntFormat:
    """Integers of 1 to 8 bits."""

    bits: int
    signed: bool

    def __post_init__(self) -> None:
        if not 1 <= self.bits <= 8:
            raise ValueError(f"bits={self.bits} is not supported; use 1 to 8")

    @property
    def name(self) -> str:
        return f"{'int' if self.signed else 'uint'}{self.bits}"

    @property
    def min(self) -> int:
        return -(1 << self.bits - 1) if self.signed else 0

    @property
    def max(self) -> int:
        return self.min + (1 << self.bits) - 1


@dataclasses.dataclass(frozen=True)
class FloatFormat:
    """Floats of at most 8 bits, laid out as sign, exponent, mantissa.

    Attributes:
        specials: Which codes are not numbers. With "ieee" the top exponent holds Inf and NaN.
            With "fn" the all-ones magnitude is NaN, with "fnuz" the code of -0 is, and with
            "none" every code is a number.
        subnormals: Whether exponent 0 holds zero and the subnormals. If not, there is no zero.
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Literal["ieee", "fn", "fnuz", "none"]
    signed: bool = True
    subnormals: bool = True

    def __post_init__(self) -> None:
        if not 1 <= self.bits <= 8:
            raise ValueError(f"{self.name} has {self.bits} bits; a format may have 1 to 8")

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def magnitude_mask(self) -> int:
        return (1 << self.exponent_bits + self.mantissa_bits) - 1

    @property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1, "fnuz": 0, "none": 0}
        return self.magnitude_mask - reserved[self.specials]

    @property
    def max(self) -> float:
        exponent, mantissa = divmod(self.max_code, 1 << self.mantissa_bits)
        return 2.0 ** (exponent - self.bias) * (1 + mantissa / 2**self.mantissa_bits)

    @property
    def min(self) -> float:
        return -self.max if self.signed else 0.0


Format = IntFormat | FloatFormat
FormatLike = Format | DTypeLike

_BUILT_IN: list[Format] = [
    *(IntFormat(bits, signed) for signed in (True, False) for bits in range(1, 9)),
    FloatFormat("float8_e4m3fn", 4, 3, 7, "fn"),
    FloatFormat("float8_e5m2", 5, 2, 15, "ieee"),
    FloatFormat("float8_e4m3fnuz", 4, 3, 8, "fnuz"),
    FloatFormat("float8_e5m2fnuz", 5, 2, 16, "fnuz"),
    FloatFormat("float8_e4m3b11fnuz", 4, 3, 11, "fnuz"),
    FloatFormat("float8_e4m3", 4, 3, 7, "ieee"),
    FloatFormat("float8_e3m4", 3, 4, 3, "ieee"),
    FloatFormat("float6_e2m3fn", 2, 3, 1, "none"),
    FloatFormat("float6_e3m2fn", 3, 2, 3, "none"),
    FloatFormat("float4_e2m1fn", 2, 1, 1, "none"),
    FloatFormat("float8_e5m3fnu", 5, 3, 15, "fn", signed=False),
    FloatFormat("float8_e8m0fnu", 8, 0, 127, "fn", signed=False, subnormals=False),
]
FORMATS: dict[str, Format] = {format.name: format for format in _BUILT_IN}


def get_format(format: FormatLike) -> Format:
    """Return the format that a name, a dtype such as `jnp.int4`, or a format stands for."""
    if isinstance(format, Format):
        return format
    name = np.dtype(format).name if isinstance(format, type | np.dtype) else str(format)
    if name in FORMATS:
        return FORMATS[name]
    near = difflib.get_close_matches(name.lower().replace("fp", "float"), FORMATS, cutoff=0.5)
    remedy = f"did you mean {' or '.join(near)}?" if near else f"use one of {', '.join(FORMATS)}"
    raise ValueError(f"format={name!r} is unknown; {remedy}")
