"""The rules of docs/design/architecture.md that import-linter cannot state."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = ("ptxgen", "registry", "llm", "cli", "benchmarks")


def nodes(folders, kinds):
    """Each file's nodes of these kinds. `rglob` does not follow the links in ptxgen/."""
    for folder in folders:
        for path in sorted((ROOT / folder).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                if isinstance(node, kinds):
                    yield path.relative_to(ROOT).as_posix(), node


def packages(folder):
    return {path.parent.name for path in (ROOT / folder).glob("*/__init__.py")}


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for path, node in nodes(SOURCE, ast.ClassDef):
        files[node.name].append(path)
    released = {"Tensor": ["ptxgen/epilogue/terms.py", "llm/gguf_file.py"]}
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == released


def test_only_tests_import_tests():
    for path, node in nodes((*SOURCE, "examples", "docs"), ast.Import | ast.ImportFrom):
        modules = [node.module] if isinstance(node, ast.ImportFrom) else [name.name for name in node.names]
        assert not any(module.partition(".")[0] == "tests" for module in modules), f"{path}:{node.lineno}"


def test_each_folder_of_unit_tests_is_named_after_one_of_the_source():
    folders = {path.parent.name for path in (ROOT / "tests" / "unit").glob("*/test_*.py")}
    assert folders - packages("ptxgen") - packages("registry") == set()


def test_the_architecture_page_names_every_folder():
    page = (ROOT / "docs" / "design" / "architecture.md").read_text("utf-8")
    assert {name for name in packages("ptxgen") | packages("registry") if f"`{name}/`" not in page} == set()
