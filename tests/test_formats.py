import dataclasses

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxq import FloatFormat, IntFormat, get_format
from jaxq.formats import FORMATS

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
