"""The manual's pages and their examples, for the tests that run them."""

import re
import shlex
from pathlib import Path

from click.testing import CliRunner

from ptxgen.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language=r"\w*"):
    """The fenced blocks, as matches with the groups `language` and `code`."""
    found = re.finditer(r"(?ms)^```(?P<language>\w*)\n(?P<code>.*?)^```$", page.read_text("utf-8"))
    return [block for block in found if re.fullmatch(language, block["language"])]


def commands(page):
    """The words of each line of the shell examples."""
    return [
        shlex.split(line, comments=True)
        for block in blocks(page, "sh")
        for line in block["code"].splitlines()
    ]


def run_ptxgen(arguments, device):
    """Without a GPU, the commands that time kernels get as far as asking for one."""
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    if arguments[0] in ("bench", "tune") and device == "sim":
        assert result.exit_code == 2 and "NVIDIA driver" in result.stderr, result.output
    else:
        assert result.exit_code == 0, result.output
