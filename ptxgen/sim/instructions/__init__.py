"""Every instruction that the simulator runs. Each module is a family, with a table of its mnemonics."""

from collections.abc import Callable

from ptxgen.sim.decoder import Decoder
from ptxgen.sim.instructions import (
    barriers,
    control,
    copies,
    fragments,
    loads,
    mbarriers,
    registers,
    tensors,
    wgmma,
)
from ptxgen.sim.steps import Step

_FAMILIES: dict[str, Callable[[Decoder], None]] = {
    mnemonic: decoder
    for family in (barriers, control, copies, fragments, loads, mbarriers, registers, tensors, wgmma)
    for mnemonic, decoder in family.DECODERS.items()
}
_LONGEST = max(mnemonic.count(".") + 1 for mnemonic in _FAMILIES)


def decode(d: Decoder) -> list[Step]:
    """The steps of an instruction, from the family with the longest mnemonic that starts its opcode."""
    parts = d.opcode.split(".")
    for length in range(min(len(parts), _LONGEST), 0, -1):
        if family := _FAMILIES.get(".".join(parts[:length])):
            d.modifiers = parts[length:]
            family(d)
            break
    else:
        registers.arithmetic(d)
    if d.modifiers:
        d.unsupported(f"it does not know .{d.modifiers[0]} here")
    return d.steps
