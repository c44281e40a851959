"""Every example of the manual runs: page by page, from the top, in a folder of its own.

That folder has a tiny `model.gguf`, and the page's first YAML block as `kernels.yaml`. A Python example that
starts with `# This needs a GPU.` runs only on one. Of the shell examples, the `ptxgen` commands run here, and
other tests run the C example, `torchrun` and the installation.
"""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gguf_writer import write_gguf
from docs import make_chart, make_reference
from ptxgen.registry.tuning.winners import SHIPPED
from tests.unit.llm.models import random_model

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
NEED_A_GPU = ("bench", "tune")


def blocks(page, language):
    return list(
        re.finditer(rf"^```{language}\n(.*?)^```$", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    )


def script_of(page, device):
    """The examples alone, each on the lines that it has in the page."""
    script = ""
    for block in blocks(page, "python"):
        if device == "sim" and block[1].startswith("# This needs a GPU."):
            continue
        script += "\n" * (block.string.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


def commands_of(page):
    lines = (line for block in blocks(page, "sh") for line in block[1].splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("ptxgen ")]


def each_page(has_examples, slow=()):
    pages = [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in slow))
        for page in filter(has_examples, PAGES)
    ]
    return pytest.mark.parametrize("page", pages)


@pytest.fixture
def run(page, tmp_path):
    """Each example has a process of its own, because some register kernels and formats."""
    specs = [block[1] for block in blocks(page, "yaml")]
    (tmp_path / "kernels.yaml").write_text(specs[0] if specs else "kernels: [Gemm]", "utf-8")
    model = random_model(context=1024)
    write_gguf(tmp_path / "model.gguf", model.metadata, model.tensors)
    shutil.copy(SHIPPED, tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    def python(device, *arguments):
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "sim" else {}
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "XDG_CACHE_HOME": str(tmp_path)} | hidden
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, errors="replace")

    return python


@each_page(lambda page: blocks(page, "python"))
def test_the_examples_run(page, device, run, tmp_path):
    source = script_of(page, device)
    for package in ("torch", "transformers"):
        if f"import {package}" in source and not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    (script := tmp_path / f"{page.stem}_md.py").write_text(source, "utf-8")
    done = run(device, script)
    assert done.returncode == 0, done.stderr


@each_page(commands_of, slow=["generate.md"])
def test_the_commands_run(page, run):
    """Those that time kernels get as far as asking for a GPU."""
    for arguments in commands_of(page):
        done = run("sim", "-m", "ptxgen.cli", *arguments)
        if arguments[0] in NEED_A_GPU:
            assert done.returncode == 2 and "NVIDIA driver" in done.stderr, (arguments, done.stderr)
        else:
            assert done.returncode == 0, (arguments, done.stderr)


@each_page(bool)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text("utf-8"))
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_kernel_reference_is_current():
    assert make_reference.PAGE.read_text("utf-8") == make_reference.page(), "Run `make golden`."


def test_the_chart_is_current():
    assert make_chart.CHART.read_text("utf-8") == make_chart.chart(), "Run `make golden`."
