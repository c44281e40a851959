"""Write reference/builder.md from docstrings. `make golden` runs this, and a test keeps it current."""

import ast
import functools
import inspect
from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path

from ptxgen.utils.files import write_file

PAGE = Path(__file__).parent / "reference" / "builder.md"
NAMES = {
    "ptxgen.ptx": """
        Builder Value Var Pointer Operand Index
        fma minimum maximum select sqrt rsqrt reciprocal exp exp2 log log2 tanh sigmoid
        pack unpack permute_bytes shuffle shuffle_xor
    """,
    "ptxgen.blocks.reduce": "warp_reduce",
    "ptxgen.blocks.vectors": "load_floats store_floats",
    "ptxgen.blocks.mma": "atoms find_atom Atom",
    "ptxgen.blocks.tiles": "load_matrices",
}
MEMBERS = {
    "Builder": """
        input output inout size scalar workspace tensor_map constant launch shared
        thread block grid lane threads warp_index value var
        when otherwise range loop exit hoisting barrier named_barrier sync_warp
        wait_for_previous_kernel release_next_kernel supports asm comment print
    """,
    "Value": "dtype to view multiple_of",
    "Var": "set copy",
    "Pointer": "dtype cast load load_vector store atomic atomic_cas",
    "Atom": """
        m n k shape opcode a_registers b_registers sum_registers a_place b_place sum_place
        zeros accumulate multiply
    """,
}
INTRODUCTION = """# Builder reference

<!-- Written by docs/make_builder_reference.py. Run `make golden` rather than editing it. -->

Every name on this page is [promised to stay](limits.md#what-stays-the-same-between-releases).
[Writing a kernel](../guides/writing-a-kernel.md) is the guide. Types such as `f32` come from `ptxgen.dtypes`.
A `Size` is a Python integer, a `b.size`, or arithmetic on those with `+ - * //` and `ptxgen.expr.ceil_div`.
"""

_Definitions = dict[str, tuple[ast.stmt, str]]


def _definitions(statements: list[ast.stmt]) -> _Definitions:
    """Each name's statement and docstring. Those of attributes exist only in the source."""
    found: _Definitions = {}
    for node, following in pairwise([*statements, ast.Pass()]):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node, ast.get_docstring(node) or ""
            if node.name == "__init__":
                found |= _definitions(node.body)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            text = ast.get_docstring(ast.Module([following], []))
            found[ast.unparse(target).removeprefix("self.")] = node, text or ""
    return found


@functools.cache
def _in_module(module: str) -> _Definitions:
    """With the names that the module takes from its own submodules."""
    statements = ast.parse(inspect.getsource(import_module(module))).body
    found: _Definitions = {}
    for node in statements:
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith(f"{module}."):
            found |= {alias.name: _in_module(node.module)[alias.name] for alias in node.names}
    return found | _definitions(statements)


def _members(kind: type) -> _Definitions:
    found: _Definitions = {}
    for base in reversed(kind.__mro__[:-1]):
        node, _ = _in_module(base.__module__)[base.__name__]
        assert isinstance(node, ast.ClassDef)
        found |= _definitions(node.body)
    return found


def _signature(name: str, node: ast.stmt) -> str:
    if not isinstance(node, ast.FunctionDef):
        return ""
    decorators = [ast.unparse(each) for each in node.decorator_list]
    if "property" in decorators:
        return ""
    arguments = ast.unparse(node.args).removeprefix("self").removeprefix(", ").replace("atomics.", "")
    returns = ast.unparse(node.returns) if node.returns else "None"
    if "contextmanager" in decorators:
        return f"`with {name}({arguments}):`"
    return f"`{name}({arguments})" + ("`" if returns == "None" else f" -> {returns}`")


def _entry(heading: str, name: str, node: ast.stmt, text: str) -> Iterator[str]:
    if not text:
        raise SystemExit(f"`{name}` is promised, so it needs a docstring.")
    yield from (f"{heading} {name}", *filter(None, [_signature(name.rpartition(".")[2], node)]), text)


def page() -> str:
    parts = [INTRODUCTION.rstrip()]
    for module, names in NAMES.items():
        parts.append(f"## {module}")
        for name in names.split():
            parts += _entry("###", name, *_in_module(module)[name])
            members = _members(getattr(import_module(module), name)) if name in MEMBERS else {}
            for member in MEMBERS.get(name, "").split():
                parts += _entry("####", f"{name}.{member}", *members[member])
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    write_file(PAGE, page())
