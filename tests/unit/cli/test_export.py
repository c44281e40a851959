"""`emit --spec` and `verify --manifest`, on a folder that also holds other people's files."""

import errno
import json
from pathlib import Path

import numpy as np
import pytest

import ptxgen

EMIT = "emit --spec spec.yaml -o out"
VERIFY = "verify --manifest out --device sim"
OUT, MANIFEST = Path("out"), Path("out/manifest.json")
NORM, ADD = Path("out/norm.sm_80.ptx"), Path("out/add.sm_80.ptx")


def write_spec(*entries):
    Path("spec.yaml").write_text("kernels:\n" + "".join(f"- {{{entry}}}\n" for entry in entries))


def contents():
    return {path.name: (path.read_bytes(), path.stat().st_ino) for path in OUT.iterdir()}


@pytest.fixture(autouse=True)
def exported(run):
    write_spec("kernel: rms-norm, id: norm, hidden_size: 40", "kernel: residual-add, id: add, n: 9")
    run(EMIT)


def test_the_folder_holds_each_text_and_its_manifest():
    kernel = ptxgen.build("rms-norm", hidden_size=40)
    document = json.loads(MANIFEST.read_text())
    assert sorted(contents()) == ["add.sm_80.ptx", "manifest.json", "norm.sm_80.ptx"]
    assert document["version"] == 1 and document["kernels"][0].items() >= kernel.manifest.items()
    assert (OUT / document["kernels"][0]["file"]).read_text() == kernel.ptx


def test_an_exported_file_runs_without_the_registry():
    a = np.arange(9, dtype=np.float32)
    assert list(ptxgen.read_export(OUT)[1].load()(a=a, b=a, device="sim")) == list(2 * a)


def test_nothing_is_rewritten_that_is_up_to_date_even_with_crlf(run):
    NORM.write_bytes(NORM.read_bytes().replace(b"\n", b"\r\n"))
    before = contents()
    run(f"{EMIT} --check")
    run(EMIT)
    assert contents() == before and run(VERIFY).stderr == "2 passed, 0 failed, 0 skipped.\n"


def test_check_lists_what_emit_then_mends(run):
    (OUT / "theirs.ptx").write_text("theirs")
    write_spec("kernel: rms-norm, id: norm, hidden_size: 48", "kernel: silu, id: new")
    before = contents()
    result = run(f"{EMIT} --check", code=1)
    assert result.stdout.splitlines() == [
        f"stale: {ADD}", f"changed: {NORM}", "missing: out/new.sm_80.ptx", f"changed: {MANIFEST}",
    ]  # fmt: skip
    assert "\n+// hidden_size = 48" in result.stderr and contents() == before
    run(EMIT)
    run(f"{EMIT} --check")
    assert sorted(contents()) == ["manifest.json", "new.sm_80.ptx", "norm.sm_80.ptx", "theirs.ptx"]


def test_check_makes_no_folder(run):
    run("emit --spec spec.yaml -o elsewhere --check", code=1)
    assert not Path("elsewhere").exists()


def test_a_stale_file_that_was_edited_stays(run):
    ADD.write_text(ADD.read_text() + "// mine now\n")
    write_spec("kernel: silu")
    assert "edited, so it stays" in run(EMIT).stderr
    assert ADD.exists() and not NORM.exists()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("silu.sm_80.ptx", "theirs", "ptxgen did not write it"),
        ("manifest.json", '{"name": "a web app", "version": 1}', "was not written by ptxgen"),
        ("manifest.json", '{"generator": "ptxgen", "version": 2}', "format version 2"),
        (
            "manifest.json",
            '{"generator": "ptxgen", "version": 1, "kernels": [3]}',
            "kernel 0 must be a JSON object",
        ),
        ("manifest.json", "<<<<<<< HEAD", "is not JSON"),
    ],
)
def test_a_file_that_is_not_ours_stops_everything(run, name, text, cause):
    (OUT / name).write_text(text)
    write_spec("kernel: gelu", "kernel: silu")
    before = contents()
    assert cause in run(EMIT, code=2).stderr and contents() == before


def test_a_manifest_cannot_name_a_file_outside_its_folder(run):
    NORM.rename("norm.sm_80.ptx")
    MANIFEST.write_text(MANIFEST.read_text().replace('"norm.sm_80.ptx"', '"../norm.sm_80.ptx"'))
    assert "not the name of a PTX file" in run(EMIT, code=2).stderr and Path("norm.sm_80.ptx").exists()


def test_a_link_is_not_written_through(run):
    NORM.rename("theirs.ptx")
    NORM.symlink_to("../theirs.ptx")
    write_spec("kernel: rms-norm, id: norm, hidden_size: 48")
    assert "in the way" in run(EMIT, code=2).stderr and "hidden_size = 40" in NORM.read_text()


def test_a_full_disk_leaves_the_folder_alone(monkeypatch):
    before, write = contents(), Path.write_bytes

    def until_the_manifest(path, data):
        if data.startswith(b"{"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    write_spec("kernel: Silu, id: other, n: 48")
    monkeypatch.setattr(Path, "write_bytes", until_the_manifest)
    with pytest.raises(ptxgen.UsageError, match="no space left"):
        ptxgen.export(ptxgen.read_spec("spec.yaml"), OUT)
    assert contents() == before


def test_export_says_what_it_takes():
    for wrong in ([ptxgen.build("Silu")], ptxgen.build("Silu"), "kernels.yaml"):
        with pytest.raises(ptxgen.UsageError, match="read_spec"):
            ptxgen.export(wrong, OUT)


def test_a_kernel_that_cannot_be_built_leaves_the_folder_alone(run):
    write_spec("kernel: silu", "kernel: q4k-gemv, k: 896")
    before = contents()
    assert "spec.yaml:3: " in run(EMIT, code=2).stderr and contents() == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda: ADD.write_text(ADD.read_text().replace("add.rn.f32", "sub.rn.f32")),
        lambda: ADD.write_text(ADD.read_text()[:-200]),
        ADD.unlink,
    ],
    ids=["edited", "cut", "missing"],
)
def test_verify_runs_the_exported_files_themselves(run, damage):
    damage()
    rows = json.loads(run(f"{VERIFY} --json", code=1).stdout)
    assert [(row["case"], row["ok"]) for row in rows] == [(NORM.name, True), (ADD.name, False)]


def test_verify_runs_a_spec_for_other_targets(run):
    rows = json.loads(
        run("verify --spec spec.yaml --device sim --target sm_75 --target native --json").stdout
    )
    assert [(row["target"], row["ok"]) for row in rows] == [("sm_75", True), ("sm_90a", True)] * 2
