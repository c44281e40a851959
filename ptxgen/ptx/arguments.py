"""A kernel's arguments. Each declaration gives the kernel a handle and the manifest an entry."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ptxgen.device import TENSOR_MAP_BYTES
from ptxgen.dtypes import DType, u32, u64
from ptxgen.expr import Expr, Size, to_json
from ptxgen.ptx.alignment import Allocation, Route
from ptxgen.ptx.control import ControlFlow
from ptxgen.ptx.operands import identifier
from ptxgen.ptx.origin import mistake
from ptxgen.ptx.pointers import Pointer, dense_strides
from ptxgen.ptx.residue import Residue
from ptxgen.ptx.values import Value
from ptxgen.targets import Target

LARGEST_SIZE = 2**31 - 1
"""Sizes stay below 2^31, so that adding a tile to one cannot wrap around in a u32."""

_CALL_KEYWORDS = ("device", "stream")


@dataclass(frozen=True)
class DeclaredArgument:
    declaration: str
    remark: str
    manifest: dict[str, Any]


class Arguments(ControlFlow):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.arguments: dict[str, DeclaredArgument] = {}
        self.parameter_bytes = 0

    def size(self, name: str, at_most: int = LARGEST_SIZE, multiple_of: int = 1) -> Expr:
        """A run-time count or stride. If a buffer's shape or strides use it, it is read from that array.

        Use it in shapes and grids, and beside registers as an operand. Calls that break `at_most` or
        `multiple_of` are refused, and a vector access along a stride may raise `multiple_of`.
        """
        divisibility = {"multiple_of": multiple_of} if multiple_of > 1 else {}
        self._declare(name, "size", u32, f"at most {at_most}", type="u32", max=at_most, **divisibility)
        self.sizes[name] = self.arguments[name].manifest
        self.integers[name] = self._loaded(name, u32, Residue.multiple_of(multiple_of))
        return Expr("arg", name)

    def scalar(self, name: str, dtype: DType, **limits: float) -> Value:
        """A number that the caller passes. `limits` may hold `default`, `min` and `max`."""
        if unknown := set(limits) - {"default", "min", "max"}:
            raise mistake(f"a scalar takes `default`, `min` and `max`, not {sorted(unknown)}.")
        self._declare(name, "scalar", dtype, dtype.name, type=dtype.name, **limits)
        return self._loaded(name, dtype)

    def input(
        self,
        name: str,
        dtype: DType,
        shape: Sequence[Size],
        *,
        strides: Sequence[Size] | None = None,
        align: int = 0,
        read_early: bool = False,
    ) -> Pointer:
        """A buffer that the kernel only reads.

        `strides` are in elements, and dense by default. `align` is the alignment in bytes that callers must
        give and that `load_floats` may count on. Without it, callers must give that of the widest access.
        `read_early` declares that the kernel reads it before `wait_for_previous_kernel`, so callers must not
        let any earlier kernel that may still be running write it.
        """
        return self._buffer(name, "in", dtype, shape, strides, align, read_early=read_early)

    def output(
        self,
        name: str,
        dtype: DType,
        shape: Sequence[Size],
        *,
        strides: Sequence[Size] | None = None,
        align: int = 0,
        may_alias: Sequence[str] = (),
    ) -> Pointer:
        """A buffer that the kernel writes whole. It may be one of the inputs that `may_alias` names."""
        if unknown := [other for other in may_alias if other not in self.arguments]:
            raise mistake(f"`{name}` may alias `{unknown[0]}`, which is not declared before it.")
        return self._buffer(name, "out", dtype, shape, strides, align, may_alias=may_alias)

    def inout(
        self,
        name: str,
        dtype: DType,
        shape: Sequence[Size],
        *,
        strides: Sequence[Size] | None = None,
        align: int = 0,
        read_early: bool = False,
    ) -> Pointer:
        """A buffer that the kernel changes in place."""
        return self._buffer(name, "inout", dtype, shape, strides, align, read_early=read_early)

    def workspace(self, name: str, dtype: DType, shape: Sequence[Size], *, zeroed: bool = False) -> Pointer:
        """Scratch memory from the launcher. A `zeroed` one is zeroed once; the kernel must leave it so."""
        nbytes: Size = dtype.bytes
        for extent in shape:
            nbytes = extent * nbytes
        remark = f"workspace of {nbytes} bytes" + ", zeroed once" * zeroed
        self._declare(name, "workspace", u64, remark, bytes=to_json(nbytes), alignment=256, zeroed=zeroed)
        routes = (Route(Allocation(name, 256)),)
        return Pointer(name, "global", dtype, self._address(name, 256), routes=routes).cast(dtype, shape)

    def tensor_map(
        self,
        name: str,
        buffer: Pointer,
        dims: Sequence[Size],
        strides: Sequence[Size],
        box: Sequence[int],
        swizzle: Literal[0, 32, 64, 128] = 0,
    ) -> Value:
        """The address of a TMA tensor map over a declared buffer, whose elements are `buffer.dtype`.

        Axes are innermost first. `strides` are in bytes, without the innermost axis.
        """
        self.require("cp.async.bulk.tensor")
        if buffer.alignment < 16 or max(box) > 256 or box[0] * buffer.dtype.bytes % 16:
            raise mistake(
                "a tensor map needs `align=16`, box rows of whole 16 bytes and box sides of at most 256."
            )
        self._declare(
            name,
            "tensor_map",
            None,
            f"tensor map of {buffer.name}",
            buffer=buffer.name,
            type=buffer.dtype.name,
            dims=[to_json(extent) for extent in dims],
            strides=[to_json(stride) for stride in strides],
            box=list(box),
            swizzle=swizzle,
        )
        register = f"%arg_{name}"
        loaded_by = (f"mov.b64 {register}, param_{name};", f"cvta.param.u64 {register}, {register};")
        return Value(self, u64, register, None, loaded_by=loaded_by)

    def _buffer(
        self,
        name: str,
        direction: str,
        dtype: DType,
        shape: Sequence[Size],
        strides: Sequence[Size] | None,
        align: int,
        may_alias: Sequence[str] = (),
        read_early: bool = False,
    ) -> Pointer:
        steps = dense_strides(shape) if strides is None else tuple(strides)
        is_open, align = not align, max(align, dtype.bytes)
        self._declare(
            name,
            "buffer",
            u64,
            f"{direction} {dtype}{list(shape)}" + ", read early" * read_early,
            type=dtype.name,
            shape=[to_json(extent) for extent in shape],
            strides=[to_json(step) for step in steps],
            direction=direction,
            alignment=align,
            may_alias=list(may_alias),
            read_early=read_early,
        )
        fixed = [extent for extent in shape if isinstance(extent, int)]
        extent = math.prod(fixed) * dtype.bytes if strides is None and len(fixed) == len(shape) else None
        base = self._address(name, align)
        routes = (Route(Allocation(name, align, self.arguments[name].manifest if is_open else None)),)
        writable = direction != "in"
        return Pointer(name, "global", dtype, base, 0, tuple(shape), steps, writable, extent, routes=routes)

    def _declare(self, name: str, kind: str, passed_as: DType | None, remark: str, **fields: Any) -> None:
        """Add a kernel parameter and its manifest entry. `passed_as` is None for a tensor map."""
        if identifier(name) in self.arguments or name in _CALL_KEYWORDS:
            raise mistake(f"the argument name `{name}` is taken.")
        if passed_as is None:
            nbytes, align = TENSOR_MAP_BYTES, 64
            declaration = f".align {align} .b8 param_{name}[{nbytes}]"
        else:
            nbytes = align = passed_as.bytes
            declaration = f".{_stored(passed_as)} param_{name}"
        offset = self.parameter_bytes + -self.parameter_bytes % align
        self.parameter_bytes = offset + nbytes
        manifest = {"name": name, "kind": kind, "offset": offset, **fields}
        self.arguments[name] = DeclaredArgument(f".param {declaration}", remark, manifest)

    def _loaded(
        self, name: str, dtype: DType, residue: Residue | None = None, then: Sequence[str] = ()
    ) -> Value:
        loaded_by = (f"ld.param.{_stored(dtype)} %arg_{name}, [param_{name}];", *then)
        return Value(self, dtype, f"%arg_{name}", None, residue, loaded_by)

    def _address(self, name: str, align: int) -> Value:
        return self._loaded(
            name, u64, Residue.multiple_of(align), [f"cvta.to.global.u64 %arg_{name}, %arg_{name};"]
        )


def _stored(dtype: DType) -> str:
    return f"b{dtype.bits}" if dtype.is_float and dtype.lane_bits < 32 else dtype.name
