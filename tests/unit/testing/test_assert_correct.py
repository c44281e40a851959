"""Each check of `verify` and `assert_correct` catches a kernel that only it can catch."""

import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest

import ptxgen
from ptxgen.dtypes import f32
from ptxgen.expr import MULTIPROCESSORS
from ptxgen.options import choice
from ptxgen.ptx import maximum
from ptxgen.testing import assert_correct

CHECKS = ["fewer_rows", "no_rows", "shifted", "shifted_singly", "sm_counts"]
ROWS = 6


@dataclass(frozen=True)
class Faulty:
    fault: str = choice("none", "what is wrong with it", ["none", "fewer_rows", "no_rows", "sm_counts"])


def column_sums(b, p):
    """A persistent kernel: the CTAs take the three columns in turn."""
    rows = b.size("rows", at_most=ROWS)
    x, y = b.input("x", f32, (rows, 3)), b.output("y", f32, (3,))
    b.launch(grid=MULTIPROCESSORS, block=1)
    n = b.value(rows)
    count = {"fewer_rows": (n + ROWS - 1) // ROWS * ROWS, "no_rows": maximum(n, 1)}.get(p.fault, n)
    for column in b.range(b.block.x, 3, 3 if p.fault == "sm_counts" else b.grid.x):
        total = b.var(f32, 0)
        for row in b.range(count):
            total += x[row, column].load()
        y[column].store(total)


def summer(reference=lambda p, x: x.sum(0), **options):
    variant = ptxgen.Variant("ColumnSums", ptxgen.Family(Faulty, column_sums, reference), ["fault"], "", "")
    return ptxgen.Kernel(variant, ptxgen.TARGETS["sm_80"], options)


def test_a_right_kernel_passes_and_gives_its_report(device):
    assert assert_correct(summer(), device).outputs["y"].error < 1e-6


@pytest.mark.parametrize(
    ("fault", "case"),
    [("fewer_rows", "with rows = 3"), ("no_rows", "with rows = 0"), ("sm_counts", "on 1 SM")],
)
def test_each_check_finds_its_own_fault(fault, case):
    kernel = summer(fault=fault)
    assert_correct(kernel, "sim", checks=[name for name in CHECKS if name != fault])
    with pytest.raises(AssertionError, match=rf"ColumnSums\(fault='{fault}'.*\n{case}: "):
        assert_correct(kernel, "sim")


def test_wrong_numbers_fail_before_any_other_check():
    with pytest.raises(AssertionError, match=r"on the sample inputs: .*FAILED; y "):
        assert_correct(summer(lambda p, x: x.mean(0)), "sim")


def test_an_unknown_check_and_what_is_no_kernel_are_refused():
    with pytest.raises(ptxgen.UsageError, match="Did you mean no_rows"):
        assert_correct(summer(), "sim", checks=["no_row"])
    with pytest.raises(ptxgen.UsageError, match="expected a kernel"):
        assert_correct("Silu")


def claiming(kernel, name, alignment):
    """The kernel's text, with a manifest that asks too little of one buffer."""
    manifest = kernel.manifest
    next(argument for argument in manifest["arguments"] if argument["name"] == name)["alignment"] = alignment
    return ptxgen.Program(kernel.ptx, manifest)


@pytest.mark.parametrize(("name", "alignment"), [("x", 4), ("gamma", 8), ("y", 8)])
def test_a_false_alignment_fails(name, alignment):
    kernel = ptxgen.build("VectorizedRmsNorm", hidden_size=256)
    assert kernel.verify("sim", program=claiming(kernel, name, 16))
    report = kernel.verify("sim", program=claiming(kernel, name, alignment))
    assert not report and "least alignment" in str(report) and f"{name} at {alignment}" in str(report)

    kernel.program = claiming(kernel, name, alignment)
    assert_correct(kernel, "sim", checks=())
    with pytest.raises(AssertionError, match=rf"allows \({name} at {alignment} bytes\).*misaligned"):
        assert_correct(kernel, "sim", checks=["shifted_singly"])


def test_a_kernel_in_place_stays_in_place_when_shifted(device):
    kernel = ptxgen.build("Silu", n=1001)
    x = kernel.sample_inputs()["x"]
    assert_correct(kernel, device, x=x, y=x)


def test_a_profile_describes_one_launch():
    once, verified = (ptxgen.Simulator(profile=True) for _ in range(2))
    assert_correct(summer(), once, checks=())
    assert summer().verify(verified)
    assert str(verified.profile) == str(once.profile)


@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [
        ("FlashAttention", {"seq_len": 100000}, "512 MiB"),
        ("FlashAttention", {"seq_len": 100000, "n_heads": 1, "n_kv_heads": 1}, r"1e\+11"),
        ("Gemm", {"m": 8192, "n": 8192, "k": 8192}, r"1e\+11"),
        ("QuantizedGemv", {"n": 1 << 20}, "512 MiB"),
        ("DecodeAttention", {"max_seq_len": 1 << 20}, "512 MiB"),
        ("Silu", {"n": 1 << 30}, "512 MiB"),
    ],
)
def test_a_job_too_large_to_simulate_is_refused_before_its_arrays_are_made(name, options, limit):
    kernel = ptxgen.build(name, **options)
    tracemalloc.start()
    try:
        for run in (kernel.verify, lambda device: assert_correct(kernel, device)):
            with pytest.raises(ptxgen.UsageError, match=f"too large to simulate.*the limit is {limit}"):
                run("sim")
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_it_is_the_rows_that_are_run_that_count():
    assert ptxgen.build("Gemm", m=1 << 20, n=256, k=256).verify("sim", m=3)
    with pytest.raises(ptxgen.UsageError, match="too large to simulate"):
        ptxgen.build("RmsNorm").verify("sim", rows=1 << 20)


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        (lambda p, x: x.sum(1), r"wrong shape for y: \(6,\), where the kernel's output has \(3,\)"),
        (lambda p, x: x.sum(0, keepdims=True), r"wrong shape for y: \(1, 3\)"),
        (lambda p, x: x.sum(), r"wrong shape for y: \(\)"),
        (lambda p, x: None, "must return an array of real numbers for y, not None"),
        (lambda p, x: np.fft.fft(x.sum(0)), "not an array of complex128"),
        (lambda p, x: {"sums": x.sum(0)}, "a dict that holds y, but that output is missing: it holds sums"),
    ],
)
def test_a_reference_that_returns_the_wrong_thing_is_blamed(reference, cause):
    with pytest.raises(ptxgen.UsageError, match=f"the reference of ColumnSums .*{cause}"):
        summer(reference).verify("sim")
