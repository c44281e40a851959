"""The builder's reference is current, and holds what is promised and what the manual teaches."""

import ast
import re

import pytest

from docs import make_builder_reference as reference
from tests.unit.test_public_names import MODULES, PACKAGES

PROMISED = {module: set(names.split()) for module, names in (PACKAGES | MODULES).items()}
GUIDE = (reference.PAGE.parents[1] / "guides" / "writing-a-kernel.md").read_text("utf-8")


def headings():
    return set(re.findall(r"(?m)^###+ (.*)", reference.PAGE.read_text("utf-8")))


def test_the_page_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.page(), "Run `make golden`."


def test_it_holds_every_promised_name_and_no_other():
    builders = {module: PROMISED[module] for module in PROMISED if re.match(r"ptxgen\.(ptx$|blocks)", module)}
    assert {module: set(names.split()) for module, names in reference.NAMES.items()} == builders
    assert set().union(*builders.values()) <= headings()


def test_it_holds_every_method_that_the_guide_names():
    assert {f"Builder.{name}" for name in re.findall(r"\bb\.(\w+)", GUIDE)} <= headings()


def test_the_tensor_core_example_uses_only_promised_names_and_is_right(device, monkeypatch):
    source = re.search(r"(?s)## Tensor cores.*?```python\n(.*?)```", GUIDE)[1]
    tree = ast.parse(source)
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ptxgen"):
            assert {alias.name for alias in node.names} <= PROMISED[node.module]
    kernel = next(node for node in tree.body if isinstance(node, ast.FunctionDef))
    used = {node.attr for node in ast.walk(kernel) if isinstance(node, ast.Attribute)}
    members = {heading.partition(".")[2] for heading in headings()}
    assert used - {"x", "y"} <= members | PROMISED["ptxgen"]

    variants = []
    monkeypatch.setattr("ptxgen.register", variants.append)
    names = {"__name__": __name__}
    exec(source.rpartition("assert ")[0], names)
    built = names["ptxgen"].build(variants[0], target="sm_80")
    assert "mma.sync" in built.ptx and "ldmatrix" in built.ptx
    for rows in 1, 64, 70:
        assert built.verify(device, rows=rows).ok


def test_a_promised_name_needs_a_docstring(monkeypatch):
    monkeypatch.setitem(reference.MEMBERS, "Var", "_assign")
    with pytest.raises(SystemExit, match="needs a docstring"):
        reference.page()
