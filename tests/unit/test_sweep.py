"""The main benchmark, as far as it runs without a GPU."""

import io
import json
import pickle
from argparse import Namespace
from dataclasses import replace

import pytest

from benchmarks.sweep.__main__ import FAMILIES, main, sweep
from benchmarks.sweep.cases import OURS, ROWS, SweepCase
from benchmarks.sweep.matmul import MATMUL_FAMILIES, MAX_LOGITS_ROWS, SCHEMES, k_multiple
from benchmarks.sweep.moe import MOE_FAMILIES
from benchmarks.sweep.workers import CaseResult, SweepWorker, turns
from ptxgen import ops

OPTIONS = {"constant_weights": False}


def fake_cases(sizes, *peers):
    entrants = {name: f"tests.unit.sweep_entrants:{name}" for name in peers}
    entrants = {OURS: "tests.unit.sweep_entrants:ours", **entrants, "absent": "no_such_package:peer"}
    family = replace(
        FAMILIES["bf16"], axes=["size"], prepare="tests.unit.sweep_entrants:prepare", entrants=entrants
    )
    return [CaseResult(family, SweepCase("fake", (size,))) for size in sizes]


def run(cases):
    log = io.StringIO()
    is_right = sweep(cases, Namespace(jobs=2, show=2, **OPTIONS), log, seed=7)
    return is_right, [json.loads(line) for line in log.getvalue().splitlines()]


@pytest.mark.parametrize("family", MATMUL_FAMILIES, ids=lambda family: family.name)
def test_a_draw_is_seeded_and_misses_no_kind_or_count_of_rows(family):
    cases = family.cases(1, 40)
    assert cases == family.cases(1, 400)[:40] != family.cases(2, 40)
    assert {case.kind for case in cases} == set(family.kinds)
    assert {case.sizes[0] for case in cases} == set(ROWS)
    for case in family.cases(1, 400):
        m, _, k = case.sizes
        assert k % k_multiple(case.kind) == 0
        assert m <= MAX_LOGITS_ROWS or "logits" not in case.origin


def test_the_draws_of_experts_miss_no_kind_count_of_tokens_or_model():
    few, many = (family.cases(1, 40) for family in MOE_FAMILIES)
    assert {case.kind for case in few} == {case.kind for case in many} == set(MOE_FAMILIES[0].kinds)
    assert sorted({case.sizes[0] for case in few}) + sorted({case.sizes[0] for case in many}) == list(ROWS)
    assert len({case.origin for case in few + many}) == 5


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_can_be_sent_to_a_worker(name):
    family = FAMILIES[name]
    assert pickle.loads(pickle.dumps(family)).cases(1, 20) == family.cases(1, 20)


def test_the_fastest_correct_peer_counts(capsys):
    is_right, records = run(fake_cases([1, 4, 8], "steady", "proportional", "wrong"))
    assert is_right
    assert [(r["size"], r["peer"], r["ratio"], r["seed"]) for r in records] == [
        (1, "proportional", 2, 7),
        (4, "steady", 1, 7),
        (8, "steady", 0.5, 7),
    ]
    printed = capsys.readouterr().out
    assert "3 of 3 cases compared, worst 0.50, geometric mean 1.00." in printed
    assert [line.split()[1] for line in printed.splitlines() if line.startswith("| fake")] == [
        "fake:8",
        "fake:4",
    ]
    assert "wrong was skipped on fake:1 and 2 more: ValueError" in printed
    assert "absent was skipped on fake:1 and 2 more: ModuleNotFoundError" in printed


def test_a_peer_that_ends_its_process_is_skipped_but_our_own_failure_fails_the_sweep(capsys):
    is_right, (first, second) = run(fake_cases([2, 13], "dies_when_timed", "steady"))
    assert not is_right
    assert first["ratio"] == 2 and "status -9" in first["failures"]["dies_when_timed"]
    assert second["ratio"] is None and "unlucky" in second["failures"][OURS]
    assert "ptxgen FAILED on fake:13" in capsys.readouterr().out


@pytest.mark.slow
def test_a_peer_that_hangs_is_skipped():
    worker, (case,) = SweepWorker(OPTIONS, patience=10), fake_cases([2], "hangs", "steady")
    try:
        result = worker.run(case, turns(case.standing, 0))
    finally:
        worker.stop()
    assert result.ratio == 2 and "no answer" in result.failures["hangs"]


def test_no_entrant_is_always_timed_on_the_hotter_card():
    assert ["".join(turns("abc", index)) for index in range(2)] == ["abccba", "cbaabc"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing", "no family 'nothing'"),
        ("--cases 0", "positive"),
        ("bf16 --case q4_k:1x2x256", "no kind 'q4_k'"),
        ("--case q4_k:1x256", "q4_k:MxNxK"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_a_listed_case_can_be_asked_for(capsys):
    assert main(["scaled", "--cases", "1", "--list"]) == 0
    family, case, *_ = capsys.readouterr().out.split()
    assert main(["--case", case, "--list"]) == 0
    assert capsys.readouterr().out.split() == [family, case]


@pytest.mark.slow
@pytest.mark.parametrize("case", [("delta-varlen", (2, 3, 1, 2)), ("kda-decode", (3, 1, 1, 1))], ids=str)
@pytest.mark.torch
def test_our_delta_rule_passes_the_check_and_one_without_its_state_does_not(case):
    pytest.importorskip("torch")
    from benchmarks.sweep import recurrences

    inputs = recurrences.prepare(SweepCase(*case), OPTIONS, "cpu")
    recurrences.ours(inputs).check()
    with pytest.raises(ValueError, match="wrong numbers"):
        inputs.check(
            ops.gated_delta_rule(
                **inputs.tensors, state=0 * inputs.state, offsets=inputs.offsets, normalize_qk=True
            )
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["q4_k", "bf16", *SCHEMES])
@pytest.mark.torch
def test_repeated_weights_pass_the_check_and_a_wrong_column_does_not(kind):
    pytest.importorskip("torch")
    from benchmarks.sweep import products

    inputs = products.prepare(SweepCase(kind, (2, products.PERIOD + 136, 256)), OPTIONS, "cpu")
    products.linear(inputs).check()
    y = products.repeated(inputs.x.float() @ inputs.distinct.T, inputs.n, axis=1)
    y[:, -1] += 0.5 * y.std()
    with pytest.raises(ValueError, match="wrong numbers"):
        inputs.check(y, inputs.limit)
