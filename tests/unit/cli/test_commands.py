"""The commands, on one kernel at a time."""

import dataclasses
import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest

import ptxgen
from ptxgen.checking.measurement import Measurement
from ptxgen.cli import bench, verify
from ptxgen.runtime.timing import Timing

REAL_BLOCKS = Path(__file__).parents[2] / "data" / "real_blocks.gguf"


def test_show_describes_the_kernel_that_was_asked_for(run):
    page = run("show q4k-gemv --k 512 --n 7").stdout
    assert re.search(r"w +in +u8\[7, 288\]", page) and ", ".join(ptxgen.TARGETS) in page
    shown = json.loads(run("show q4k-gemv --k 512 --target sm_90 --json").stdout)
    assert shown["manifest"] == ptxgen.build("q4k-gemv", k=512, target="sm_90").manifest


def test_show_says_that_it_takes_only_the_first_of_several_targets(run):
    several, one = (run(f"show q4k-gemv --k 512 --target {given}") for given in ("sm_90,sm_80", "sm_90"))
    assert several.stdout == one.stdout
    assert "one target at a time" in several.stderr and not one.stderr


@pytest.mark.parametrize("variant", ptxgen.variants(), ids=lambda variant: variant.name)
def test_each_variant_is_a_subcommand_with_its_parameters(run, variant):
    page = run(f"verify {variant.slug} --help").stdout
    flags = [f"--{name.replace('_', '-')} " for name in (*variant.options, "device", "target", "seed")]
    assert all(page.count(f"\n  {flag}") == 1 for flag in flags)


@pytest.mark.parametrize(
    "line",
    [
        "emit layer-norm --hidden-size 96 --epsilon 1e-3 --affine false --target sm_89",
        "EMIT --target SM_89 LayerNorm --Hidden_Size=96 --epsilon 0.001 --no-affine -o -",
    ],
)
def test_emit_prints_the_text_alone(run, line):
    result = run(line)
    kernel = ptxgen.build("LayerNorm", hidden_size=96, epsilon=1e-3, affine=False, target="sm_89")
    assert (result.stdout, result.stderr) == (kernel.ptx, "")


def test_emit_writes_a_file(run):
    assert run("emit layer-norm --affine -o out/norm.ptx").stdout == ""
    assert Path("out/norm.ptx").read_text() == ptxgen.build("LayerNorm", affine=True, target="sm_80").ptx


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("emti", "Did you mean emit"),
        ("emit q4k-gmev", "Did you mean Q4KGemv"),
        ("emit q4k-gemv --k 896", "256"),
        ("emit q4k-gemv --k many", "k: expected a whole number"),
        ("emit q4k-gemv --n -1", "n: expected a whole number"),
        ("emit q4k-gemv --hidden-size 4", "No such option"),
        ("emit q4k-gemv --target sm_70", "unknown target 'sm_70'.*sm_120"),
        ("emit rms-norm --dtype s8", "dtype: expected one of"),
        ("emit layer-norm --affine --no-affine", "do not go together"),
        ("emit silu --check", "need -o"),
        ("emit silu -o .", "cannot write"),
        ("emit silu -o folder/", "name of a file"),
        ("emit --spec variants", "needs -o"),
        ("emit --spec variants silu", "do not go together"),
        ("verify --json", "Give one of KERNEL, --all, --spec, --gguf, --manifest"),
        ("verify silu --device tpu", "unknown device"),
        ("verify --spec nothing.yaml --device sim", "cannot read nothing.yaml"),
        ("verify --gguf nothing.gguf --device sim", "cannot read nothing.gguf"),
        ("verify --manifest . --device sim", "cannot read manifest.json"),
        ("verify q4k-gemv --k 1048576 --n 500000000 --device sim", "too large to simulate"),
        ("verify flash-attention --seq-len 100000 --device sim", "too large to simulate.*limit is 512 MiB"),
        ("bench silu --device sim", "needs a GPU"),
        ("bench silu --plot speed.doc", "must end in"),
    ],
)
def test_bad_input_gets_one_message_and_exit_code_2(run, line, cause):
    result = run(line, code=2)
    assert result.stdout == "" and result.stderr.count("Error: ") == 1 and re.search(cause, result.stderr)


