import jax.numpy as jnp
import numpy as np
import pytest

from jaxq import IntFormat
from jaxq.tensors.layout import Layout


def layout_for(bits, length, group_size):
    return Layout.for_shape((length, 2), IntFormat(bits, signed=False), -2, group_size)


@pytest.mark.parametrize(
    ("bits", "group_size", "word"), [(3, 20, "<u2"), (7, 300, "<u2"), (5, 3, "u1")]
)
def test_straddling_codes_are_a_bit_stream_for_each_group(bits, group_size, word):
    layout = layout_for(bits, 2 * group_size, group_size)
    fields = np.random.default_rng(0).integers(2**bits, size=(2, group_size, 2), dtype=np.int32)
    words = np.asarray(layout.pack(jnp.asarray(fields)))
    assert words.dtype == word
    for group, column in np.ndindex(2, 2):
        stored = np.split(words[:, column], 2)[group].tobytes()
        expected = sum(int(field) << i * bits for i, field in enumerate(fields[group, :, column]))
        assert int.from_bytes(stored, "little") == expected


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_block_deals_its_codes_out_to_its_words(bits):
    fields = np.random.default_rng(0).integers(2**bits, size=(1, 64, 2), dtype=np.int32)
    words = np.asarray(layout_for(bits, 64, 64).pack(jnp.asarray(fields)))
    for block, word, turn in np.ndindex(2, 2 * bits, 16 // bits):
        stored = words[block * 2 * bits + word] >> turn * bits & 2**bits - 1
        np.testing.assert_array_equal(stored, fields[0, 32 * block + 2 * bits * turn + word])


@pytest.mark.parametrize("bits", range(1, 9))
def test_blocks_are_whole_words_and_tile_a_group(bits):
    for group_size in range(1, 600):
        layout = layout_for(bits, 600, group_size)
        assert group_size <= layout.padded_group_size < group_size + 32
        assert layout.group_words >= 2
        assert layout.group_words * layout.word_bits == layout.padded_group_size * bits
        assert layout.block_size * layout.group_blocks == layout.padded_group_size
        assert layout.block_size * bits % layout.word_bits == 0


@pytest.mark.parametrize("bits", range(2, 9))
def test_common_group_sizes_have_no_padding(bits):
    sizes = [16, 32, 64, 128, 256]
    assert [layout_for(bits, 512, size).padded_group_size for size in sizes] == sizes
