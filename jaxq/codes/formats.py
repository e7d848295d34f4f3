"""Number formats: frozen values that say what a code of a few bits means.

An element format describes one code. Each has a `name`, `bits`, the `min` and `max` of its values,
and a `ladder`: `(first, step)` if a stored field means `first + step * field`, and otherwise None.
A `BlockFormat` adds how groups of such codes are scaled.
"""

import dataclasses
import difflib
import math
import re
from collections.abc import Sequence
from typing import Any, Literal, TypeGuard, get_args

import numpy as np
from jax.typing import ArrayLike, DTypeLike

Specials = Literal["ieee", "fn", "fnuz", "none"]
SuperGroupSize = int | Literal["channel", "tensor"]


@dataclasses.dataclass(frozen=True)
class IntFormat:
    """Integers from `min` to `max`.

    Attributes:
        bits: The width of a code, from 1 to 8.
        signed: Whether codes lie around zero, as in two's complement, or start at zero.
    """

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

    @property
    def ladder(self) -> tuple[int, int]:
        return self.min, 1


@dataclasses.dataclass(frozen=True)
class SignFormat:
    """The codes -1 and 1, and 0 if `zero`. Their scales are fitted for least squared error."""

    zero: bool
    min = -1
    max = 1

    @property
    def name(self) -> str:
        return "ternary" if self.zero else "binary"

    @property
    def bits(self) -> int:
        return 1 + self.zero

    @property
    def ladder(self) -> tuple[int, int]:
        return -1, 2 - self.zero


@dataclasses.dataclass(frozen=True)
class FloatFormat:
    """Floats of at most 8 bits, laid out as sign, exponent, mantissa.

    Its finite values run from `min` to `max`.

    Attributes:
        bias: What is subtracted from the stored exponent.
        signed: Whether there is a sign bit.
        specials: Which codes are not numbers. With "ieee" the top exponent holds Inf and NaN.
            With "fn" the all-ones magnitude is NaN, with "fnuz" the code of -0 is, and with
            "none" every code is a number.
        subnormals: Whether exponent 0 holds zero and the subnormals. If not, there is no zero.
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials
    signed: bool = True
    subnormals: bool = True
    ladder = None

    def __post_init__(self) -> None:
        if not 1 <= self.bits <= 8:
            raise ValueError(f"{self.name} has {self.bits} bits; a format may have 1 to 8")
        if self.specials not in get_args(Specials):
            raise ValueError(
                f"specials={self.specials!r} is unknown; use 'ieee', 'fn', 'fnuz' or 'none'"
            )
        if self.specials == "fnuz" and not self.signed:
            raise ValueError("specials='fnuz' puts NaN on -0, so it needs signed=True; use 'fn'")
        if self.specials == "ieee" and self.mantissa_bits < 1:
            raise ValueError("specials='ieee' needs a mantissa bit to tell NaN from Inf; use 'fn'")
        if self.mantissa_bits < 0 or self.max_code < 1 << self.mantissa_bits:
            raise ValueError(
                f"exponent_bits={self.exponent_bits} and mantissa_bits={self.mantissa_bits} leave "
                f"{self.name} no normal number; add exponent bits, or use a TableFormat"
            )
        # Only a power of two can be decoded at float32's exponent 0.
        most = 126 - self.mantissa_bits if self.subnormals or self.mantissa_bits else 127
        least = (self.max_code >> self.mantissa_bits) - 127
        if not least <= self.bias <= most:
            raise ValueError(
                f"bias={self.bias} puts values of {self.name} outside float32's range; "
                f"use {least} to {most}, or fewer exponent bits"
            )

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
        return math.ldexp(1 + mantissa / 2**self.mantissa_bits, exponent - self.bias)

    @property
    def min(self) -> float:
        return -self.max if self.signed else 0.0


@dataclasses.dataclass(frozen=True, init=False)
class TableFormat:
    """Codes that index a table of 2 to 256 numbers, in any order. They are rounded to float32.

    `group_size`, if given, is the default for tensors of this format.

    >>> TableFormat("powers", [-4, -2, -1, 0, 1, 2, 4]).bits
    3
    """

    name: str
    values: tuple[float, ...]
    group_size: int | None
    ladder = None

    def __init__(
        self, name: str, values: ArrayLike | Sequence[float], group_size: int | None = None
    ) -> None:
        if group_size is not None:
            _check_group_size(group_size)
        table = np.asarray(values)
        if not np.can_cast(table.dtype, np.float64):
            raise TypeError(f"values has dtype {table.dtype}; pass a list or array of real numbers")
        if table.ndim != 1 or not 2 <= len(table) <= 256:
            raise ValueError(
                f"values has shape {table.shape}; pass a flat list of 2 to 256 numbers"
            )
        table = table.astype(np.float64)
        if not (np.abs(table) <= np.finfo(np.float32).max).all():
            raise ValueError("values holds NaN, Inf or a number beyond float32; remove it")
        table = table.astype(np.float32)
        if table.min() == table.max():
            raise ValueError(f"values are all {table[0]}; pass at least two different numbers")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "values", tuple(table.tolist()))
        object.__setattr__(self, "group_size", group_size)

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @property
    def min(self) -> float:
        return min(self.values)

    @property
    def max(self) -> float:
        return max(self.values)


Format = IntFormat | SignFormat | FloatFormat | TableFormat
ScaleFormat = IntFormat | FloatFormat


@dataclasses.dataclass(frozen=True, init=False)
class BlockFormat:
    """An element format, with the size of its groups and the way that their scales are stored.

    Attributes:
        scale_format: The format of a group's scale and offset, or None for a plain float. Scales
            that are powers of two follow the MX rule.
        super_group_size: How many values share a float that multiplies their groups' scales.
        unit: A power of two that multiplies every scale, for fixed-point elements.

    >>> BlockFormat("q4_k", "uint4", 32, scale_format="uint6", super_group_size=256).bits
    4
    """

    name: str
    element: Format
    group_size: int
    scale_format: ScaleFormat | None
    super_group_size: SuperGroupSize | None
    unit: float

    def __init__(
        self,
        name: str,
        element: "FormatLike",
        group_size: int,
        scale_format: "FormatLike | None" = None,
        super_group_size: SuperGroupSize | None = None,
        unit: float = 1.0,
    ) -> None:
        element = get_format(element)
        if isinstance(element, BlockFormat):
            raise ValueError(f"element={element.name!r} has blocks itself; pass its .element")
        _check_group_size(group_size)
        scale_format = get_scale_format(element, scale_format, super_group_size)
        super_run(super_group_size, group_size)
        if math.frexp(unit)[0] != 0.5 or (unit != 1 and (super_group_size or not scale_format)):
            raise ValueError(
                f"unit={unit} must be a power of two, and goes with a scale_format that has no "
                "super_group_size; leave it at 1"
            )
        values = name, element, int(group_size), scale_format, super_group_size, float(unit)
        for field, value in zip(dataclasses.fields(self), values, strict=True):
            object.__setattr__(self, field.name, value)

    @property
    def bits(self) -> int:
        """The bits of one code, without its share of the scales."""
        return self.element.bits


FormatLike = Format | BlockFormat | DTypeLike


def get_format(format: FormatLike) -> Format | BlockFormat:
    """Return the format that a name, a dtype such as `jnp.int4`, or a format stands for."""
    if isinstance(format, Format | BlockFormat):
        return format
    name = np.dtype(format).name if isinstance(format, type | np.dtype) else str(format)
    if name in FORMATS:
        return FORMATS[name]
    near = difflib.get_close_matches(re.sub("^fp", "float", name.lower()), FORMATS, cutoff=0.5)
    remedy = f"did you mean {' or '.join(near)}?" if near else f"use one of {', '.join(FORMATS)}"
    raise ValueError(f"format={name!r} is unknown; {remedy}")


def get_element(format: FormatLike) -> Format:
    """The format of one code."""
    format = get_format(format)
    return format.element if isinstance(format, BlockFormat) else format


def is_asymmetric(format: Format) -> bool:
    """Whether fitting gives each group an offset."""
    return isinstance(format, IntFormat) and not format.signed


def get_scale_format(
    element: Format, scale_format: FormatLike | None, super_group_size: SuperGroupSize | None
) -> ScaleFormat | None:
    """Check the format of a group's scale. Under a second level, it is int8 by default."""
    if scale_format is None:
        return None if super_group_size is None else IntFormat(8, signed=True)
    format = get_format(scale_format)
    problem = f"scale_format={format.name!r}"
    if not isinstance(format, ScaleFormat) or format.max <= 0:
        raise ValueError(f"{problem} cannot hold scales; use an integer or float such as 'int8'")
    if is_asymmetric(element) and isinstance(format, FloatFormat):
        raise ValueError(f"{problem} cannot hold the offsets of {element.name}; use 'int8'")
    has_nan = isinstance(format, FloatFormat) and format.specials != "none"
    if super_group_size is None and not has_nan:
        raise ValueError(f"{problem} needs a float scale above it; pass super_group_size too")
    if super_group_size is not None and is_power_of_two(format):
        raise ValueError(f"{problem} needs no scale above it; leave super_group_size out")
    return format


