"""`emit --spec` with `--header` and `--cubin`, and the manifest's schema."""

import json
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest

import ptxgen
from tests.cases import CASES, kernel_for

EMIT = "emit --spec spec.yaml -o out"
HEADER, CUBIN, MANIFEST = (Path("out", name) for name in ("kernels.h", "add.sm_80.cubin", "manifest.json"))
SCHEMA = json.loads(files("ptxgen").joinpath("manifest.schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)

EXTRAS = [("--header", HEADER), pytest.param("--cubin", CUBIN, marks=pytest.mark.ptxas)]
each_extra = pytest.mark.parametrize(("flag", "path"), EXTRAS)


@pytest.fixture(autouse=True)
def spec(run):
    Path("spec.yaml").write_text("kernels: [{kernel: residual-add, id: add, n: 9}]")


@each_extra
def test_an_extra_is_written_checked_and_deleted_like_any_file(run, flag, path):
    run(EMIT)
    assert f"missing: {path}" in run(f"{EMIT} {flag} --check", 1).stdout
    run(f"{EMIT} {flag}")
    VALIDATOR.validate(json.loads(MANIFEST.read_text()))
    run(f"{EMIT} {flag} --check")
    run("verify --manifest out --device sim")
    path.write_bytes(path.read_bytes()[:-20])
    assert f"changed: {path}" in run(f"{EMIT} {flag} --check", 1).stdout
    run(f"{EMIT} {flag}")
    assert f"stale: {path}" in run(f"{EMIT} --check", 1).stdout
    run(EMIT)
    assert not path.exists()


@each_extra
def test_other_peoples_files_are_left_alone(run, flag, path):
    run(f"{EMIT} {flag}")
    path.write_text("mine")
    assert "it was edited, so it stays" in run(EMIT).stderr
    assert "in the way" in run(f"{EMIT} {flag}", 2).stderr
    assert path.read_text() == "mine"


@pytest.mark.ptxas
def test_the_cubin_is_that_of_the_ptx(run):
    run(f"{EMIT} --cubin")
    assert CUBIN.read_bytes() == ptxgen.assemble(Path("out/add.sm_80.ptx").read_text(), "sm_80").cubin


def test_without_ptxas_nothing_is_written(run, monkeypatch):
    monkeypatch.setattr("ptxgen.checking.ptxas.find_ptxas", lambda: None)
    assert "pip install nvidia-cuda-nvcc" in run(f"{EMIT} --cubin", 2).stderr
    assert not Path("out").exists()


def test_a_manifest_cannot_list_other_files_as_extras(run):
    run(f"{EMIT} --header")
    MANIFEST.write_text(MANIFEST.read_text().replace("kernels.h", "../spec.yaml"))
    assert "does not list kernels.h properly" in run(EMIT, 2).stderr


def test_ids_that_are_one_name_in_c_are_refused(run):
    Path("spec.yaml").write_text("kernels: [{kernel: silu, id: a-b}, {kernel: gelu, id: a.b}]")
    assert "both be ptxgen_a_b_sm_80" in run(f"{EMIT} --header", 2).stderr


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_manifests_follow_the_schema(stride):
    VALIDATOR.check_schema(SCHEMA)
    for case in list(CASES)[::stride]:
        if kernel := kernel_for(case, "sm_90a"):
            VALIDATOR.validate(kernel.manifest)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"version": 1', '"version": 2'),
        ('"tensor_map"', '"texture"'),
        ('"swizzle": 128', '"swizzle": 16'),
        ('"ceil_div"', '"pow"'),
        ('"resident_clusters"', '"cores"'),
        ('"direction"', '"way"'),
    ],
)
def test_the_schema_refuses_a_wrong_manifest(old, new):
    text = json.dumps(ptxgen.build("Gemm", target="sm_90a", config="wgmma,tile=128x128x64").manifest)
    assert VALIDATOR.is_valid(json.loads(text))
    assert not VALIDATOR.is_valid(json.loads(text.replace(old, new)))
