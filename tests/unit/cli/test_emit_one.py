"""`emit KERNEL` with `--check`, `--header` and `--cubin`."""

import os
import re
from pathlib import Path

import pytest

import ptxgen
from tests.unit.testing.test_snapshots import attention


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


def test_check_compares_a_file_and_writes_nothing(run):
    assert run("emit silu -o a.ptx --check", code=1).stdout == "missing: a.ptx\n" and not files()
    run("emit silu -o a.ptx")
    assert "up to date" in run("emit silu -o a.ptx --check").stderr
    saved = b"\xef\xbb\xbf" + Path("a.ptx").read_bytes().replace(b"\n", b"\r\n")
    Path("a.ptx").write_bytes(saved)
    run("emit silu -o a.ptx --check")
    assert run("emit silu --n 7 -o a.ptx --check", code=1).stdout == "changed: a.ptx\n"
    assert Path("a.ptx").read_bytes() == saved


@pytest.mark.parametrize(
    "source", ["flash-attention --seq-len 150 --head-dim 64 -o a.ptx", "--spec spec.yaml -o out"]
)
def test_check_shows_one_changed_instruction_and_masks_the_renumbering(run, source):
    Path("spec.yaml").write_text("kernels: [{kernel: FlashAttention, seq_len: 150, head_dim: 64}]")
    run(f"emit --target sm_90a {source}")
    (path,) = Path().rglob("*.ptx")
    older, _ = attention(added_at=100)
    older = re.sub(r"([%$])producers_", r"\1loader_", older)
    assert len(set(older.splitlines()) - set(path.read_text().splitlines())) > 20
    path.write_text(older)
    shown = run(f"emit --target sm_90a {source} --check", code=1).stderr.splitlines()
    assert len(shown) < 10 and [line[0] for line in shown[2:] if line[0] in "+-"] == ["-"]


def test_a_header_goes_to_stdout_beside_the_ptx_or_alone(run):
    header = run("emit rms-norm --header").stdout
    assert "ptxgen_rms_norm_sm_80_launch(" in header and not files()
    run("emit rms-norm --header -o norm.ptx")
    run("emit rms-norm --header -o alone.h")
    assert files() == ["alone.h", "norm.h", "norm.ptx"]
    assert Path("norm.h").read_text() == Path("alone.h").read_text() == header
    Path("norm.h").unlink()
    assert run("emit rms-norm --header -o norm.ptx --check", code=1).stdout == "missing: norm.h\n"


def test_the_header_warns_of_every_earlier_kernel(run):
    header = run("emit q4k-gemv --constant-weights --target sm_90a --header").stdout
    assert re.search(r"CUdeviceptr w_.*read early, while any earlier kernel may still be running", header)
    assert "before griddepcontrol.wait" in header and "the previous kernel ends" not in header


@pytest.mark.ptxas
def test_a_cubin_is_that_of_the_ptx(run):
    run("emit silu --cubin -o a.ptx")
    assert Path("a.cubin").read_bytes() == ptxgen.assemble(Path("a.ptx").read_text(), "sm_80").cubin
    run("emit silu --cubin -o a.ptx --check")
    assert "changed: a.cubin" in run("emit silu --n 7 --cubin -o a.ptx --check", code=1).stdout


def test_a_folder_gets_a_whole_export(run):
    run("emit silu --n 9 --header --target sm_80,sm_90a -o out")
    assert files() == ["out/kernels.h", "out/manifest.json", "out/silu.sm_80.ptx", "out/silu.sm_90a.ptx"]
    assert run("verify --manifest out --device sim").stdout.count("ok ") == 2
    assert "export of other kernels" in run("emit gelu --header -o out", code=2).stderr
    assert len(files()) == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--cubin", "need -o"),
        ("--target sm_80,sm_90a -o a.ptx", "need a folder"),
        ("--header -o mine.ptx", "mine.h is in the way"),
        ("--header -o pipe", "a pipe or a device"),
    ],
)
def test_a_refusal_writes_nothing(run, options, cause):
    Path("mine.h").write_text("int mine;")
    os.mkfifo("pipe")
    assert cause in run(f"emit silu {options}", code=2).stderr
    assert files() == ["mine.h"] and Path("mine.h").read_text() == "int mine;"
