"""The emitted text changes only on purpose, and depends on nothing but the request."""

import json
import os
import subprocess
import sys

import pytest

from ptxgen.testing import assert_snapshot
from tests import emit_cases, golden_diff
from tests.snapshots import (
    FOLDER,
    all_cases,
    case_name,
    digest_now,
    full_texts,
    is_quick,
    read_digests,
    variant_of,
)

TEXTS, DIGESTS = full_texts(), read_digests()
CURE = "If that is meant, run `make golden` and commit the result."


@pytest.mark.parametrize("path", TEXTS, ids=lambda path: path.stem)
def test_the_full_text_is_that_of_the_snapshot(path):
    assert_snapshot(TEXTS[path].build(), path)


@pytest.mark.parametrize("variant", sorted(set(map(variant_of, DIGESTS))))
@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["quick", "rest"])
def test_the_instructions_have_their_digests(quick, variant):
    cases = [case for case in DIGESTS if variant_of(case) == variant and is_quick(case) == quick]
    changed = [case for case in cases if digest_now(case) != DIGESTS[case]]
    assert not changed, "\n".join(
        [*changed, f"`make golden-diff ONLY={variant}` shows how they changed.", CURE]
    )


def test_every_case_is_pinned_and_nothing_is_left_over():
    assert list(DIGESTS) == all_cases(), CURE
    assert set(FOLDER.glob("*.ptx")) == TEXTS.keys(), CURE


@pytest.mark.parametrize(
    ("name", "mark"),
    [
        ("gemm_wgmma_multicast", ".multicast::cluster"),
        ("gemm_wgmma_pingpong_dynamic", "atom."),
        ("gemm_wgmma_stream_k", "param_partials"),
        ("gemm_wgmma_fp8_grouped", ".f32.e4m3.e4m3"),
        ("mixed_wgmma_fp8", ".f32.e4m3.e4m3"),
        ("prefill_wgmma", "wgmma.mma_async"),
        ("softmax_cluster", "barrier.cluster"),
    ],
)
def test_a_full_text_has_what_it_is_kept_for(name, mark):
    assert mark in (FOLDER / f"{name}.sm_90a.ptx").read_text()


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_another_process_emits_the_same_bytes(seed, tmp_path):
    """With another hash seed, in another folder, and in the opposite order, so that no state carries over."""
    texts = [case_name(row.target, row.variant.name, row.options) for row in TEXTS.values()]
    cases = texts if seed == 1 else list(filter(is_quick, DIGESTS))
    environment = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONPATH": str(FOLDER.parents[1])}
    command = [sys.executable, "-P", emit_cases.__file__]
    output = subprocess.check_output(
        command, input=json.dumps(cases[::-1]).encode(), env=environment, cwd=tmp_path
    )
    assert json.loads(output) == {case: emit_cases.emit(case) for case in cases}


def test_the_diff_against_a_commit_runs_that_commits_package(tmp_path):
    """The commit's package is a stand-in with another layout, which emits three cases in its own way."""
    same, edited, added = cases = [f"sm_80 Silu n={n}" for n in (64, 65, 66)]
    now = {case: emit_cases.emit(case) for case in cases}
    then = {
        "64": now[same] | {"ptx": "// A comment.\n" + now[same]["ptx"]},
        "65": now[edited] | {"ptx": now[edited]["ptx"].replace("ret;", "exit;")},
    }
    (tmp_path / "ptxgen").mkdir()
    (tmp_path / "ptxgen" / "__init__.py").write_text(
        "from types import SimpleNamespace\n"
        "UsageError = UnsupportedError = KeyError\n"
        f"def build(kernel, target, n): return SimpleNamespace(**{then!r}[n])\n"
    )
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Everything"]):
        golden_diff.git(tmp_path, *step)

    for _ in ("emitted", "from the cache"):
        shown = list(golden_diff.report("HEAD", golden_diff.emitted_at("HEAD", cases, tmp_path), now, 5))
        assert "-    exit;\n+    ret;" in shown[0]
        assert shown[1:] == [f"changed  {edited}", f"new      {added}", "2 of 3 cases differ from HEAD."]
    with pytest.raises(SystemExit, match="rev-parse"):
        golden_diff.emitted_at("nowhere", cases, tmp_path)


def test_a_changed_launch_changes_the_digest():
    emitted = emit_cases.emit("sm_80 Silu n=64")
    other = json.loads(json.dumps(emitted))
    other["manifest"]["launches"][0]["shared_bytes"] += 16
    assert golden_diff.differs(emitted, other)
