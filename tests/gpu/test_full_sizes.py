"""Every variant at the sizes of a real model, which only a GPU gets through."""

import json

import pytest
from click.testing import CliRunner

import ptxgen
from ptxgen.benchmarking import STREAM
from ptxgen.cli import main

CASES = ptxgen.retarget(ptxgen.read_spec("llama3-8b"), ["sm_75", "sm_80", "sm_90a"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.id}-{case.target}")
def test_verify_at_llama_sizes(case):
    if not ptxgen.TARGETS[case.target].runs_on(ptxgen.resolve_device("cuda").capability):
        pytest.skip(f"this GPU cannot run {case.target}")
    try:
        kernel = case.build()
    except ptxgen.UnsupportedError as error:
        pytest.skip(str(error))
    report = kernel.verify("cuda")
    assert report, str(report)


def test_the_ceiling_kernel_reads_every_byte():
    assert ptxgen.build(STREAM, tiles=1000, target="native").verify("cuda")


def test_bench_gives_consistent_figures():
    result = CliRunner().invoke(main, ["bench", "q4k-gemv", "--k", "4096", "--n", "4096", "--json"])
    assert result.exit_code == 0, result.output
    (row,) = json.loads(result.stdout)
    assert row["ok"] and row["bytes"] >= 4096 * 4096 // 256 * 144
    assert row["gigabytes_per_second"] == pytest.approx(row["bytes"] / row["microseconds"] / 1e3)


def test_doctor_finds_the_gpu():
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 0 and ptxgen.resolve_device("cuda").name in result.stdout, result.output
