"""Every registered format, against the `gguf` package: in numpy, and on the device."""

from itertools import cycle

import gguf
import numpy as np
import pytest

import ptxgen
from ptxgen import ops
from ptxgen.formats import FORMATS, QuantizedFormat
from tests.real_blocks import REAL

QUANTIZED = [name for name, format in FORMATS.items() if isinstance(format, QuantizedFormat)]


def test_every_type_that_gguf_decodes_is_a_format():
    decoded = {kind.name.lower() for kind in gguf.quants._type_traits}
    assert len(decoded) > 20 and decoded <= set(FORMATS)


def by_gguf(name, w):
    with np.errstate(all="ignore"):
        return gguf.dequantize(w, gguf.GGMLQuantizationType[name.upper()])


def assert_same_bits(got, expected):
    """Zeros must agree in their signs too. NaN may have any bits."""
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[expected == 0].all()


def any_bytes(name):
    """Scales that are NaN, infinite or subnormal too."""
    return np.random.default_rng(0).integers(0, 256, FORMATS[name].shape(150, 768), np.uint8)


@pytest.mark.parametrize("name", QUANTIZED)
def test_decoding_equals_gguf_on_random_and_real_blocks(name, device):
    for w in any_bytes(name), REAL[f"w.{name}"]:
        expected = by_gguf(name, w)
        with np.errstate(all="ignore"):
            assert_same_bits(FORMATS[name].decode(w), expected)
        kernel = ptxgen.build("Dequant", format=name, n=len(w), k=expected.shape[1])
        assert_same_bits(kernel(w=w, device=device), expected)


@pytest.mark.parametrize("name", QUANTIZED)
def test_encoding_loses_about_what_the_bits_allow(name):
    format, weights = FORMATS[name], np.random.default_rng(1).standard_normal((8, 512))
    error = np.linalg.norm(by_gguf(name, format.encode(weights)) - weights) / np.linalg.norm(weights)
    assert error < 3 * 2.0 ** -(8 * format.block_bytes / format.block)


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_stay_zeros(name):
    format = FORMATS[name]
    assert not format.decode(format.encode(np.zeros((2, 256)))).any()
    assert format.decode(format.encode(np.zeros((0, 256)))).shape == (0, 256)


def test_low_nibbles_come_first(device):
    block = np.concatenate([np.array([1, 0], np.float16).view(np.uint8), np.full(16, 0x10, np.uint8)])
    y = ptxgen.build("Dequant", format="q4_1", k=32, n=1)(w=block[None], device=device)
    assert y.tolist() == [[0] * 16 + [1] * 16]


@pytest.mark.parametrize("name, index_dtype", list(zip(FORMATS, cycle([np.int32, np.int64]))))
def test_embedding_picks_rows_and_gives_zeros_out_of_range(name, index_dtype, device):
    format = FORMATS[name]
    w = format.random(np.random.default_rng(2), 5, 3 * format.block)
    far = np.iinfo(index_dtype).max // 2 + 1  # as an int64, its low half is the valid id 0
    y = ops.embedding(
        np.array([[4, 0, 4], [5, -1, far]], index_dtype), w, format=name, out_dtype="f32", device=device
    )
    np.testing.assert_array_equal(y[0], format.decode(w)[[4, 0, 4]])
    assert y.shape == (2, 3, 3 * format.block) and not y[1].any()


def test_a_row_that_is_not_whole_blocks_is_refused():
    with pytest.raises(ptxgen.UsageError, match="multiple of 256, not 896"):
        FORMATS["q4_k"].encode(np.zeros((1, 896)))
    with pytest.raises(ptxgen.UsageError, match="blocks of 144 bytes"):
        FORMATS["q4_k"].decode(np.zeros((1, 100), np.uint8))


@pytest.mark.parametrize("name", QUANTIZED)
def test_weights_that_would_decode_as_nan_are_refused(name):
    for bad in (np.nan, np.inf) if name == "mxfp4" else (np.nan, np.inf, 1e12):  # its scale is a power of two
        with pytest.raises(ptxgen.UsageError, match="cannot hold these weights"):
            FORMATS[name].encode(np.where(np.arange(256) == 3, bad, 1.0))
