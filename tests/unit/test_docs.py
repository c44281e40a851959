"""Every example of the manual runs.

A page's Python examples and `ptxgen` commands run here, from the top, in a process and a folder of their own.
That folder has a tiny `model.gguf`, and the page's YAML block as `kernels.yaml`. A Python example that starts
with `# This needs a GPU.` runs only on one. `RUN_ELSEWHERE` names the test of every other example.
"""

import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

import ptxgen
from benchmarks.gguf_writer import write_gguf
from docs import make_chart, make_reference
from tests.unit.llm.models import random_model
from tests.unit.manual import PAGES, ROOT, blocks, commands

# By the start of a command, or by a block's page and language.
RUN_ELSEWHERE = {
    "make ": "unit/test_docs.py::test_the_make_targets_exist",
    "make demo": "unit/test_docs.py::test_make_demo",
    "pip install .": "test_install.py::test_an_installed_ptxgen_verifies_a_kernel",
    "pip install '.[": "test_install.py::test_the_manuals_extras_can_be_installed",
    "vllm serve model.gguf": "gpu/test_vllm.py::test_smollm2",
    "vllm serve my-gptq-model --quantization ptxgen": "gpu/test_vllm.py::test_a_random_moe_checkpoint",
    "torchrun ": "unit/pytorch/test_pytorch.py::test_the_tensor_parallel_example",
    "cc ": "c/test_manual.py::test_the_commands_build_the_examples",
    "build/example": "c/test_manual.py::test_the_commands_build_the_examples",
    "model/generate ": "c/test_manual.py::test_the_commands_build_the_examples",
    "c.md c": "c/test_manual.py::test_the_gemm_example_multiplies",
    "files.md json": "unit/test_docs.py::test_the_manifest_example_is_a_real_one",
    "plugins.md toml": "unit/cli/test_plugins.py::test_the_manual_shows_the_example",
    "plugins.md console": "unit/cli/test_plugins.py::test_the_manuals_commands_serve_the_example",
}


def script_of(page, device):
    """The examples alone, each on the lines that it has in the page. An import takes the title's line."""
    script = ""
    for block in blocks(page, "python|sh"):
        code = block["code"]
        if block["language"] == "sh":
            lines = (shlex.split(line, comments=True) for line in code.splitlines())
            calls = (f"run_ptxgen({rest}, {device!r})" * (program == "ptxgen") for program, *rest in lines)
            code = "\n".join(calls) + "\n"
        elif device == "sim" and code.startswith("# This needs a GPU."):
            continue
        script += "\n" * (block.string.count("\n", 0, block.start("code")) - script.count("\n")) + code
    return f"from tests.unit.manual import run_ptxgen{script}" if script.strip() else ""


def packages_of(page):
    return set(re.findall(r"(?m)^import (torch|transformers)$", script_of(page, "cuda")))


def each_page(pages, marks=lambda page: ()):
    cases = [pytest.param(page, id=page.relative_to(ROOT).as_posix(), marks=marks(page)) for page in pages]
    return pytest.mark.parametrize("page", cases)


@each_page(
    [page for page in PAGES if script_of(page, "cuda")],
    lambda page: [pytest.mark.torch] * bool(packages_of(page)),
)
def test_the_examples_run(page, device, tmp_path):
    """The process is new because some examples register kernels and formats."""
    for package in packages_of(page):
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    source = script_of(page, device)
    for spec in blocks(page, "yaml"):
        (tmp_path / "kernels.yaml").write_text(spec["code"], "utf-8")
    if "model.gguf" in source:
        model = random_model(context=1024)
        write_gguf(tmp_path / "model.gguf", model.metadata, model.tensors)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (script := tmp_path / f"{page.stem}_md.py").write_text(source, "utf-8")

    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "sim" else {}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "XDG_CACHE_HOME": str(tmp_path)} | hidden
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, errors="replace"
    )
    assert done.returncode == 0, done.stderr


@each_page(PAGES)
def test_every_example_has_a_test(page):
    """A block of `text` is a diagram."""
    others = [shlex.join(words) for words in commands(page) if words[0] != "ptxgen"]
    others += [f"{page.name} {block['language']}" for block in blocks(page, r"(?!(python|sh|yaml|text)$)\w*")]
    assert [example for example in others if not example.startswith(tuple(RUN_ELSEWHERE))] == []
    assert len(blocks(page, "yaml")) == (
        "kernels.yaml" in script_of(page, "cuda").replace("/kernels.yaml", "")
    )


def test_the_tests_of_the_other_examples_exist():
    for file, _, name in (test.partition("::") for test in RUN_ELSEWHERE.values()):
        assert f"def {name}(" in (ROOT / "tests" / file).read_text("utf-8"), name


def test_the_make_targets_exist():
    """CI itself runs those that run the tests."""
    named = {
        target
        for page in PAGES
        for target in re.findall(r"(?m)(?:^|`)make ([\w-]+)(?=`| +#| [A-Z])", page.read_text("utf-8"))
    }
    assert (
        {"demo", "test"}
        <= named
        <= set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text("utf-8")))
    )


@pytest.mark.slow
def test_make_demo(tmp_path):
    """It runs with this checkout in place of the one that it would install."""
    (command := tmp_path / "ptxgen").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m ptxgen.cli "$@"\n')
    command.chmod(0o755)
    make = ["make", "-f", ROOT / "Makefile", "demo", "VENV=.venv", "BIN=.", "--assume-old=.venv/.installed"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(make, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ".target sm_80" in done.stdout and "\nok " in done.stdout


def test_the_extras_exist_and_allow_the_pinned_versions():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert set(re.findall(r"the `(\w+)` extra", text)) <= set(extras)
    for extra, package, version in re.findall(r"pip install '\.\[(\w+)\]'(?: (\S+)==(\S+))?", text):
        allowed = {each.name: each.specifier for each in map(Requirement, extras[extra])}
        assert not package or version in allowed[package]


def test_the_manifest_example_is_a_real_one():
    (block,) = blocks(ROOT / "docs" / "reference" / "files.md", "json")
    shown = json.loads(block["code"])
    real = ptxgen.build(shown["kernel"], target=shown["target"], **shown["parameters"]).manifest
    assert shown == real | {"parameters": shown["parameters"]}


def links_of(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text("utf-8"))
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    return [((page.parent / file).resolve() if file else page, heading) for file, heading in found]


@each_page([*PAGES, ROOT / "tests" / "data" / "README.md"])
def test_the_links_lead_somewhere(page):
    for target, heading in links_of(page):
        assert target.exists(), target
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_architecture_page_names_only_files_that_exist():
    page = (ROOT / "docs" / "design" / "architecture.md").read_text("utf-8")
    folders = [ROOT / name for name in ("ptxgen", "registry", "llm", "cli", "specs", "tests", "benchmarks")]
    files = "".join(
        f"/{path.relative_to(ROOT).as_posix()}\n" for folder in folders for path in folder.rglob("*.py")
    )
    assert [name for name in re.findall(r"`([\w/]+(?:\.py|/))`", page) if f"/{name}" not in files] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {target for target, _ in links_of(index)}
    assert [page for page in PAGES if page.name != "README.md" and page.resolve() not in listed] == []


def test_the_kernel_reference_is_current():
    assert make_reference.PAGE.read_text("utf-8") == make_reference.page(), "Run `make golden`."


def test_the_chart_is_current():
    assert make_chart.CHART.read_text("utf-8") == make_chart.chart(), "Run `make golden`."
