import json
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
import pytest
from click.testing import CliRunner

import ptxgen
from ptxgen import Tuning, UsageError
from ptxgen.cli import main
from ptxgen.registry.matmul import heuristics, rules
from ptxgen.registry.matmul.config import GemmConfig
from ptxgen.registry.ops.configs import best_config, forget_configs
from ptxgen.registry.tuning import winners as tuning
from ptxgen.registry.tuning.winners import Winner, row_class

GEMM = ptxgen.find_variant("Gemm")
CONFIG = "mma,tile=32x32x32,stages=5,part=16x16"
LATER = CONFIG.replace("stages=5", "stages=4")
WINNER = Winner("A GPU", "sm_80", "Gemm", {"m": 100, "n": 64}, CONFIG, 1.5)

pytestmark = pytest.mark.filterwarnings("ignore:.*tuning.jsonl")  # test_tuning_files.py checks these


def winner_for(n):
    return replace(WINNER, parameters={"n": n})


def stored(path, columns):
    found = Tuning.read(path)
    return [n for n in columns if found.config(GEMM, {"n": n}, "sm_80", "A GPU") == CONFIG]


def test_row_classes_hold_their_rows_and_waste_little():
    for rows in (*range(1, 5000), 100_001, 2**30 + 1):
        assert rows <= row_class(rows) < max(rows + 128, 1.07 * rows)
        assert row_class(row_class(rows)) == row_class(rows)


def test_a_winner_is_for_one_target_and_problem_and_its_own_gpu_first(tmp_path):
    WINNER.append_to(path := tmp_path / "new" / "tuning.jsonl")
    replace(WINNER, gpu="Another", config=LATER).append_to(path)
    found = Tuning.read(path)
    assert found.config(GEMM, {"N": "64", "m": 128, "dtype": "half"}, "sm_80", "A GPU") == CONFIG
    assert found.config(GEMM, WINNER.parameters, "sm_80") == LATER
    assert found.config(GEMM, WINNER.parameters, "sm_80", "A third") == LATER
    assert found.config(GEMM, WINNER.parameters, "sm_86") is None
    assert found.config(GEMM, {"m": 129, "n": 64}, "sm_80") is None


def test_eight_writers_at_once_lose_nothing(tmp_path):
    path, columns = tmp_path / "tuning.jsonl", range(1, 201)
    with ProcessPoolExecutor(8, get_context("fork" if sys.platform == "linux" else "spawn")) as pool:
        list(pool.map(Winner.append_to, map(winner_for, columns), [path] * len(columns)))
    assert stored(path, columns) == list(columns)


