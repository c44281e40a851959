"""What is special about the i-quants, the ternary formats and NVFP4: codebooks, encoders and odd scales."""

import gguf
import numpy as np
import pytest

import ptxgen
from benchmarks.gguf_writer import write_gguf
from ptxgen import FORMATS, llm, ops
from ptxgen.checking import F16_LIMIT, compare
from ptxgen.formats import grids
from ptxgen.testing import assert_correct
from tests.real_blocks import REAL
from tests.unit.formats.test_formats import assert_same_bits, by_gguf
from tests.unit.llm.models import MATRICES, decoded, divergence, forward, random_model
from tests.unit.moe.test_layers import layer, moe_in_numpy

I_QUANTS = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
LOW_BIT = [*I_QUANTS, "tq1_0", "tq2_0", "nvfp4"]


def but_one_slow(default):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name != default)) for name in LOW_BIT]


@pytest.mark.parametrize("name", [name for name in I_QUANTS if name != "iq1_m"])
def test_a_grid_has_all_of_ggufs_vectors_in_order(name):
    theirs = getattr(gguf.quants, name.upper())
    theirs.init_grid()
    ours = grids.IQ1 if name == "iq1_s" else getattr(grids, name.upper())
    np.testing.assert_array_equal(ours.vectors, theirs.grid[0, 0])


@pytest.mark.parametrize("name", LOW_BIT)
def test_encoding_real_weights_loses_little_more_than_ggml(name):
    weights, format = by_gguf("q8_0", REAL["w.q8_0"]), FORMATS[name]
    ours, theirs = (by_gguf(name, w) - weights for w in (format.encode(weights), REAL[f"w.{name}"]))
    assert np.linalg.norm(ours) < 1.1 * np.linalg.norm(theirs)


@pytest.mark.parametrize("name", ["tq1_0", "tq2_0"])
def test_ternary_weights_are_encoded_as_gguf_does(name):
    weights = np.random.default_rng(0).integers(-1, 2, (8, 512)) * np.float32(0.375)
    expected = gguf.quantize(weights.astype(np.float32), gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_array_equal(FORMATS[name].encode(weights), expected)


def test_every_nvfp4_scale(device):
    blocks = np.zeros(64, FORMATS["nvfp4"].layout)
    blocks["scales"], blocks["qs"] = np.arange(256).reshape(64, 4), np.arange(32) * 0x11 % 256
    w = blocks.view(np.uint8).reshape(64, -1)
    assert_same_bits(FORMATS["nvfp4"].decode(w), by_gguf("nvfp4", w))
    assert_same_bits(
        ptxgen.build("Dequant", format="nvfp4", n=64, k=64)(w=w, device=device), by_gguf("nvfp4", w)
    )


@pytest.mark.parametrize("name", but_one_slow("iq3_s"))
def test_the_f32_engine(name, device):
    kernel = ptxgen.build("QuantizedGemv", format=name, k=768, n=19, arithmetic="f32")
    assert_correct(kernel, device, checks=())


@pytest.mark.parametrize("name", but_one_slow("iq2_xs"))
def test_the_mma_loop(name, device):
    kernel = ptxgen.build("QuantizedGemm", format=name, m=19, k=512, n=19, target="sm_75")
    assert_correct(kernel, device, checks=())


def test_projections_share_a_codebook_or_have_their_own(device):
    formats = {"format": "iq2_s", "k_format": "iq2_s", "v_format": "iq1_s"}
    kernel = ptxgen.build("QuantizedQkv", k=256, n=20, kv_dim=8, constant_weights=True, **formats)
    assert kernel.ptx.count("Copy the codebook") == 2
    assert_correct(kernel, device, checks=())


@pytest.mark.parametrize("target", ["sm_75", "sm_86", "sm_90a"])
def test_the_codebook_fits_beside_a_ring_that_takes_all_the_room(target):
    """The builder refuses a kernel with more shared memory than the target has."""
    kernel = ptxgen.build("QuantizedGemv", format="iq1_s", m=16, k=14336, n=14336, target=target)
    assert "ld.global.nc.u32" not in kernel.ptx


@pytest.mark.parametrize("name", but_one_slow("iq2_xxs"))
@pytest.mark.parametrize("tokens", [(), pytest.param((40,), marks=pytest.mark.slow)], ids=str)
def test_experts(name, tokens, device):
    arrays, formats = layer(tokens, name, "nvfp4")
    arrays["ids"] %= 3
    assert compare(ops.moe(**arrays, **formats, device=device), moe_in_numpy(**arrays, **formats), F16_LIMIT)


@pytest.mark.parametrize("name", but_one_slow("nvfp4"))
def test_as_a_weight(name, device):
    y = ops.linear(REAL["x"][:1], ptxgen.Weight(REAL[f"w.{name}"], name), device=device)
    assert compare(y, REAL[f"y.{name}"][:1], F16_LIMIT)


@pytest.mark.slow
def test_a_model_file_that_mixes_them_all(device, tmp_path):
    chosen = dict(zip(["token_embd", "output", *MATRICES], LOW_BIT[1:], strict=True))
    written, tokens = random_model(hidden=256, **chosen), [5, 99, 250, 7, 31, 64]
    other = random_model(hidden=256, formats=LOW_BIT[:1]).tensors["blk.1.attn_k.weight"]
    tensors = written.tensors | {"blk.1.attn_k.weight": other}
    model = llm.load(write_gguf(tmp_path / "model.gguf", written.metadata, tensors))
    assert {tensor.format for tensor in model.tensors.values()} >= set(LOW_BIT)
    got = decoded(llm.Decoder(model, 8, device, 4, "f32"), tokens, prefilled=5)
    assert divergence(forward(model, tokens)[5:], got) < 1e-3
