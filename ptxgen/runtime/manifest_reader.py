"""Reading a manifest from its JSON form, and checking it. `docs/manifest.md` describes the format."""

from collections.abc import Callable, Mapping
from typing import Any

from ptxgen import expr
from ptxgen.device import Dim3, Launch
from ptxgen.dtypes import DType, parse_dtype
from ptxgen.errors import UsageError
from ptxgen.expr import Size
from ptxgen.runtime.manifest import (
    Argument,
    Buffer,
    Manifest,
    ScalarArgument,
    Step,
    Tiling,
    Workspace,
    leaves,
    scalar_range,
)
from ptxgen.targets import parse_target

VERSION = 1

_MAX_PARAMETER_BYTES = 32764
_MAX_ALIGNMENT = 256
_REQUIRED: Any = object()


class _Fields:
    """One JSON object, whose errors say where in the manifest they are."""

    def __init__(self, fields: object, where: str) -> None:
        if not isinstance(fields, Mapping):
            raise UsageError(f"{where} must be a JSON object, not {type(fields).__name__}.")
        self.fields, self.where = fields, where

    def get(self, key: str, wanted: str, fits: Callable[[Any], bool], default: Any = _REQUIRED) -> Any:
        value = self.fields.get(key)
        if value is None and default is not _REQUIRED:
            return default
        if not fits(value):
            raise UsageError(f'{self.where} needs "{key}" to be {wanted}, not {value!r:.80}.')
        return value

    def text(self, key: str) -> str:
        return str(self.get(key, "a name", lambda value: isinstance(value, str) and value != ""))

    def flag(self, key: str) -> bool:
        return bool(self.get(key, "true or false", lambda value: isinstance(value, bool), False))

    def choice(self, key: str, choices: tuple[Any, ...], default: Any = _REQUIRED) -> Any:
        return self.get(key, f"one of {', '.join(map(str, choices))}", choices.__contains__, default)

    def integer(self, key: str, low: int, high: int, default: Any = _REQUIRED) -> int:
        wanted = f"an integer from {low} to {high}"
        return int(self.get(key, wanted, lambda value: type(value) is int and low <= value <= high, default))

    def number(self, key: str, default: Any) -> Any:
        return self.get(key, "a number", lambda value: type(value) in (int, float), default)

    def items(self, key: str, kind: type = object, count: int | None = None, default: Any = _REQUIRED) -> Any:
        def fits(value: Any) -> bool:
            listed = isinstance(value, list | tuple) and count in (None, len(value))
            return listed and all(isinstance(item, kind) for item in value)

        plural = {int: "integers", str: "names"}.get(kind, "items")
        found = self.get(key, f"a list of {plural if count is None else f'{count} {plural}'}", fits, default)
        return None if found is None else tuple(found)

    def size(self, tree: Any) -> Size:
        try:
            size = expr.from_json(tree)
            counts = {leaf.name for leaf in leaves(size) if leaf.op == "device"}
        except UsageError as error:
            raise UsageError(f"in {self.where}, {error}") from None
        except RecursionError:
            raise UsageError(f"{self.where} has an expression that is nested too deeply.") from None
        if unknown := counts - {expr.MULTIPROCESSORS.name, expr.RESIDENT_CLUSTERS.name}:
            raise UsageError(
                f"{self.where} asks for the device's {min(unknown)!r:.80}, which is not a count."
            )
        return size

    def sizes(self, key: str, count: int | None = None) -> tuple[Size, ...]:
        return tuple(map(self.size, self.items(key, count=count)))

    def dtype(self) -> DType:
        return parse_dtype(self.text("type"))


def _buffer(f: _Fields, name: str, offset: int) -> Buffer:
    shape = f.sizes("shape")
    direction = f.choice("direction", ("in", "out", "inout"))
    alignment = f.integer("alignment", 1, _MAX_ALIGNMENT)
    strides, may_alias = f.sizes("strides", len(shape)), f.items("may_alias", str, default=())
    return Buffer(
        name, offset, f.dtype(), shape, strides, direction, alignment, may_alias, f.flag("read_early")
    )


