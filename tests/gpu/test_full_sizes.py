"""Every variant at the sizes of a real model, which only a GPU gets through."""

import contextlib
import json

import pytest
from click.testing import CliRunner

import ptxgen
from ptxgen.checking import check
from ptxgen.cli import main
from ptxgen.cli.kernels import for_targets
from ptxgen.registry.tuning.ceiling import STREAM
from tests.cases import expected_outputs

CASES = {case.id: case for case in ptxgen.read_spec("llama3-8b")}


@pytest.mark.parametrize("case", CASES)
def test_verify_at_llama_sizes(case):
    """The reference takes far longer than the kernels, so the targets share one."""
    gpu, kernels = ptxgen.resolve_device("cuda"), []
    for request in for_targets([CASES[case]], [ptxgen.native_target(gpu).name, "sm_80", "sm_75"], "cuda"):
        if ptxgen.TARGETS[request.target].runs_on(gpu.capability):
            with contextlib.suppress(ptxgen.UnsupportedError):
                kernels.append(request.build())
    if not kernels:
        pytest.skip("it needs a later GPU")
    inputs = kernels[0].sample_inputs()
    expected = expected_outputs(kernels[0], inputs)
    reports = [check(kernel.program, inputs, expected, kernel.limits, gpu) for kernel in kernels]
    assert all(reports), "\n".join(map(str, reports))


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