def test_verify_reports_each_target(run):
    rows = json.loads(run("verify --device sim q4k-gemv --k 256 --n 5 --target sm_75,sm_90a --json").stdout)
    assert [(row["target"], row["device"], row["ok"]) for row in rows] == [
        ("sm_75", "sim", True),
        ("sm_90a", "sim", True),
    ]
    assert rows[0]["parameters"]["n"] == 5 and 0 < rows[0]["outputs"]["y"]["error"] < 2e-3


def test_verify_all_goes_on_after_a_failure_and_exits_with_1(run, monkeypatch):
    silu = ptxgen.find_variant("silu")

    def unlike(name, **changes):
        return dataclasses.replace(silu, name=name, family=dataclasses.replace(silu.family, **changes))

    def stray(b, p):
        b.launch(1, 32, name="first")
        b.asm("trap")
        silu.family.build(b, p)

    def modern(b, p):
        b.require("cp.async.bulk.tensor")

    ours = [
        unlike("Wrong", reference=lambda p, x: x),
        unlike("Stray", build=stray),
        unlike("Modern", build=modern),
        silu,
    ]
    monkeypatch.setattr(verify, "small_cases", lambda: [ptxgen.Request(v, {"n": 9}, id=v.slug) for v in ours])
    result = run("verify --all --device sim --target sm_80", code=1)
    assert re.findall(r"(?m)^(FAILED|skipped|ok) +(\w+)", result.stdout) == [
        ("FAILED", "Wrong"), ("FAILED", "Stray"), ("skipped", "Modern"), ("ok", "Silu"),
    ]  # fmt: skip
    assert result.stderr == "1 passed, 2 failed, 1 skipped.\n"


def test_a_profile_counts_the_bytes_that_the_kernel_uses(run):
    (row,) = json.loads(run("verify silu --n 1024 --profile --json").stdout)
    assert sum(line["bytes_used"] for line in row["profile"]["global_memory"]) == 2 * 1024 * 4
    assert row["resources"] is None or row["resources"]["silu"]["spill_bytes"] == 0
    assert "8192 bytes used" in run("verify silu --n 1024 --profile").stdout


def test_verify_gguf_checks_each_tensor_of_a_known_format(run):
    rows = json.loads(run(f"verify --gguf '{REAL_BLOCKS}' --device sim --json").stdout)
    tensors = gguf.GGUFReader(REAL_BLOCKS).tensors
    assert [row["ok"] for row in rows] == [
        t.tensor_type.name.lower() in ptxgen.FORMATS or None for t in tensors
    ]
    assert all(row["ok"] for row in rows if row["case"].startswith("w."))


def test_verify_gguf_runs_the_files_own_weights_and_samples_rows(run, monkeypatch):
    weights, seen = np.repeat(np.arange(1, 101, dtype=np.float16), 64).reshape(2, 50, 64), []
    writer = gguf.GGUFWriter("model.gguf", "llama")
    writer.add_tensor("experts", weights)
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        step()
    verify = ptxgen.Kernel.verify
    monkeypatch.setattr(ptxgen.Kernel, "verify", lambda *a, **k: seen.extend(k["w"][:, 0]) or verify(*a, **k))
    run("verify --gguf model.gguf --device sim")
    assert len(set(seen)) == 16 and (seen[0], seen[-1]) == (1, 100)


@pytest.mark.parametrize("length", [0, 3, 40, 20_000])
def test_a_cut_gguf_file_is_refused(run, length):
    Path("cut.gguf").write_bytes(REAL_BLOCKS.read_bytes()[:length])
    assert "cut.gguf is not a whole GGUF file" in run("verify --gguf cut.gguf --device sim", code=2).stderr


def test_bench_figures_table_and_plot(capsys, tmp_path):
    report = ptxgen.Report("Gemm", "sm_80", "cuda", {})
    measured = Measurement(report, Timing(10.0, 9.0, 11.0, 1, 1), nbytes=15_000_000, flops=2 * 10**9)
    wrong = Measurement(dataclasses.replace(report, faults=("wrote outside y",)), None, 0, None)
    rows = [{"case": "$Gemm", "target": "sm_80", **each.to_json(3e12)} for each in (measured, wrong)]
    bench.print_table(rows)
    assert [line.split()[2:] for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["10.00", "1500", "50%", "200.0"],
        ["-"] * 4,
    ]
    bench.draw(rows, "A GPU", str(tmp_path / "speed.PNG"))
    assert (tmp_path / "speed.PNG").read_bytes().startswith(b"\x89PNG")
