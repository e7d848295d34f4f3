import dataclasses

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxq import BlockFormat, FloatFormat, IntFormat, TableFormat, get_format
from jaxq.codes.formats import FORMATS

FLOATS = [name for name in FORMATS if name.startswith("float") and hasattr(ml_dtypes, name)]


@pytest.mark.parametrize("name", FLOATS)
def test_float_limits_match_ml_dtypes(name):
    format, info = get_format(name), ml_dtypes.finfo(getattr(ml_dtypes, name))
    assert (format.bits, format.max) == (info.bits, float(info.max))
    assert (format.exponent_bits, format.mantissa_bits) == (info.nexp, info.nmant)


@pytest.mark.parametrize("name", ["int2", "uint2", "int4", "uint4", "int8", "uint8"])
def test_integer_limits_match_ml_dtypes(name):
    format, info = get_format(name), ml_dtypes.iinfo(np.dtype(name))
    assert (format.name, format.min, format.max) == (name, info.min, info.max)


@pytest.mark.parametrize("spelling", ["int4", jnp.int4, np.dtype(jnp.int4), IntFormat(4, True)])
def test_a_format_is_a_name_a_dtype_or_a_value(spelling):
    assert {IntFormat(4, signed=True): "found"}[get_format(spelling)] == "found"


def test_formats_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        get_format("int4").bits = 3


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("int44", "did you mean int4"),
        ("INT8", "did you mean int8"),
        ("fp8_e4m3fn", "did you mean float8_e4m3fn"),
        (jnp.float32, "'float32' is unknown"),
        ("mxfp5", "did you mean mxfp"),
        ("?", "use one of int1, int2"),
    ],
)
def test_unknown_formats_get_suggestions(name, advice):
    with pytest.raises(ValueError, match=advice):
        get_format(name)


def test_formats_have_1_to_8_bits():
    for bits in (0, 9):
        with pytest.raises(ValueError, match="1 to 8"):
            IntFormat(bits, signed=True)
    with pytest.raises(ValueError, match="half has 16 bits"):
        FloatFormat("half", 5, 10, 15, "ieee")


def test_a_table_is_a_value_however_it_is_spelled():
    values = [0.1, -3, 2]
    spellings = [values, tuple(values), np.array(values), jnp.array(values)]
    (table,) = {TableFormat("mine", spelling) for spelling in spellings}
    assert (table.bits, table.min, table.max) == (2, -3, 2)
    assert [TableFormat("t", range(n)).bits for n in (2, 4, 5, 256)] == [1, 2, 3, 8]


def test_ladders():
    names = ["int4", "uint3", "ternary", "binary", "nf4", "float4_e2m1fn"]
    ladders = [(-8, 1), (0, 1), (-1, 1), (-1, 2), None, None]
    assert [get_format(name).ladder for name in names] == ladders


@pytest.mark.parametrize(
    ("kind", "arguments", "error", "message"),
    [
        (TableFormat, ([1],), ValueError, "2 to 256"),
        (TableFormat, (range(257),), ValueError, "2 to 256"),
        (TableFormat, (np.eye(2),), ValueError, "a flat list"),
        (TableFormat, ([0, np.nan],), ValueError, "NaN, Inf"),
        (TableFormat, ([0, 1e39],), ValueError, "beyond float32"),
        (TableFormat, ([1, 1],), ValueError, "two different"),
        (TableFormat, ([1j, 1],), TypeError, "real numbers"),
        (TableFormat, ([0, 1], 0), ValueError, "group_size=0"),
        (FloatFormat, (2, 1, 1, "nan"), ValueError, "specials='nan' is unknown"),
        (FloatFormat, (0, 3, 1, "none"), ValueError, "no normal number"),
        (FloatFormat, (3, 0, 1, "ieee"), ValueError, "needs a mantissa bit"),
        (FloatFormat, (3, 1, 1, "fnuz", False), ValueError, "needs signed=True"),
        (FloatFormat, (2, 1, 200, "none"), ValueError, "bias=200.*use -124 to 125"),
        (BlockFormat, ("mxfp4", 32), ValueError, r"pass its \.element"),
        (BlockFormat, ("int4", "channel"), ValueError, "not a length"),
        (BlockFormat, ("int4", 32, "nf4", 256), ValueError, "cannot hold scales"),
        (BlockFormat, ("int4", 32, "int8"), ValueError, "pass super_group_size"),
        (BlockFormat, ("int4", 32, "int8", 100), ValueError, "multiple of 32"),
        (BlockFormat, ("uint4", 32, "float8_e8m0fnu"), ValueError, "offsets of uint4"),
        (BlockFormat, ("int4", 32, "float8_e8m0fnu", 256), ValueError, "no scale above it"),
        (BlockFormat, ("int4", 32, "float8_e8m0fnu", None, 3), ValueError, "power of two"),
    ],
)
def test_bad_definitions_are_refused(kind, arguments, error, message):
    with pytest.raises(error, match=message):
        kind("mine", *arguments)