def test_a_file_cut_anywhere_keeps_its_whole_lines_and_takes_more(tmp_path):
    path = tmp_path / "tuning.jsonl"
    for n in (1, 2):
        winner_for(n).append_to(path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        winner_for(3).append_to(path)
        survivors = [n for n in (1, 2) if length >= n * len(whole) // 2 - 1]
        assert stored(path, (1, 2, 3)) == [*survivors, 3]


def test_a_file_as_an_editor_saves_it(tmp_path):
    winner_for(1).append_to(path := tmp_path / "tuning.jsonl")
    strange = ['{"version": 2}', "[]", json.dumps(json.loads(path.read_text()) | {"kernel": "Gone"})]
    path.write_bytes("\r\n".join([path.read_text(), *strange]).encode("utf-8-sig"))
    assert stored(path, [1]) == [1]


def test_other_files_are_refused_and_left_alone(tmp_path):
    (path := tmp_path / "notes.txt").write_text("my notes")
    with pytest.raises(UsageError, match="not a tuning file"):
        WINNER.append_to(path)
    assert path.read_text() == "my notes"
    path.write_text('{"version": 2}\n')
    with pytest.raises(UsageError, match="version 2"):
        Tuning.read(path)
    with pytest.raises(UsageError, match="cannot write"):
        WINNER.append_to(path / "below")


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield Tuning.own_file()
    tuning.usual_tuning.cache_clear()
    forget_configs()


def test_emit_reads_a_tuning_only_when_given_one(own_file):
    WINNER.append_to(own_file)
    command = ["emit", "gemm", "--m", "128", "--n", "64"]
    assert CONFIG not in CliRunner().invoke(main, command).stdout
    assert CONFIG in CliRunner().invoke(main, [*command, "--tuning", str(own_file)]).stdout
    assert CliRunner().invoke(main, [*command, "--tuning", f"{own_file}.gone"]).exit_code == 2


@pytest.mark.parametrize(("config", "is_used"), [(CONFIG, True), ("mma,tile=7x7x7", False)])
def test_ops_use_a_valid_winner(own_file, config, is_used):
    replace(WINNER, config=config).append_to(own_file)
    tuning.usual_tuning.cache_clear()
    chosen = best_config("Gemm", (("m", 128), ("n", 64)), ptxgen.TARGETS["sm_80"], "A GPU")
    assert (str(chosen) == config) == is_used


def ops_still_run():
    tuning.usual_tuning.cache_clear()
    forget_configs()
    ones = np.ones((16, 16), np.float16)
    return (ptxgen.ops.gemm(ones, ones, device=ptxgen.Simulator()) == 16).all()


@pytest.mark.parametrize("contents", [b'{"version": 1, "gpu": "A', b'{"version": 2}', b"\xff\x00"])
def test_ops_run_beside_a_damaged_file(own_file, contents):
    own_file.parent.mkdir()
    own_file.write_bytes(contents)
    assert ops_still_run()


def test_ops_run_with_a_read_only_folder_and_write_nothing(own_file, tmp_path):
    tmp_path.chmod(0o555)
    try:
        assert ops_still_run() and not list(tmp_path.iterdir())
        if not os.access(tmp_path, os.W_OK):  # root writes anywhere
            with pytest.raises(UsageError, match="cannot write"):
                WINNER.append_to(own_file)
    finally:
        tmp_path.chmod(0o755)


def test_the_shipped_winners_are_valid():
    winners = tuning._read(tuning.SHIPPED)
    assert winners
    for winner in winners:
        if winner.kernel == "Gemm":
            problem = GEMM.parameters(GEMM.read_options(winner.parameters))
            rules.check(problem.matmul, GemmConfig.parse(winner.config), ptxgen.TARGETS[winner.target])


def test_a_kernel_without_a_space_is_refused():
    result = CliRunner().invoke(main, ["tune", "gemm-naive", "--target", "sm_80"])
    assert result.exit_code == 2
    assert "nothing to tune" in result.output


def test_tune_passes_over_a_wrong_candidate(own_file, monkeypatch):
    """On the simulator, with a clock that favours the later candidates. The last computes something else."""
    device, build = ptxgen.Simulator(), ptxgen.Request.build
    device.name = "A GPU"
    problem = GEMM.parameters(GEMM.read_options({"m": 16, "n": 64, "k": 64}))
    configs = [str(config) for config in heuristics.ranked(problem.matmul, ptxgen.TARGETS["sm_80"])[:3]]

    def build_the_last_wrong(request):
        wrong = {"epilogue": "relu"} if request.options.get("config") == configs[-1] else {}
        return build(replace(request, options={**request.options, **wrong}))

    monkeypatch.setattr("ptxgen.registry.tuning.tuner.require_gpu", lambda *_: device)
    monkeypatch.setattr(ptxgen.Request, "build", build_the_last_wrong)
    monkeypatch.setattr(ptxgen.Tuner, "_time", lambda _, k: 9.0 - configs.index(k.parameters["config"]))
    result = CliRunner().invoke(main, "tune gemm --m 16 --n 64 --k 64 --target sm_80 --candidates 3")
    assert result.exit_code == 1
    assert f"{configs[2]} is wrong" in result.stderr
    assert f"{configs[1]} 8.00 us (3 candidates; untuned 9.00 us)" in result.stdout
    assert Tuning.read(own_file).config(GEMM, {"m": 9, "n": 64, "k": 64}, "sm_80", "A GPU") == configs[1]


@pytest.mark.gpu
def test_tune_stores_a_winner_that_ops_then_use(own_file):
    sizes = {"m": 128, "n": 512, "k": 1024}
    options = [f"--{name}={size}" for name, size in sizes.items()]
    command = [sys.executable, "-m", "ptxgen.cli", "tune", "gemm", *options, "--candidates=3"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    (winner,) = tuning._read(own_file)
    target = ptxgen.TARGETS[winner.target]
    assert winner.config in printed
    assert winner.config in map(
        str, heuristics.ranked(GEMM.parameters(GEMM.read_options(sizes)).matmul, target)[:3]
    )
    tuning.usual_tuning.cache_clear()
    assert str(best_config("Gemm", tuple(sizes.items()), target, winner.gpu)) == winner.config
    assert (ptxgen.ops.gemm(np.ones((128, 1024), np.float16), np.ones((1024, 512), np.float16)) == 1024).all()
