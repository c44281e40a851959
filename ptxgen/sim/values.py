"""How values are held: as raw bits in numpy arrays, one array for each register."""

from typing import Any

import numpy as np

from ptxgen.dtypes import Array, bf16, f16, f32, f64
from ptxgen.sim.findings import Finding
from ptxgen.sim.syntax import TYPE_BYTES, Immediate, NameScope

RAW: dict[str, np.dtype[Any]] = {
    "pred": np.dtype(np.bool_),
    **{kind: np.dtype(f"u{size}") for kind, size in TYPE_BYTES.items()},
}
"""The numpy type that holds the bits of each PTX type."""

_FLOATS = {dtype.name: dtype for dtype in (f16, bf16, f32, f64)}


def constant_bits(number: Immediate, kind: str) -> Array:
    """A constant as one element of a type."""
    raw, value = RAW[kind], number.value
    if kind == "pred":
        return np.array([value != 0])
    if number.float_bytes and number.float_bytes != raw.itemsize:
        value = float(np.array(value, f"u{number.float_bytes}").view(f"f{number.float_bytes}"))
    if isinstance(value, float) or (kind in _FLOATS and not number.float_bytes):
        floating = _FLOATS.get(kind.replace("b", "f") if kind in ("b32", "b64") else kind)
        if floating is None:
            raise Finding("malformed", f"a .{kind} operand cannot be the float {value}.")
        with np.errstate(all="ignore"):
            return np.array([float(value)]).astype(floating.numpy).view(raw)
    return np.array([value % (1 << 8 * raw.itemsize)], raw)


class Registers:
    """Gives each register that an entry uses a *slot*: its position in the machine's list of arrays."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.dtypes: list[np.dtype[Any]] = []
        self._owners: list[NameScope] = []
        self._slots: dict[tuple[NameScope, str], int] = {}

    def slot(self, scope: NameScope, name: str) -> int | None:
        """The slot of the register that this name means in this scope, or None if it means none."""
        owner: NameScope | None = scope
        while owner:
            if (slot := self._slots.get((owner, name))) is not None:
                return slot
            if kind := owner.register_type(name):
                self._slots[owner, name] = slot = len(self.names)
                self.names.append(name)
                self._owners.append(owner)
                self.dtypes.append(RAW[kind])
                return slot
            owner = owner.parent
        return None

    def declared_within(self, scope: NameScope) -> list[int]:
        """The slots of the registers of a scope and of the scopes inside it."""
        return sorted({slot for slot, owner in enumerate(self._owners) if scope in owner.chain()})

    @property
    def thread_bytes(self) -> int:
        return sum(dtype.itemsize for dtype in self.dtypes)

    def allocate(self, threads: int) -> list[Array]:
        return [np.zeros(threads, dtype) for dtype in self.dtypes]
