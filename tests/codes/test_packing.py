import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq import IntFormat, pack, unpack


def packed_by_python(codes, bits, bias=0):
    stream = sum((int(code) + bias) % 2**bits << i * bits for i, code in enumerate(codes))
    return list(stream.to_bytes(-(-len(codes) * bits // 8), "little"))


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_documented_bytes(self):
        twos_complement = self.variant(lambda codes: pack(codes, "int4"))
        offset_binary = self.variant(lambda codes: pack(codes, "int4", offset_binary=True))
        assert twos_complement(jnp.array([5, -3, 7, -8, -1])).tolist() == [0xD5, 0x87, 0x0F]
        assert offset_binary(jnp.array([5, -3, -1])).tolist() == [0x5D, 0x07]

    @chex.variants(with_jit=True, without_jit=True)
    def test_unpack_reads_a_prefix(self):
        read = self.variant(lambda data: unpack(data, "int4", 3))
        assert read(jnp.array([0xD5, 0x87, 0xFF], jnp.uint8)).tolist() == [5, -3, 7]


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize(("signed", "offset_binary"), [(True, False), (True, True), (False, False)])
def test_streams_match_python_integers(bits, signed, offset_binary):
    low = -(2 ** (bits - 1)) if signed else 0
    high = low + 2**bits - 1
    codes = np.random.default_rng(bits).integers(low - 2, high + 3, (2, 3, 259), np.int32)
    codes[0, 0, : 2**bits] = range(low, high + 1)
    saturated, format = codes.clip(low, high), IntFormat(bits, signed)
    expected = [
        [packed_by_python(row, bits, -low * offset_binary) for row in rows] for rows in saturated
    ]

    data = pack(jnp.asarray(codes), format, offset_binary)
    assert (data.dtype, data.tolist()) == (np.uint8, expected)
    back = unpack(np.array(expected, np.uint8), format, 259, offset_binary)
    assert (back.dtype, back.tolist()) == (np.int8 if signed else np.uint8, saturated.tolist())


@pytest.mark.parametrize(
    ("codes", "name", "expected"),
    [
        (np.array([2**32, -(2**32), 2**31 + 5]), "int4", [7, -8, 7]),
        (np.array([2**63, 0, 1], np.uint64), "int4", [7, 0, 1]),
        (jnp.array([2**32 - 1, 2**31, 3], jnp.uint32), "int4", [7, 7, 3]),
        (jnp.array([-8, 7, -1], jnp.int4), "int4", [-8, 7, -1]),
        (jnp.array([15, 8, 7], jnp.uint4), "int4", [7, 7, 7]),
        (jnp.array([-128, 127, 0], jnp.int8), "uint8", [0, 127, 0]),
        (jnp.array([255, 128, 0], jnp.uint8), "int8", [127, 127, 0]),
        ([True, False, True], "uint1", [1, 0, 1]),
    ],
)
def test_every_integer_type_saturates(codes, name, expected):
    assert pack(codes, name).tolist() == packed_by_python(expected, int(name[-1]))


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_small_floats_pack_as_their_bits(place):
    assert pack(place(np.array([1, -6], jnp.float4_e2m1fn)), "float4_e2m1fn").tolist() == [0xF2]
    assert pack(place(np.array([1, -2], jnp.float8_e5m2)), "float8_e5m2").tolist() == [0x3C, 0xC0]


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"])
def test_traced_floats_of_under_a_byte_pack_as_their_bits(name):
    bits = int(name[5])
    if bits == 6 and jax.__version_info__ < (0, 12):
        pytest.skip("this JAX has no arrays of 6-bit floats")
    codes = np.arange(1 << bits, dtype=np.uint8)
    data = jax.jit(lambda x: pack(x, name))(codes.view(name))
    assert data.tolist() == packed_by_python(codes.tolist(), bits)


@pytest.mark.parametrize(
    ("shape", "packed"), [((0,), (0,)), ((3, 0), (3, 0)), ((0, 5), (0, 2)), ((1,), (1,))]
)
def test_empty_and_short_arrays(shape, packed):
    data = pack(np.zeros(shape, int), "int3")
    chex.assert_shape(data, packed)
    chex.assert_shape(unpack(data, "int3", shape[-1]), shape)


def test_64_bit_mode_gives_the_same_bytes():
    with jax.enable_x64():
        data = pack(jnp.array([2**40, -(2**40), 1]), "int3")
        assert data.tolist() == packed_by_python([3, -4, 1], 3)
        assert unpack(data, "int3", 3).tolist() == [3, -4, 1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pack([1.5], "int4"), TypeError, "codes has dtype float64.*jaxq.quantize"),
        (lambda: pack(1, "int4"), ValueError, "codes is a scalar"),
        (lambda: unpack(1, "int4", 1), ValueError, "data is a scalar"),
        (lambda: unpack([1, 2], "int4", 5), ValueError, "count=5.*2 bytes hold 4 int4"),
        (lambda: unpack([1, 2], "int4", -1), ValueError, "count=-1 is out of range"),
        (lambda: unpack([1, 2], "int4", 2.0), TypeError, "count=2.0 is not an integer"),
        (lambda: unpack([256], "int4", 1), ValueError, "data range from 256"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "offset_binary", "codes", "byte"),
    [
        ("ternary", False, [-1, 0, 1, -1], 0b11_01_00_11),
        ("ternary", True, [-1, 0, 1, -1], 0b00_10_01_00),
        ("binary", False, [1, -1, -1, 1, 1], 0b11001),
        ("binary", True, [1, -1, -1, 1, 1], 0b11001),
        ("nf4", False, [5, 13], 0xD5),
        ("mxfp4", False, [5, 13], 0xD5),
    ],
)
def test_signs_tables_and_block_formats(name, offset_binary, codes, byte):
    assert pack(codes, name, offset_binary).tolist() == [byte]
    assert unpack([byte], name, len(codes), offset_binary).tolist() == codes
