"""How the header spells a kernel's name, types, sizes and text."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ptxgen.dtypes import DType
from ptxgen.expr import Size, leaves
from ptxgen.runtime.manifest import Manifest, ScalarArgument, Workspace

_OPERATORS = {"add": "+", "sub": "-", "mul": "*"}


class HeaderKernel(NamedTuple):
    id: str
    ptx: str
    manifest: Mapping[str, Any]
    cubin: bytes | None = None

    @property
    def name(self) -> str:
        """The name of its struct in C, which is also the prefix of its functions."""
        return "ptxgen_" + re.sub(r"\W", "_", f"{self.id}_{self.manifest['target']}", flags=re.ASCII)


def sizing_scalars(manifest: Manifest, workspace: Workspace) -> list[ScalarArgument]:
    """The parameters of the function that gives a workspace's size."""
    used = {leaf.name for leaf in leaves(workspace.bytes)}
    return [scalar for scalar in manifest.scalars.values() if scalar.name in used]


def c_type(dtype: DType) -> str:
    return {"f32": "float", "f64": "double"}.get(
        dtype.name, f"{'u' * (dtype.kind != 'signed')}int{dtype.bits}_t"
    )


def c_size(size: Size, launch: int = 0) -> str:
    """A size as a C expression of type int64_t. SM and cluster counts come from entry number `launch`."""
    if isinstance(size, int):
        return str(size)
    if size.name:
        return (
            f"(int64_t){size.name}_"
            if size.op == "arg"
            else f"(int64_t)kernel->entries[{launch}].{size.name}"
        )
    a, b = (c_size(operand, launch) for operand in size.operands)
    return f"({a} {_OPERATORS[size.op]} {b})" if size.op in _OPERATORS else f"ptxgen_{size.op}({a}, {b})"


def braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def c_string(text: str) -> str:
    """A literal of the text's UTF-8, spelt in ASCII. A `?` is escaped so that it starts no trigraph."""
    escaped = re.sub(r'[\\"?]', r"\\\g<0>", text).replace("\n", "\\n")
    return '"' + re.sub(r"[^\t -~]", lambda c: "".join(f"\\{b:03o}" for b in c[0].encode()), escaped) + '"'
