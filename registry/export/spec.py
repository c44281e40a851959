"""Specs: YAML lists of kernels. `docs/reference/files.md` describes the format."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ptxgen import specs
from ptxgen.epilogue.text import MAX_EXPRESSION_LENGTH
from ptxgen.errors import UsageError
from ptxgen.options import spell
from ptxgen.registry.catalog import find_variant
from ptxgen.registry.export.request import Request, located
from ptxgen.registry.export.yaml_file import Node, read_yaml
from ptxgen.targets import TARGETS
from ptxgen.utils.names import fold, look_up
from ptxgen.variant import Variant

VERSION = 1
MAX_BYTES = 1 << 20
MAX_KERNELS = 10_000
BUNDLED = Path(specs.__file__).parent

_MAX_ID_CHARS = 100
_ID = re.compile(rf"(?!(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))\w[\w.-]{{,{_MAX_ID_CHARS - 1}}}", re.A | re.I)
"""An id must be a name that every file system takes, including that of Windows."""
_SPEC_KEYS = {"version": "version", "targets": "targets", "kernels": "kernels"}


@dataclass(frozen=True)
class _SpecEntry:
    node: Node
    kernel: Node
    id: Node | None
    targets: Node | None
    parameters: list[tuple[Node, Node]]

    def count(self) -> int:
        swept = [self.kernel, self.targets, *(values for _, values in self.parameters)]
        return math.prod(node.count() for node in swept if node)


def read_spec(path: str | Path) -> list[Request]:
    """Every kernel of a spec, for each of its targets. A name such as "bench" means one that we ship."""
    root = read_yaml(_locate(path), MAX_BYTES)
    fields = _top_level(root)
    if "targets" in fields:
        _targets(fields["targets"])
    entries, total = [], 0
    for node in fields["kernels"].items("`kernels`"):
        entries.append(_entry(node, fields.get("targets")))
        total += entries[-1].count()
        if total > MAX_KERNELS:
            raise node.error(f"this brings the spec past its limit of {MAX_KERNELS:,} kernels. Split it up.")
    return _distinct([request for entry in entries for request in _sweep(entry)])


def _locate(path: str | Path) -> Path:
    bundled = {fold(spec.stem): spec for spec in BUNDLED.glob("*.yaml")}
    return Path(path) if os.path.isfile(path) else bundled.get(fold(str(path)), Path(path))


def _top_level(root: Node) -> dict[str, Node]:
    pairs = root.pairs("a spec: `kernels:` and a list of them")
    for key, value in pairs:  # first, since a later version may have keys that this one lacks
        if fold(key.text("a key")) == "version" and value.text("`version`") not in (
            f"{VERSION}",
            f"{VERSION}.0",
        ):
            raise value.error(f"this ptxgen reads version {VERSION}, not {value.text('`version`')[:20]}.")
    fields: dict[str, Node] = {}
    for key, value in pairs:
        spelling = _plural(key.text("a key"))
        with located(key.where):
            name = look_up("key", spelling, _SPEC_KEYS)
        if fields.setdefault(name, value) is not value:
            raise key.error(f"{name} is given twice.")
    if "kernels" not in fields:
        raise root.error("a spec needs `kernels:` and a list of them.")
    return fields


def _plural(key: str) -> str:
    return "targets" if fold(key) == "target" else key


def _entry(node: Node, targets: Node | None) -> _SpecEntry:
    if node.is_text:
        return _SpecEntry(node, node, None, targets, [])
    own: dict[str, Node] = {}
    parameters = []
    for key, value in node.pairs(
        "a kernel's name, or a mapping such as {kernel: RmsNorm, hidden_size: 4096}"
    ):
        name = fold(_plural(key.text("a key")))
        if name not in ("kernel", "id", "targets"):
            parameters.append((key, value))
        elif own.setdefault(name, value) is not value:
            raise key.error(f"{name} is given twice.")
    if "kernel" not in own:
        raise node.error("this entry needs `kernel:` and a name from `ptxgen list`.")
    return _SpecEntry(node, own["kernel"], own.get("id"), own.get("targets", targets), parameters)


def _targets(node: Node) -> list[str]:
    names = []
    for item in node.items("`targets`"):
        spelling = item.text("a target")
        with located(item.where):
            names.append(look_up("target", spelling, {name: name for name in (*TARGETS, "native")}))
    return names


def _sweep(entry: _SpecEntry) -> Iterator[Request]:
    targets = _targets(entry.targets) if entry.targets else [Request.target]
    for node in entry.kernel.items("`kernel`"):
        spelling = node.text("`kernel`")
        with located(node.where):
            variant = find_variant(spelling)
        values = _values(variant, entry.parameters)
        for combination in itertools.product(*values.values()):
            options = dict(zip(values, combination, strict=True))
            with located(entry.node.where):
                variant.parameters(variant.read_options({}) | options)  # refuses what does not go together
            if entry.id:
                stem = _given_id(entry.id) + f"-{variant.slug}" * (entry.kernel.count() > 1)
                name = _file_name(stem, {key: options[key] for key in values if len(values[key]) > 1})
            else:
                name = _file_name(variant.slug, options)
            yield from (Request(variant, options, target, name, entry.node.where) for target in targets)


def _values(variant: Variant, parameters: list[tuple[Node, Node]]) -> dict[str, list[Any]]:
    """The values of each option that is given, in the variant's own order of options."""
    values: dict[str, list[Any]] = {}
    for key, node in parameters:
        spelling = key.text("a key")
        with located(key.where):
            option = look_up(f"{variant.name} parameter", spelling, variant.options)
        if option.name in values:
            raise key.error(f"{option.name} is given twice.")
        values[option.name] = []
        for item in node.items(option.name):
            spelling = item.text(option.name, MAX_EXPRESSION_LENGTH)
            with located(item.where):
                values[option.name].append(option.read(spelling))
    return {name: values[name] for name in variant.options if name in values}


def _given_id(node: Node) -> str:
    if not _ID.fullmatch(name := node.text("`id`")):
        raise node.error(
            f"the id {name[:80]!r} cannot name a file. "
            f"Use up to {_MAX_ID_CHARS} letters, digits, `_`, `-` and `.`, starting with a letter or a digit."
        )
    return name


def _file_name(stem: str, options: Mapping[str, Any]) -> str:
    """A file name for these options. If it must be sanitised or truncated, a digest keeps it unique."""
    full = "-".join([stem, *(f"{name}_{str(spell(value)).lower()}" for name, value in options.items())])
    clean = re.sub(r"[^\w.-]+", "_", full, flags=re.A)
    if clean == full and len(full) <= 1.5 * _MAX_ID_CHARS:
        return full
    return f"{clean[:_MAX_ID_CHARS]}-{hashlib.sha256(full.encode()).hexdigest()[:8]}"


def _distinct(requests: list[Request]) -> list[Request]:
    """Drop the repeats of overlapping sweeps. An id must mean one kernel, even if case is ignored."""
    owners: dict[str, Request] = {}
    for request in requests:
        first = owners.setdefault(request.id.lower(), request)
        if (first.id, str(first)) != (request.id, str(request)):
            raise UsageError(f"{request.where}: the id {request.id} is taken by {first}, at {first.where}.")
    distinct: dict[tuple[str, str], Request] = {}
    for request in requests:
        distinct.setdefault((request.id, request.target), request)
    return list(distinct.values())
