"""Every instruction that the simulator runs. Each module is a family, with a table of its mnemonics."""

import functools
from collections.abc import Callable

from ptxgen.sim.decoder import StepDecoder
from ptxgen.sim.findings import Finding
from ptxgen.sim.instructions import (
    barriers,
    calls,
    control,
    copies,
    fragments,
    loads,
    mbarriers,
    registers,
    tcgen05,
    tcgen05_mma,
    tensors,
    wgmma,
    wmma,
)
from ptxgen.sim.steps import DecodedStep
from ptxgen.sim.syntax import TYPE_BYTES

_FAMILIES: dict[str, Callable[[StepDecoder], None]] = {
    mnemonic: decoder
    for family in (
        barriers,
        calls,
        control,
        copies,
        fragments,
        loads,
        mbarriers,
        registers,
        tcgen05,
        tcgen05_mma,
        tensors,
        wgmma,
        wmma,
    )
    for mnemonic, decoder in family.DECODERS.items()
}
_LONGEST = max(mnemonic.count(".") + 1 for mnemonic in _FAMILIES)
_KEEP_OPERANDS = {
    *TYPE_BYTES,
    *loads.SPACES,
    *control.SCOPES,
    "pred",
    "sync",
    "aligned",
    "acquire",
    "release",
}
"""Modifiers that never change which operands an instruction takes."""


@functools.lru_cache(maxsize=4096)
def _family_of(opcode: str) -> tuple[Callable[[StepDecoder], None], tuple[str, ...]]:
    """The decoder with the longest mnemonic that starts the opcode, and the modifiers after that mnemonic."""
    parts = tuple(opcode.split("."))
    for length in range(min(len(parts), _LONGEST), 0, -1):
        if family := _FAMILIES.get(".".join(parts[:length])):
            return family, parts[length:]
    return registers.arithmetic, ()  # `alu` reads the whole opcode for itself.


def decode(d: StepDecoder) -> list[DecodedStep]:
    """The steps of an instruction."""
    family, modifiers = _family_of(d.opcode)
    d.modifiers = list(modifiers)
    try:
        family(d)
    except Finding as finding:
        # Operands that look wrong may be right for a modifier that the family does not know.
        unknown = [modifier for modifier in d.modifiers if modifier not in _KEEP_OPERANDS]
        if finding.kind == "malformed" and unknown:
            d.unsupported(f"it does not know .{unknown[0]} with these operands")
        raise
    if d.modifiers:
        d.unsupported(f"it does not know .{d.modifiers[0]} here")
    return d.steps
