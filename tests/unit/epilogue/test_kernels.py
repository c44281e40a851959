"""Epilogues on every kernel that has an accumulator."""

import numpy as np
import pytest

import ptxgen
from ptxgen.epilogue.functions import ACTIVATIONS
from ptxgen.testing import assert_correct
from tests.unit.epilogue.graphs import random_epilogue

ENGINES = {
    "wgmma": ("sm_90a", "wgmma,tile=128x64x32,stages=3"),
    "wgmma_two_atoms": ("sm_90a", "wgmma,tile=256x48x32"),
    "wgmma_full": ("sm_90a", "wgmma,tile=128x256x64,stages=4"),
    "pingpong": ("sm_90a", "wgmma,tile=64x128x32,cluster=2x1,pingpong"),
    "swap": ("sm_90a", "wgmma,tile=32x64x32,swap"),
    "split": ("sm_90a", "wgmma,tile=64x64x32,split_k=2"),
    "mma": ("sm_80", "mma,tile=64x64x32,part=32x32,stages=4"),
    "turing": ("sm_75", "mma,tile=32x64x32,part=16x32"),
    "fma": ("sm_80", "fma,tile=32x32x8,part=4x4"),
}
SHAPES = [(136, 136), (75, 272), (150, 96), (40, 40)]


def gemm(engine, epilogue, **parameters):
    target, config = ENGINES[engine]
    defaults = {"m": 150, "n": 144, "k": 72, "dtype": "f16", "transpose_b": True}
    return ptxgen.build("Gemm", target=target, config=config, epilogue=epilogue, **defaults | parameters)


def small_accumulators(kernel, **given):
    """Operands whose accumulators are near 1, where the activations bend."""
    inputs = kernel.sample_inputs(**given)
    return inputs | {"a": inputs["a"] / inputs["a"].dtype.type(8)}


def seeds(quick, slow):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(slow)]


@pytest.mark.parametrize("seed", seeds(2, 12))
@pytest.mark.parametrize("engine", ENGINES)
def test_random_graphs_on_a_gemm(device, engine, seed):
    seed += 25 * list(ENGINES).index(engine)
    m, n = SHAPES[seed % 4]
    n += 2 * (seed % 5 == 0)  # rows that TMA cannot move
    kernel = gemm(engine, random_epilogue(seed), m=m, n=n, out_dtype=["f32", "bf16", "f16"][seed % 3])
    assert_correct(kernel, device, checks=(), **small_accumulators(kernel))


@pytest.mark.parametrize("seed", seeds(1, 6))
@pytest.mark.parametrize("leading", ["batch", "groups"])
@pytest.mark.parametrize("engine", ["wgmma", "mma", "fma"])
def test_random_graphs_follow_batches_and_groups(device, engine, leading, seed):
    epilogue = random_epilogue(500 + 10 * seed + len(engine), axes=(0, 1) if leading == "batch" else (1,))
    kernel = gemm(engine, epilogue, m=70, n=80, out_dtype="f32", **{leading: 3})
    assert_correct(kernel, device, checks=(), **small_accumulators(kernel))


@pytest.mark.parametrize("seed", seeds(8, 40))
def test_random_graphs_on_a_gemv(device, seed):
    m, n = [(1, 37), (5, 70), (16, 16)][seed % 3]
    target, format = ["sm_80", "sm_90"][seed % 2], ["f16", "f32"][seed // 2 % 2]
    kernel = ptxgen.build(
        "QuantizedGemv", m=m, n=n, k=64, format=format, epilogue=random_epilogue(seed), target=target
    )
    assert_correct(kernel, device, checks=(), x=kernel.sample_inputs()["x"] / 8)


@pytest.mark.parametrize("seed", seeds(2, 10))
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_random_graphs_on_a_quantised_gemm(device, target, seed):
    m, n = SHAPES[seed % 4]
    shape = {
        "m": m,
        "n": n,
        "k": 256,
        "format": ["q8_0", "q4_k"][seed % 2],
        "dtype": ["f32", "f16"][seed // 2 % 2],
    }
    kernel = ptxgen.build("QuantizedGemm", **shape, epilogue=random_epilogue(700 + seed), target=target)
    x = kernel.sample_inputs()["x"]
    assert_correct(kernel, device, checks=(), x=x / x.dtype.type(16))


@pytest.mark.parametrize("engine", ["wgmma_full", "mma", "fma"])
def test_an_odd_number_of_columns(device, engine):
    kernel = gemm(engine, "h = acc + bias + residual; dict(y=h, top=amax(h, 0), spread=variance(h))", n=37)
    assert_correct(kernel, device, checks=())


@pytest.mark.parametrize("multiprocessors", [1, 3])
@pytest.mark.parametrize("engine", ["wgmma", "wgmma_full", "pingpong"])
def test_tensor_inputs_arrive_for_tile_after_tile(engine, multiprocessors):
    kernel = gemm(engine, "dict(y=acc * residual, total=add_into(acc))", m=300, n=304, k=32)
    simulator = ptxgen.Simulator(multiprocessors=multiprocessors + (engine == "pingpong"), profile=True)
    assert_correct(kernel, simulator, checks=())
    assert not any(opcode.startswith(("ld.global", "st.global")) for opcode in simulator.profile.instructions)


@pytest.mark.parametrize("engine", ["wgmma_full", "split", "mma", "fma"])
def test_the_result_may_be_the_residual(device, engine):
    kernel = gemm(engine, "bias_residual")
    inputs = kernel.sample_inputs()
    expected = kernel.reference(**inputs)
    kernel(**inputs, c=inputs["residual"], device=device)
    assert ptxgen.compare(inputs["residual"], expected, 2e-3)


@pytest.mark.parametrize("beta", [0, 0.5])
@pytest.mark.parametrize("engine", ["wgmma_full", "mma"])
def test_a_beta_of_zero_ignores_the_residual(device, engine, beta):
    kernel = gemm(engine, "linear", m=300)
    assert_correct(
        kernel, device, checks=(), beta=beta, residual=np.full((300, 144), beta or np.nan, np.float16)
    )


@pytest.mark.parametrize("engine", ["wgmma", "mma"])
@pytest.mark.parametrize("value", ["acc", "swiglu(acc)"])
def test_int8_results(device, engine, value):
    assert_correct(gemm(engine, f"cast(8 * {value}, s8)", n=160), device, checks=())


def test_fp8_results(device):
    assert_correct(gemm("wgmma", "dict(y=cast(40 * acc, e4m3), z=cast(acc, e5m2))", n=160), device, checks=())


@pytest.mark.parametrize("name", ["tanh", "silu", "gelu"])
def test_the_hardware_tanh_holds_the_limit_of_f16(device, name):
    """Each row stays in one narrow band, so that no large value hides the error of a small one."""
    a = np.zeros((48, 72), np.float16)
    a[:, 0] = np.linspace(-2.5, 8, 48)
    b = np.tile(np.linspace(1, 1.2, 144, dtype=np.float16)[:, None], 72)
    assert_correct(gemm("wgmma", ACTIVATIONS[name], m=48), device, checks=(), a=a, b=b)
