"""Other people's kernels and formats: installed, named by `--import`, or registered again."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ptxgen
from ptxgen.runtime.timing import Timing
from ptxgen.utils import plugins
from tests.unit.runtime.conftest import install  # noqa: F401

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples" / "plugin"
KERNEL = (EXAMPLE / "unit_rows.py").read_text("utf-8")
PAGE = (ROOT / "docs" / "guides" / "plugins.md").read_text("utf-8")
FORMAT = re.search(r"(?s)## Adding a weight format.*?```python\n(.*?)```", PAGE)[1]

pytestmark = pytest.mark.filterwarnings("always:the plugin")


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """A folder for installed packages. Whatever a test loads is forgotten after it."""
    formats = dict(ptxgen.FORMATS)
    (folder := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(plugins, "registered", {})
    monkeypatch.setattr(plugins, "_tried", [])
    plugins._waiting.cache_clear()
    yield folder
    plugins._waiting.cache_clear()
    ptxgen.FORMATS.clear()
    ptxgen.FORMATS.update(formats)
    plugins.replacing("kernel", "any")
    for name, module in list(sys.modules.items()):
        if module is not None and str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def put(site, name, source, reference=None):
    """The files that pip leaves for a package of one module."""
    (site / f"{name}.py").write_text(source, "utf-8")
    (record := site / f"{name}-1.0.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[ptxgen.kernels]\n{name} = {reference or name}\n")
    importlib.invalidate_caches()


def python(site, *arguments, **variables):
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}", "PTXGEN_UPDATE_SNAPSHOTS": "0"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=site.parent, env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(params=["copied", pytest.param("pip", marks=pytest.mark.slow)])
def example(request, site, tmp_path):
    """The example's tests, outside the checkout, with its package installed."""
    folder = shutil.copytree(EXAMPLE, tmp_path / "plugin", ignore=shutil.ignore_patterns("*.ptx", "__*"))
    if request.param == "pip":
        pytest.importorskip("hatchling")
        offline = ["--no-index", "--no-deps", "--no-build-isolation"]
        python(site, "-m", "pip", "install", *offline, "--target", site, folder)
        importlib.invalidate_caches()
    else:
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        put(site, "unit_rows", KERNEL, project["entry-points"]["ptxgen.kernels"]["unit_rows"])
    (folder / "unit_rows.py").unlink()
    return folder


@pytest.fixture
def gpu(device, request, monkeypatch):
    """A real one, or a fake driver that runs kernels in the simulator and has a fixed clock."""
    if device == "sim":
        request.getfixturevalue("install")()
        monkeypatch.setattr(ptxgen, "read_ceiling", lambda gpu: 1e12)
        monkeypatch.setattr("ptxgen.runtime.timing.copies_needed", lambda nbytes: 1)
        monkeypatch.setattr("ptxgen.runtime.timing.Copies._repeat", lambda self, memory, count: memory)
        monkeypatch.setattr("ptxgen.runtime.timing.time_launches", lambda *_: Timing(2.0, 2.0, 2.0, 1, 1))


def test_the_manual_shows_the_example():
    assert re.search(r"(?s)```toml\n(.*?)```", PAGE)[1] in (EXAMPLE / "pyproject.toml").read_text()


def test_the_manuals_commands_serve_the_example(example, gpu, run):
    lines = re.search(r"(?s)```console\n(.*?)```", PAGE)[1].splitlines()
    listed, _, verified, timed, _, exported = (run(line.removeprefix("ptxgen ")).stdout for line in lines)
    assert re.search(r"From plugins\n +UnitRows", listed) and "UnitRows" in run("list").stdout
    assert Path("unit_rows.ptx").read_text() == ptxgen.build("UnitRows", dim=4096).ptx
    assert verified.startswith("ok       UnitRows dim=77") and exported.startswith("ok       unit_rows.sm_80")
    assert re.search(r"UnitRows dim=4096 +sm_\w+ +\d+\.\d\d ", timed)


def test_the_examples_own_tests_pass_and_then_catch_a_change(example, site):
    suite = ["-m", "pytest", "-q", example]
    settings = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    assert "2 passed" in python(site, *suite, PTXGEN_UPDATE_SNAPSHOTS="1", **settings)
    ptxgen.testing.assert_snapshot(ptxgen.build("UnitRows"), example / "unit_rows.ptx", update=False)
    (site / "unit_rows.py").write_text(KERNEL.replace("* scale)", "* scale + 1)"))
    plugins.registered.clear()
    importlib.reload(sys.modules["unit_rows"])
    with pytest.raises(AssertionError, match=r"\+\s+add\.\S*f32"):
        ptxgen.testing.assert_snapshot(ptxgen.build("UnitRows"), example / "unit_rows.ptx", update=False)


