"""Every Python example of the manual runs: page by page, from the top, in an empty folder.

A page's first YAML block is there as `kernels.yaml`. An example that starts with `# This needs a GPU.` runs
only on one. An example that needs more, such as a model, is fenced as `py`.
"""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_examples_run(page, device, tmp_path):
    """Each page has a process of its own, because examples register kernels and formats."""
    source = script_of(page, device)
    if "import torch" in source and not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(source, "utf-8")
    for spec in blocks(page, "yaml")[:1]:
        (tmp_path / "kernels.yaml").write_text(spec[1], "utf-8")
    environment = (
        os.environ | {"PYTHONPATH": str(ROOT)} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "sim" else {})
    )
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
