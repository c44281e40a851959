"""Kernels as one C header, which needs only the driver. Like our own launcher, it follows the manifest alone.

What all kernels have in common is `launcher.h`, beside this file.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ptxgen.dtypes import DType
from ptxgen.errors import UsageError
from ptxgen.expr import Size
from ptxgen.runtime.gpu import map_names
from ptxgen.runtime.manifest import (
    Argument,
    Buffer,
    Manifest,
    ScalarArgument,
    Tiling,
    Workspace,
    leaves,
    scalar_range,
)
from ptxgen.runtime.manifest_reader import parse_manifest

_OPERATORS = {"add": "+", "sub": "-", "mul": "*"}
_WORKSPACE_ALIGNMENT = 256


class HeaderKernel(NamedTuple):
    id: str
    ptx: str
    manifest: Mapping[str, Any]


def c_header(sources: Iterable[HeaderKernel]) -> str:
    sections: dict[str, str] = {}
    for source in sources:
        name = "ptxgen_" + re.sub(r"\W", "_", f"{source.id}_{source.manifest['target']}", flags=re.ASCII)
        if name in sections:
            raise UsageError(f"two kernels would both be {name} in C. Give {source.id} another id.")
        sections[name] = "\n".join(_section(name, source.ptx, parse_manifest(source.manifest)))
    launcher = Path(__file__).with_name("launcher.h").read_text()
    # The guard covers the text, so that different kernels of one name clash rather than hide each other.
    digest = hashlib.sha256("".join(sections.values()).encode()).hexdigest()
    guard = f"PTXGEN_KERNELS_{digest[:16].upper()}"
    opening = "// Kernels and their launchers, for C11 or C++11. Link with -lcuda.\n// Emitted by ptxgen.\n"
    return "\n".join(
        [opening, launcher, f"#ifndef {guard}\n#define {guard}", *sections.values(), "\n#endif\n"]
    )


def _section(name: str, ptx: str, manifest: Manifest) -> Iterator[str]:
    yield f"\nstatic const char {name}_ptx[] ="
    yield "\n".join(f"    {_string(line)}" for line in ptx.splitlines(keepends=True)) + ";"
    yield "\ntypedef struct {\n    CUmodule module;"
    yield f"    ptxgen_entry entries[{len(manifest.steps)}];\n}} {name};"
    yield from _load(name, manifest)
    for workspace in manifest.of_kind(Workspace).values():
        yield from _workspace_bytes(name, manifest, workspace)
    yield from _launch(name, manifest)


def _load(name: str, manifest: Manifest) -> Iterator[str]:
    yield "\n/* Into the current context. `image` is this kernel's cubin, or NULL for the PTX above. */"
    yield f"static inline CUresult {name}_load({name} *kernel, const void *image)\n{{"
    yield "    static const ptxgen_launch launches[] = {"
    for step in manifest.steps:
        launch = step.launch
        shape = f"{_braces(launch.block)}, {_braces(launch.cluster or (0, 0, 0))}, {launch.shared_bytes}"
        yield f"        {{{_string(step.entry)}, {shape}, {launch.dependent:d}, {launch.cooperative:d}}},"
    yield f"    }};\n    if (!image) image = {name}_ptx;"
    yield f"    return ptxgen_load(&kernel->module, image, kernel->entries, launches, {len(manifest.steps)});"
    yield f"}}\n\nstatic inline CUresult {name}_unload({name} *kernel)"
    yield "{\n    return cuModuleUnload(kernel->module);\n}"


def _workspace_bytes(name: str, manifest: Manifest, workspace: Workspace) -> Iterator[str]:
    used = {leaf.name for leaf in leaves(workspace.bytes)}
    sizes = [_declaration(scalar) for scalar in manifest.scalars.values() if scalar.name in used]
    parameters = ", ".join([f"const {name} *kernel", *sizes])
    yield f"\nstatic inline size_t {name}_{workspace.name}_bytes({parameters})\n{{\n    (void)kernel;"
    yield f"    return (size_t){_size(workspace.bytes, manifest.persistent_step)};\n}}"


def _launch(name: str, manifest: Manifest) -> Iterator[str]:
    passed = [argument for argument in manifest.arguments if not isinstance(argument, Tiling)]
    yield f"\nstatic inline CUresult {name}_launch(\n    const {name} *kernel,"
    yield from (f"    {_declaration(argument)}, /* {_remark(argument)} */" for argument in passed)
    yield "    CUstream stream)\n{"
    for argument in passed:
        yield from (
            f"    if (!({rule})) return CUDA_ERROR_INVALID_VALUE;" for rule in _rules(manifest, argument)
        )
    extents = [
        [e for e in manifest.buffers[output].shape if not isinstance(e, int)] for output in manifest.outputs
    ]
    if extents and all(extents):
        empty = dict.fromkeys(" || ".join(f"{_size(extent)} == 0" for extent in shape) for shape in extents)
        condition = " && ".join(f"({each})" if len(empty) > 1 else each for each in empty)
        yield f"    if ({condition}) return CUDA_SUCCESS;"
    for tiling in manifest.of_kind(Tiling).values():
        yield from _tensor_map(tiling)
    yield f"    void *arguments[] = {_braces([f'&{a.name}_' for a in manifest.arguments] or ['NULL'])};"
    for index, step in enumerate(manifest.steps):
        grid = ", ".join(_size(extent, index) for extent in step.grid)
        yield f"    PTXGEN_TRY(ptxgen_run(&kernel->entries[{index}], {grid}, stream, arguments));"
    yield "    return CUDA_SUCCESS;\n}"


def _tensor_map(tiling: Tiling) -> Iterator[str]:
    element, swizzle = map_names(tiling.dtype, tiling.swizzle)
    dims, strides = map(_size, tiling.dims), map(_size, (tiling.dtype.bytes, *tiling.strides))
    yield f"    CUtensorMap {tiling.name}_;\n    {{"
    yield f"        const int64_t dims[] = {_braces(dims)}, strides[] = {_braces(strides)};"
    yield f"        const cuuint32_t box[] = {_braces(tiling.box)};"
    yield "        PTXGEN_TRY(ptxgen_map("
    yield f"            &{tiling.name}_, {tiling.buffer}_, {element}, {swizzle},"
    yield f"            {len(tiling.dims)}, dims, strides, box));\n    }}"


def _rules(manifest: Manifest, argument: Argument) -> Iterator[str]:
    name = f"{argument.name}_"
    if isinstance(argument, ScalarArgument):
        if argument.dtype.is_float and argument.dtype.bits < 32:
            return  # C passes a 16-bit float as an integer, so it cannot compare it
        low, high = scalar_range(argument.dtype)
        yield from [f"{name} >= {argument.low}"] * (argument.low > low)
        yield from [f"{name} <= {argument.high}"] * (argument.high < high)
        multiple = argument.multiple_of
    elif isinstance(argument, Buffer):
        multiple = manifest.alignment(argument)
    else:
        multiple = _WORKSPACE_ALIGNMENT
    if multiple > 1:
        yield f"{name} % {multiple} == 0"


def _declaration(argument: Argument) -> str:
    """The `_` keeps a name apart from C's keywords and from our own variables."""
    c_type = _type(argument.dtype) if isinstance(argument, ScalarArgument) else "CUdeviceptr"
    return f"{c_type} {argument.name}_"