def test_a_spawned_worker_finds_an_installed_kernel_and_format(site):
    put(site, "unit_rows", KERNEL)
    put(site, "byte_weights", FORMAT)
    script = """
import multiprocessing, ptxgen
def entry(name, parameters):
    return ptxgen.build(name, **parameters).variant.slug
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.starmap(entry, [("Dequant", {"format": "bytes"}), ("UnitRows", {})]))
"""
    (site.parent / "main.py").write_text(script)
    assert python(site, "main.py") == "dequant unit_rows\n"


@pytest.mark.parametrize("how", ["", "--import mine --import ./more/byte_weights.py"])
def test_kernels_and_formats_serve_specs_and_manifests(run, site, how):
    if how:
        Path("more").mkdir()
        Path("mine.py").write_bytes(b"\xef\xbb\xbf" + KERNEL.replace("\n", "\r\n").encode())
        Path("more/byte_weights.py").write_text(FORMAT)
    else:
        put(site, "mine", KERNEL)
        put(site, "byte_weights", FORMAT)
    Path("spec.yaml").write_text("kernels: [{kernel: Dequant, format: BYTES, k: 64, n: 3}, unit-rows]")
    run(f"{how} emit --spec spec.yaml -o out")
    assert run(f"{how} verify --manifest out --device sim").stdout.count("ok ") == 2
    assert "|bytes" in run(f"{how} emit dequant --help").stdout
    assert "y = x / sqrt" in run(f"{how} show unit-rows").stdout


def test_tune_stores_a_winner_for_a_plugin(run, site, gpu):
    tunable = (
        KERNEL.replace("count, real", "count, parsed, real")
        .replace("\n\n\ndef build", '\n    config: str = parsed(None, "a label", str)\n\n\ndef build')
        .replace("build, reference)", 'build, reference, configurations=lambda p, target: ["a", "b"])')
        .replace('"epsilon"]', '"config"]')
    )
    put(site, "tunable", tunable)
    assert "2 candidates" in run("tune unit-rows -o tuning.jsonl").stdout
    emitted = run("emit unit-rows --target native --tuning tuning.jsonl")
    assert "for 1 of 1 kernel" in emitted.stderr


@pytest.mark.parametrize("value", ["VARIANT", "[VARIANT]", "lambda: [VARIANT]"])
def test_an_entry_point_may_name_variants_or_a_function(site, value):
    put(site, "mine", KERNEL.replace("ptxgen.register(", "VARIANT = (") + f"\nALL = {value}", "mine:ALL")
    assert ptxgen.find_variant("unit_rows") is sys.modules["mine"].VARIANT
    assert ptxgen.installed_plugins() == [("mine", "mine 1.0", None)]


def test_an_installed_plugin_may_be_imported_first_and_look_names_up(site):
    put(site, "mine", "import ptxgen; ptxgen.variants()\n" + KERNEL)
    importlib.import_module("mine")
    assert ptxgen.installed_plugins() == [("mine", "mine 1.0", None)]
    assert ptxgen.variants()[-1].name == "UnitRows"


def test_built_in_names_load_no_plugin(run, site):
    put(site, "mine", KERNEL)
    Path("spec.yaml").write_text("kernels: [{kernel: Dequant, format: Q4-K}]")
    run("emit --spec spec.yaml -o out")
    run("emit dequant --format q8_0")
    assert "mine" not in sys.modules