def is_power_of_two(format: ScaleFormat | None) -> bool:
    return isinstance(format, FloatFormat) and not (
        format.mantissa_bits or format.subnormals or format.signed
    )


def super_run(super_group_size: SuperGroupSize | None, group_size: int) -> int | None:
    """How many groups a super group holds, if its size is a length."""
    if super_group_size in (None, "channel", "tensor"):
        return None
    if not _is_length(super_group_size) or int(super_group_size) % group_size:
        raise ValueError(
            f"super_group_size={super_group_size!r} is not a whole number of groups; use a "
            f"multiple of {group_size}, 'channel' or 'tensor'"
        )
    return int(super_group_size) // group_size


def _check_group_size(group_size: int) -> None:
    if not _is_length(group_size):
        raise ValueError(f"group_size={group_size!r} is not a length; pass an int above 0")


def _is_length(value: Any) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value > 0)


_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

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
    TableFormat("iq4_nl", _IQ4_NL),
    TableFormat("nf4", _NF4, group_size=64),
    SignFormat(zero=True),
    SignFormat(zero=False),
]
FORMATS: dict[str, Format | BlockFormat] = {format.name: format for format in _BUILT_IN}
FORMATS |= {
    format.name: format
    for format in (
        BlockFormat("mxfp4", "float4_e2m1fn", 32, "float8_e8m0fnu"),
        BlockFormat("mxfp6", "float6_e2m3fn", 32, "float8_e8m0fnu"),
        BlockFormat("mxfp6_e3m2", "float6_e3m2fn", 32, "float8_e8m0fnu"),
        BlockFormat("mxfp8", "float8_e4m3fn", 32, "float8_e8m0fnu"),
        BlockFormat("mxfp8_e5m2", "float8_e5m2", 32, "float8_e8m0fnu"),
        BlockFormat("mxint8", "int8", 32, "float8_e8m0fnu", unit=2.0**-6),
        BlockFormat("nvfp4", "float4_e2m1fn", 16, "float8_e4m3fn", super_group_size="tensor"),
    )
}
FORMATS |= {"mxfp6_e2m3": FORMATS["mxfp6"], "mxfp8_e4m3": FORMATS["mxfp8"]}