def _type(dtype: DType) -> str:
    return {"f32": "float", "f64": "double"}.get(
        dtype.name, f"{'u' * (dtype.kind != 'signed')}int{dtype.bits}_t"
    )


def _remark(argument: Argument) -> str:
    match argument:
        case Buffer():
            aliases = f", may be {' or '.join(argument.may_alias)}" * bool(argument.may_alias)
            early = ", read early, while any earlier kernel may still be running" * argument.read_early
            return f"{argument.direction} {argument.dtype}{list(argument.shape)}{aliases}{early}"
        case ScalarArgument():
            return str(argument.dtype) + f", usually {argument.default}" * (argument.default is not None)
    return "workspace" + ", zeroed once by the caller" * (isinstance(argument, Workspace) and argument.zeroed)


def _size(size: Size, launch: int = 0) -> str:
    """A size as a C expression of type int64_t. SM and cluster counts come from entry number `launch`."""
    if isinstance(size, int):
        return str(size)
    if size.name:
        return (
            f"(int64_t){size.name}_"
            if size.op == "arg"
            else f"(int64_t)kernel->entries[{launch}].{size.name}"
        )
    a, b = (_size(operand, launch) for operand in size.operands)
    return f"({a} {_OPERATORS[size.op]} {b})" if size.op in _OPERATORS else f"ptxgen_{size.op}({a}, {b})"


def _braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _string(text: str) -> str:
    """A C literal of printable ASCII and line ends. A `?` is escaped so that it starts no trigraph."""
    return '"' + re.sub(r'[\\"?]', r"\\\g<0>", text).replace("\n", "\\n") + '"'
