"""The `tcgen05` loop in the simulator, with every check on, and on a GPU if it is an sm_100."""

import re

import numpy as np
import pytest
from click.testing import CliRunner

import ptxgen
from ptxgen import Simulator, UsageError, ops
from ptxgen.cli import main
from ptxgen.epilogue import READY_MADE
from ptxgen.registry.matmul.heuristics import best, pick, ranked
from ptxgen.registry.matmul.variants.gemm import Gemm
from ptxgen.runtime import Program
from ptxgen.sim import Finding
from ptxgen.testing import assert_correct
from tests.unit.matmul.blackwell_cases import CONFIGS, LONE, PAIR, PROBLEMS, SWAPPED_PAIR, build, mostly_slow
from tests.unit.sim.test_deletions import without

SMALL = {"m": 130, "n": 64, "k": 80}


def check(kernel, device, clusters=2):
    if device == "sim":
        device = Simulator(clusters * (kernel.manifest["launches"][0]["cluster"] or [1])[0])
    elif not ptxgen.TARGETS["sm_100a"].runs_on(ptxgen.resolve_device(device).capability):
        pytest.skip("this GPU cannot run sm_100a")
    assert_correct(kernel, device, checks=())


@mostly_slow("config", CONFIGS, quick=[f"{PAIR},stream_k"])
def test_every_kind_of_configuration(config, device):
    check(build(config, transpose_b=CONFIGS.index(config) % 2 == 0), device, clusters=1 + ("_k" in config))


@pytest.mark.slow
@pytest.mark.parametrize("config", [LONE, SWAPPED_PAIR])
@pytest.mark.parametrize("options", PROBLEMS, ids=str)
def test_every_kind_of_problem(options, config, device):
    check(build(config, **{"n": 144} | options), device)


@pytest.mark.slow
@pytest.mark.parametrize(("index", "epilogue"), list(enumerate(READY_MADE)))
def test_every_epilogue(index, epilogue, device):
    check(build(("tile=128x64x64", "tile=32x128x64,swap")[index % 2], **SMALL, epilogue=epilogue), device)


@pytest.mark.slow
def test_a_long_k_is_added_up_in_runs(device):
    check(build("tile=128x16x64", m=20, n=16, k=4096 + 128, out_dtype="f32"), device)


@mostly_slow("form", ["dense", "contiguous", "masked"], quick=[])
def test_fp8_with_scales_for_rows_and_channels(form, device):
    layer = f"n=144,k=288,weights=e4m3,activations=e5m2,scales=f32,bias,experts={3 * (form != 'dense')}"
    config = "tcgen05,tile=128x128x128,cluster=2x1,pair"
    options = {"m": 140, "layer": layer, "computation": f"form={form}", "config": config}
    check(ptxgen.build("MixedGemm", target="sm_100a", **options), device)


@mostly_slow("config", ["tile=128x32x64", "tile=128x32x64,cluster=2x1,pair"], quick=[])
def test_no_wait_commit_or_fence_of_the_loop_can_go(config):
    """So deep a ring leaves an SM room for one CTA, which then takes all three tiles."""
    kernel = build(f"{config},stages=6", m=8, n=96, k=192, transpose_b=True)
    lines, inputs, ctas = kernel.ptx.split("\n"), kernel.sample_inputs(), 1 + ("pair" in config)
    start, end = (next(i for i, x in enumerate(lines) if f"// {word}" in x) for word in ("Issuer", "Free"))
    needed = [i for i in range(start, end) if re.search(r"tcgen05\.(commit|wait|fence)|mbarrier\.", lines[i])]
    assert len(needed) == 10
    for at in needed:
        damaged = Program("\n".join([*lines[:at], without(lines[at]), *lines[at + 1 :]]), kernel.manifest)
        with pytest.raises(Finding):
            damaged(**inputs, device=Simulator(ctas))


@pytest.mark.parametrize(
    ("config", "options", "rule"),
    [
        ("tile=256x128x64", {}, "tile_m is 128; for an MMA of twice that, say pair"),
        ("tile=128x144x64,cluster=2x1,pair", {}, "tile_n is a multiple of 32"),
        ("tile=128x128x64,cluster=1x2,pair", {}, "pair needs cluster=2x1"),
        ("tile=128x128x64,dynamic", {}, "takes no part, pingpong"),
        ("tile=128x256x64,stages=5", {}, "bytes of shared memory"),
        (LONE, {"gather": True}, "needs TMA"),
        (LONE, {"dtype": "e4m3"}, r"only as a\[m, k\] and b\[n, k\]"),
    ],
)
def test_an_impossible_configuration_is_refused_with_its_rule(config, options, rule):
    with pytest.raises(UsageError, match=rule):
        build(config, **options)


def test_it_needs_its_own_target_and_pair_needs_it():
    with pytest.raises(ptxgen.UnsupportedError, match="tcgen05 needs sm_100a"):
        ptxgen.build("Gemm", target="sm_100", dtype="f16", config=f"tcgen05,{LONE}")
    with pytest.raises(UsageError, match="pair is for tcgen05"):
        ptxgen.build("Gemm", target="sm_90a", dtype="f16", config=f"wgmma,{PAIR}")


def test_it_is_no_default_but_tune_tries_it():
    p, own = Gemm(m=4096, n=4096, k=4096, dtype=ptxgen.dtypes.bf16).matmul, ptxgen.TARGETS["sm_100a"]
    assert best(p, own) == pick(p, own) == pick(p, ptxgen.TARGETS["sm_100"])
    assert [c.engine for c in ranked(p, own)[:24]] == ["mma"] * 6 + ["tcgen05"] * 18


@pytest.mark.parametrize(("tuned_on", "is_taken"), [(None, False), ("Another", False), ("A B200", True)])
def test_ops_take_it_only_once_it_is_tuned_on_this_card(tuned_on, is_taken, tune):
    if tuned_on:
        problem = {"m": 16, "n": 128, "k": 64, "dtype": "f16", "transpose_b": True}
        tune(tuned_on, "sm_100a", "Gemm", problem, "tcgen05,tile=16x128x64,swap")
    device = Simulator(1, capability=(10, 0), profile=True)
    device.name = "A B200"
    x, w = np.ones((16, 64), np.float16), np.ones((128, 64), np.float16)
    assert (ops.gemm(x, w.T, device=device) == 64).all()
    assert any(opcode.startswith("tcgen05") for opcode in device.profile.instructions) == is_taken


@pytest.mark.slow
def test_from_tune_to_ops_linear(tune, monkeypatch):
    """On the simulator, with a clock that favours `tcgen05`."""
    device = Simulator(2, capability=(10, 0), profile=True)
    device.name = "A B200"
    monkeypatch.setattr("ptxgen.registry.tuning.tuner.require_gpu", lambda *_: device)
    monkeypatch.setattr(ptxgen.Tuner, "_time", lambda _, kernel: 1.0 if "tcgen05" in kernel.ptx else 2.0)
    command = "tune gemm --m 64 --n 128 --k 64 --dtype f16 --transpose-b --target sm_100a --candidates 7"
    assert "tcgen05" in CliRunner().invoke(main, command).stdout
    device.profile.instructions.clear()
    assert (
        ops.linear(np.ones((40, 64), np.float16), np.ones((128, 64), np.float16), device=device) == 64
    ).all()
    assert any(opcode.startswith("tcgen05") for opcode in device.profile.instructions)
