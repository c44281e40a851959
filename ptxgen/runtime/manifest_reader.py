"""Reading a manifest from its JSON form. `docs/reference/files.md` describes the format.

The rules of each field are in `manifest.schema.json`. Only those that relate several fields are here.
"""

from collections.abc import Callable
from typing import Any

from ptxgen import expr
from ptxgen.device import Launch
from ptxgen.dtypes import parse_dtype
from ptxgen.errors import UsageError
from ptxgen.expr import Size, leaves
from ptxgen.runtime.manifest import (
    Argument,
    Buffer,
    Manifest,
    ScalarArgument,
    Step,
    Tiling,
    Workspace,
    scalar_range,
)
from ptxgen.targets import parse_target
from ptxgen.utils.schema import Fields, alternatives, check_version

_DEVICE_COUNTS = {expr.MULTIPROCESSORS.name, expr.RESIDENT_CLUSTERS.name}


def _size(f: Fields, tree: Any) -> Size:
    try:
        size = expr.from_json(tree)
        counts = {leaf.name for leaf in leaves(size) if leaf.op == "device"}
    except UsageError as error:
        raise UsageError(f"in {f.where}, {error}") from None
    except RecursionError:
        raise UsageError(f"{f.where} has an expression that is nested too deeply.") from None
    if unknown := counts - _DEVICE_COUNTS:
        raise UsageError(f"{f.where} asks for the device's {min(unknown)!r:.80}, which is not a count.")
    return size


def _sizes(f: Fields, key: str) -> tuple[Size, ...]:
    return tuple(_size(f, tree) for tree in f[key])


def _check_length(f: Fields, key: str, count: int) -> None:
    if len(f[key]) != count:
        raise f.refusal(key, f"a list of {count} items")


def _buffer(f: Fields, name: str, offset: int) -> Buffer:
    shape, strides = _sizes(f, "shape"), _sizes(f, "strides")
    _check_length(f, "strides", len(shape))
    access = {key: f[key] for key in ("direction", "alignment", "may_alias", "read_early")}
    return Buffer(name, offset, parse_dtype(f["type"]), shape, strides, **access)


def _scalar(given: Fields, name: str, offset: int) -> ScalarArgument:
    """A size or a scalar. Either may have the other's fields."""
    f, as_size = (Fields(given.fields, kind, given.where) for kind in ("scalar", "size"))
    dtype = parse_dtype(f["type"])
    low, high = scalar_range(dtype)
    low = low if f["min"] is None else max(low, f["min"])
    high = high if f["max"] is None else min(high, f["max"])
    return ScalarArgument(name, offset, dtype, low, high, as_size["multiple_of"], f["default"])


def _workspace(f: Fields, name: str, offset: int) -> Workspace:
    f["alignment"]  # Reading checks it. Every allocation has the largest that is allowed.
    return Workspace(name, offset, _size(f, f.fields.get("bytes")), f["zeroed"])


def _tiling(f: Fields, name: str, offset: int) -> Tiling:
    dims, strides = _sizes(f, "dims"), _sizes(f, "strides")
    _check_length(f, "strides", len(dims) - 1)
    _check_length(f, "box", len(dims))
    return Tiling(name, offset, f["buffer"], parse_dtype(f["type"]), dims, strides, f["box"], f["swizzle"])


_KINDS: dict[str, Callable[[Fields, str, int], Argument]] = {
    "buffer": _buffer,
    "size": _scalar,
    "scalar": _scalar,
    "workspace": _workspace,
    "tensor_map": _tiling,
}


def _argument(fields: object, index: int) -> Argument:
    name = Fields(fields, "argument", f"argument {index} of the manifest")["name"]
    f = Fields(fields, "argument", f"the manifest's argument {name!r:.80}")
    kinds = alternatives("argument")
    if (kind := f.fields.get("kind")) not in kinds:
        raise f.refusal("kind", f"one of {', '.join(kinds)}")
    return _KINDS[kind](Fields(fields, kind, f.where), name, f["offset"])


def _step(fields: object, index: int) -> Step:
    f = Fields(fields, "launch", f"launch {index} of the manifest")
    cluster = f["cluster"]
    launch = Launch(
        cluster or (1, 1, 1), f["block"], f["shared_bytes"], cluster, f["dependent"], f["cooperative"]
    )
    return Step(f["entry"], _sizes(f, "grid"), launch)


def parse_manifest(fields: object) -> Manifest:
    f = Fields(fields, "kernel", "the manifest")
    check_version(f)
    manifest = Manifest(
        kernel=f["kernel"],
        target=parse_target(f["target"]),
        arguments=tuple(_argument(item, index) for index, item in enumerate(f["arguments"])),
        parameter_bytes=f["parameter_bytes"],
        steps=tuple(_step(item, index) for index, item in enumerate(f["launches"])),
    )
    _check_names(manifest)
    return manifest


def _check_names(manifest: Manifest) -> None:
    taken = {"device", "stream", *_DEVICE_COUNTS}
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
