"""Turning a finished builder into PTX text and a manifest."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ptxgen.expr import to_json
from ptxgen.ptx.builder import Builder, Entry
from ptxgen.ptx.code import Line
from ptxgen.ptx.naming import with_final_names
from ptxgen.ptx.operands import comment_text, identifier
from ptxgen.ptx.statics import TABLE_ALIGNMENT, ConstantTable
from ptxgen.targets import STATIC_SHARED_BYTES
from ptxgen.utils.schema import format_version


@dataclass(frozen=True)
class EmittedModule:
    ptx: str
    manifest: dict[str, Any]
    origins: dict[int, str]
    """The line of Python behind each line of PTX, for the simulator's findings."""


def finish(
    b: Builder, name: str, entry_name: str, parameters: Mapping[str, Any], summary: str = ""
) -> EmittedModule:
    b.check_closed()
    identifier(entry_name + b.entry.suffix)
    version = "{}.{}".format(*b.ptx_version)
    lines = [Line(text) for text in _header(b, name, parameters, summary, version)]
    for entry in b.entries:
        declarations, body = with_final_names(entry.body)
        lines += [Line(text) for text in _opening(b, entry, entry_name)]
        lines += [Line(f"    {text}" if text else "") for text in (*declarations, *_preamble(entry))]
        lines += [*body, Line("    ret;"), Line("}")]
    manifest = {
        "version": format_version(),
        "kernel": name,
        "parameters": dict(parameters),
        "target": b.target.name,
        "ptx_version": version,
        "arguments": [argument.manifest for argument in b.arguments.values()],
        "parameter_bytes": b.parameter_bytes,
        "launches": [_launch(entry, entry_name) for entry in b.entries],
    }
    origins = {number: line.origin for number, line in enumerate(lines, 1) if line.origin}
    return EmittedModule("".join(f"{line.text}\n" for line in lines), manifest, origins)


def _dynamic_bytes(entry: Entry) -> int:
    """Shared arrays are static if they fit in 48 KB together. Otherwise all lie in dynamic shared memory."""
    return entry.shared_bytes if entry.shared_bytes > STATIC_SHARED_BYTES else 0


def _launch(entry: Entry, entry_name: str) -> dict[str, Any]:
    return {
        "entry": entry_name + entry.suffix,
        "grid": [to_json(extent) for extent in entry.grid],
        "block": list(entry.block),
        "cluster": entry.cluster and list(entry.cluster),
        "shared_bytes": _dynamic_bytes(entry),
        "dependent": entry.dependent,
        "cooperative": entry.cooperative,
    }


def _header(
    b: Builder, name: str, parameters: Mapping[str, Any], summary: str, version: str
) -> Iterator[str]:
    yield f"// {comment_text(f'{name}: {summary}' if summary else name)}"
    if parameters:
        yield f"// {comment_text(', '.join(f'{key} = {value}' for key, value in parameters.items()))}"
    yield from ("// Emitted by ptxgen.", "", f".version {version}", f".target {b.target}", ".address_size 64")
    if aligns := [array.align for entry in b.entries if _dynamic_bytes(entry) for array in entry.shared]:
        yield from ("", f".extern .shared .align {max(aligns)} .b8 dynamic_shared[];")
    if b.prints:
        yield from ("", ".extern .func (.param .b32 status) vprintf(.param .b64 format, .param .b64 values);")
    for symbol, table in b.tables.items():
        yield from _table(symbol, table)


def _table(symbol: str, table: ConstantTable) -> Iterator[str]:
    size = table.values.itemsize
    words = [f"0x{word:0{2 * size}X}" for word in table.values.reshape(-1).view(f"u{size}").tolist()]
    yield from ("", f"// {table.remark}")
    yield f".global .align {TABLE_ALIGNMENT} .b{8 * size} {symbol}[{len(words)}] = {{"
    each = 16 if size < 4 else 32 // size
    for start in range(0, len(words), each):
        yield f"    {', '.join(words[start : start + each])}{',' * (start + each < len(words))}"
    yield "};"


def _opening(b: Builder, entry: Entry, entry_name: str) -> Iterator[str]:
    shape = f"grid {entry.grid}, block {entry.block}" + (
        f", cluster {entry.cluster}" if entry.cluster else ""
    )
    yield from ("", f"// Launch: {shape}, {_dynamic_bytes(entry)} bytes of dynamic shared memory.")
    yield f".visible .entry {entry_name}{entry.suffix}("
    for position, argument in enumerate(b.arguments.values(), 1):
        yield f"    {argument.declaration}{',' * (position < len(b.arguments))}  // {argument.remark}"
    yield ")"
    yield ".maxntid {}, {}, {}".format(*entry.block)
    if entry.resident_blocks:
        yield f".minnctapersm {entry.resident_blocks}"
    yield "{"


def _preamble(entry: Entry) -> Iterator[str]:
    body = entry.body
    for name, value in body.named.items():
        yield f".reg .b{value.dtype.bits} {name};"
    if not _dynamic_bytes(entry):
        for array in entry.shared:
            yield f".shared .align {array.align} .b8 shared_{array.name}[{array.nbytes}];"
    yield ""
    for value in body.named.values():
        yield from value.loaded_by
    for array in entry.shared:
        if (register := f"%shared_{array.name}") not in body.named:
            continue
        if _dynamic_bytes(entry):
            yield f"mov.u32 {register}, dynamic_shared;"
            yield f"add.u32 {register}, {register}, {array.offset};  // {array.nbytes} bytes"
        else:
            yield f"mov.u32 {register}, shared_{array.name};"