def _scalar(f: _Fields, name: str, offset: int) -> ScalarArgument:
    low, high = scalar_range(f.dtype())
    low, high = max(low, f.number("min", low)), min(high, f.number("max", high))
    multiple_of = f.integer("multiple_of", 1, 2**63, 1)
    return ScalarArgument(name, offset, f.dtype(), low, high, multiple_of, f.number("default", None))


def _workspace(f: _Fields, name: str, offset: int) -> Workspace:
    f.integer("alignment", 1, _MAX_ALIGNMENT, 1)
    return Workspace(name, offset, f.size(f.fields.get("bytes")), f.flag("zeroed"))


def _tiling(f: _Fields, name: str, offset: int) -> Tiling:
    dims, swizzle = f.sizes("dims"), f.choice("swizzle", (0, 32, 64, 128), 0)
    strides, box = f.sizes("strides", len(dims) - 1), f.items("box", int, len(dims))
    return Tiling(name, offset, f.text("buffer"), f.dtype(), dims, strides, box, swizzle)


_KINDS: dict[str, Callable[[_Fields, str, int], Argument]] = {
    "buffer": _buffer,
    "size": _scalar,
    "scalar": _scalar,
    "workspace": _workspace,
    "tensor_map": _tiling,
}


def _argument(fields: object, index: int) -> Argument:
    name = _Fields(fields, f"argument {index} of the manifest").text("name")
    f = _Fields(fields, f"the manifest's argument {name!r:.80}")
    return _KINDS[f.choice("kind", tuple(_KINDS))](f, name, f.integer("offset", 0, _MAX_PARAMETER_BYTES))


def _step(fields: object, index: int) -> Step:
    f = _Fields(fields, f"launch {index} of the manifest")
    block: Dim3 = f.items("block", int, 3)
    cluster, shared_bytes = f.items("cluster", int, 3, None), f.integer("shared_bytes", 0, 2**31, 0)
    launch = Launch(
        cluster or (1, 1, 1), block, shared_bytes, cluster, f.flag("dependent"), f.flag("cooperative")
    )
    return Step(f.text("entry"), f.sizes("grid", 3), launch)


def parse_manifest(fields: object) -> Manifest:
    f = _Fields(fields, "the manifest")
    version = f.integer("version", 1, 2**31)
    if version != VERSION:
        raise UsageError(
            f"this manifest has format version {version}; this ptxgen reads {VERSION}. Upgrade it."
        )
    manifest = Manifest(
        kernel=f.text("kernel"),
        target=parse_target(f.text("target")),
        arguments=tuple(_argument(item, index) for index, item in enumerate(f.items("arguments"))),
        parameter_bytes=f.integer("parameter_bytes", 0, _MAX_PARAMETER_BYTES),
        steps=tuple(_step(item, index) for index, item in enumerate(f.items("launches"))),
    )
    if not manifest.steps:
        raise UsageError("the manifest has no launches.")
    _check_names(manifest)
    return manifest


def _check_names(manifest: Manifest) -> None:
    taken = {"device", "stream", expr.MULTIPROCESSORS.name, expr.RESIDENT_CLUSTERS.name}
    for argument in manifest.arguments:
        if argument.name in taken:
            raise UsageError(f"the manifest's argument name {argument.name!r:.80} is taken. Rename it.")
        taken.add(argument.name)
    integers = {name for name, scalar in manifest.scalars.items() if scalar.dtype.is_integer}
    if unknown := manifest.shaping - integers:
        raise UsageError(f"the manifest's sizes use {min(unknown)!r:.80}, which is not an integer argument.")
    named = {tiling.buffer for tiling in manifest.of_kind(Tiling).values()}
    named |= {name for buffer in manifest.buffers.values() for name in buffer.may_alias}
    if unknown := frozenset(named - manifest.buffers.keys()):
        raise UsageError(f"the manifest refers to a buffer {min(unknown)!r:.80} that it does not have.")
    for buffer in manifest.buffers.values():
        if any(expr.RESIDENT_CLUSTERS in leaves(size) for size in buffer.shape + buffer.strides):
            raise UsageError(
                f"the shape of the manifest's {buffer.name!r:.80} cannot depend on resident clusters."
            )