@pytest.mark.parametrize(
    "spec",
    [
        "kernels: [mine]",
        "kernels: ['mine:VARIANT']",
        "kernels: [mine.py]",
        "kernels: [{kernel: Dequant, format: mine}]",
        "{import: mine, kernels: [unit-rows]}",
        "kernels: [{kernel: !!python/module:mine ''}]",
    ],
)
def test_a_spec_imports_nothing(run, site, spec):
    (site / "mine.py").write_text(KERNEL)
    Path("spec.yaml").write_text(spec)
    assert "spec.yaml" in run("emit --spec spec.yaml -o out", code=2).stderr
    assert "mine" not in sys.modules


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("\nimport not_there", r"No module named 'not_there' \(.*broken.py, line 2\)"),
        ("def (", r"SyntaxError.*broken.py, line 1"),
        ("print('chatter'); raise SystemExit(3)", "SystemExit: 3"),
        (KERNEL.replace('"UnitRows"', '"Silu"'), "Silu is registered already"),
        (KERNEL.replace('"UnitRows"', '"Silu"').removesuffix(")\n") + ", replace=True)", "only add names"),
        (KERNEL.replace('"epsilon"]', '"eps"]'), "takes `eps`"),
        (FORMAT.replace('"bytes"', '"Q4_K"'), "only add names"),
    ],
    ids=["import", "syntax", "exit", "taken", "replaces", "faulty", "format"],
)
def test_a_broken_plugin_is_named_and_spares_the_rest(run, site, source, cause):
    silu, q4_k = ptxgen.find_variant("Silu"), ptxgen.FORMATS["q4_k"]
    put(site, "broken", source)
    put(site, "sound", KERNEL)
    listed = run("list --json")
    assert [row["name"] for row in json.loads(listed.stdout)][len(ptxgen.KernelType) :] == ["UnitRows"]
    assert re.search(f"Warning: the plugin broken of broken 1.0 failed to load: .*{cause}", listed.stderr)
    assert ptxgen.find_variant("Silu") is silu and ptxgen.formats.base.parse_format("Q4_K") is q4_k
    assert "plugin that failed to load: broken" in run("emit other", code=2).stderr


def test_doctor_reports_on_each_plugin(run, site):
    put(site, "broken", "1 / 0")
    put(site, "sound", KERNEL)
    page = run("doctor", code=1).stdout
    assert re.search(r"FAILED +plugin broken .*ZeroDivisionError", page) and re.search(
        "ok +plugin sound", page
    )


def test_a_builder_that_raises_fails_only_its_own_case(run, site, monkeypatch):
    put(site, "mine", KERNEL.replace("p.dim, 32)", "p.dimm, 32)"))
    cases = [ptxgen.Request(ptxgen.find_variant(name), id=name) for name in ("UnitRows", "Softmax")]
    monkeypatch.setattr("ptxgen.cli.verify.small_cases", lambda: cases)
    first, second = run("verify --all --device sim", code=1).stdout.splitlines()
    assert first.startswith("FAILED   UnitRows: AttributeError") and second.startswith("ok ")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--import not_there list", "No module named 'not_there'"),
        ("--import not_there.py list", "no such file"),
        ("--import wrong.py list", r"ZeroDivisionError.*wrong.py, line 1"),
        ("--import json.py list", "another module is called json"),
        ("list --import wrong.py", "goes before the command"),
        ("emit unit-rows", "install its plugin or use `ptxgen --import`"),
    ],
)
def test_a_bad_import_gets_one_message(run, line, cause):
    for name in ("wrong.py", "json.py"):
        Path(name).write_text("1 / 0")
    result = run(line, code=2)
    assert result.stdout == "" and re.search(cause, result.stderr)


@pytest.mark.filterwarnings("default")
def test_a_warning_from_an_imported_module_is_one_line(run):
    Path("noisy.py").write_text("import warnings; warnings.warn('first\\n  second')")
    assert run("--import noisy emit silu").stderr == "Warning: first second\n"


def test_a_plugins_presets_are_folded_under_its_first_variant(run):
    ptxgen.load_plugin(shutil.copy(EXAMPLE / "unit_rows.py", "mine.py"))
    ptxgen.register(replace(ptxgen.find_variant("UnitRows"), name="UnitHeads", preset={"dim": 64}))
    assert re.search(r"UnitRows .*\n +presets: UnitHeads", run("list").stdout)


def test_a_name_is_registered_again_only_with_replace():
    first = ptxgen.register(replace(ptxgen.find_variant("Silu"), name="Mine"))
    second = replace(first, name="MINE")
    with pytest.raises(ptxgen.UsageError, match="replace=True"):
        ptxgen.register(second)
    assert ptxgen.find_variant("mine") is first
    ptxgen.register(second, replace=True)
    assert ptxgen.find_variant("mine") is second and ptxgen.variants()[len(ptxgen.KernelType) :] == [second]


def test_ops_forget_the_kernels_of_a_format_that_is_defined_again(site):
    (site / "first.py").write_text(FORMAT)
    (site / "second.py").write_text(FORMAT.replace("scale=step", "scale=step * 2"))
    importlib.invalidate_caches()
    results = []
    for name in ("first", "second"):
        importlib.import_module(name)
        w = ptxgen.FORMATS["bytes"].encode(np.arange(32.0)[None])
        results.append(ptxgen.ops.embedding(np.int32([0]), w, format="bytes").astype(float))
    assert results[0].any() and np.allclose(results[1], 2 * results[0], rtol=1e-2)
