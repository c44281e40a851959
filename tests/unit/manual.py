"""The manual's pages and their examples, for the tests that run them."""

import re
import shlex
from pathlib import Path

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
