"""The commands on GPUs that a fake driver stands in for."""

import json

import ptxgen
from tests.unit.runtime.conftest import install  # noqa: F401


def test_an_older_gpu_leaves_later_targets_to_the_simulator(run, install):  # noqa: F811
    install(capabilities=[(8, 6)])
    rows = json.loads(run("verify silu --n 9 --target native,sm_90a --json").stdout)
    assert [(row["target"], row["device"]) for row in rows] == [("sm_86", "cuda:0"), ("sm_90a", "sim")]
    assert "cannot run sm_90a" in run("verify silu --target sm_90a --device cuda", code=2).stderr
    assert run("emit silu --target native").stdout == ptxgen.build("silu", target="sm_86").ptx


def test_a_fault_fails_one_kernel_and_not_those_after_it(run, install, monkeypatch):  # noqa: F811
    fake = install()
    monkeypatch.setattr(type(fake), "do_LaunchKernelEx", lambda *_: setattr(fake, "fault", "ILLEGAL_ADDRESS"))
    rows = json.loads(run("verify silu --n 9 --target sm_75,sm_80 --json", code=1).stdout)
    assert [row["ok"] for row in rows] == [False, None] and "ILLEGAL_ADDRESS" in rows[0]["faults"][0]
