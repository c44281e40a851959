"""Instructions by which the lanes of a warp exchange values. Arrays are shaped [warps, 32].

The member mask is each one's last operand. The caller clears from it the lanes that have exited.
"""

from typing import Any

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.alu.form import Form, FormDecoder, Function, Operation, integer

_LANES = np.arange(32, dtype=np.int32)
_LANE_BITS = np.uint32(1) << _LANES.astype(np.uint32)

_SHUFFLES: dict[str, Function] = {
    "up": lambda offset, segment: _LANES - offset,
    "down": lambda offset, segment: _LANES + offset,
    "bfly": lambda offset, segment: _LANES ^ offset,
    "idx": lambda offset, segment: _LANES & segment | offset & ~segment,
}
"""The lane that each lane asks for. `segment` masks the bits that select a lane's segment of the warp."""

_VOTES: dict[str, Function] = {
    "ballot": lambda votes, members: votes,
    "any": lambda votes, members: votes != 0,
    "all": lambda votes, members: votes == members,
    "uni": lambda votes, members: (votes == 0) | (votes == members),
}

_ARITHMETIC = ("u32", "s32")
_REDUCTIONS: dict[str, tuple[np.ufunc, tuple[str, ...]]] = {
    "add": (np.add, _ARITHMETIC),
    "min": (np.minimum, _ARITHMETIC),
    "max": (np.maximum, _ARITHMETIC),
    "and": (np.bitwise_and, ("b32",)),
    "or": (np.bitwise_or, ("b32",)),
    "xor": (np.bitwise_xor, ("b32",)),
}


def _ballot(flags: Array) -> Array:
    """Pack the last axis, of 32 flags, into one word. The axis stays, with length one."""
    return np.ascontiguousarray(np.packbits(flags, axis=-1, bitorder="little")).view(np.uint32)


def _shfl(form: Form) -> Operation:
    mode, type = form.choice(_SHUFFLES), form.type(("b32",))
    wanted_lane = _SHUFFLES[mode]

    def run(values: Array, offset: Array, control: Array, members: Array) -> tuple[Array, Array]:
        control = control.view(np.int32)
        segment = control >> 8 & 31
        bound = _LANES & segment | control & 31 & ~segment
        wanted = wanted_lane(offset.view(np.int32) & 31, segment)
        valid = wanted >= bound if mode == "up" else wanted <= bound
        source = np.where(valid, wanted, _LANES)
        if source.ndim == 1:
            return values.take(source, axis=1), valid
        return values.take(source + np.arange(0, values.size, 32)[:, None]), valid

    return Operation((type, "pred"), (type, "b32", "b32", "b32"), run, warp=True)


def _vote(form: Form) -> Operation:
    mode = form.choice(_VOTES)
    type, decide = form.type(("b32",) if mode == "ballot" else ("pred",)), _VOTES[mode]
    return Operation((type,), ("pred", "b32"), lambda p, mask: (decide(_ballot(p) & mask, mask),), warp=True)


def _redux(form: Form) -> Operation:
    name = form.choice(_REDUCTIONS)
    function, types = _REDUCTIONS[name]
    type = form.type(types)
    value = integer(type)
    limits = np.iinfo(value)
    neutral = {"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0)

    def run(bits: Array, members: Array) -> tuple[Array]:
        if np.all(members == members.flat[0]):  # With equal masks, one reduction serves the whole warp.
            members = members.flat[0]
        terms = np.where(members[..., None] & _LANE_BITS, bits.view(value)[:, None, :], value.type(neutral))
        return (function.reduce(terms, axis=-1, dtype=value).view(np.uint32),)

    return Operation((type,), (type, "b32"), run, warp=True)


def _match(form: Form) -> Operation:
    mode, type = form.choice(("any", "all")), form.type(("b32", "b64"))

    def alike(values: Array, members: Array) -> Any:
        return _ballot(values[:, :, None] == values[:, None, :])[..., 0] & members

    def all_alike(values: Array, members: Array) -> tuple[Array, Array]:
        unanimous = alike(values, members) == members
        return members * unanimous, unanimous

    if mode == "all":
        return Operation(("b32", "pred"), (type, "b32"), all_alike, warp=True)
    return Operation(("b32",), (type, "b32"), lambda values, members: (alike(values, members),), warp=True)


def _elect(form: Form) -> Operation:
    def run(members: Array) -> tuple[Array, Array]:
        leader = np.bitwise_count(~members & members - 1).astype(np.uint32)
        return leader, leader == _LANES

    return Operation(("u32", "pred"), ("b32",), run, warp=True)


def _synchronised(decode: FormDecoder) -> FormDecoder:
    def decode_sync(form: Form) -> Operation:
        form.choice(("sync",))
        return decode(form)

    return decode_sync


DECODERS: dict[str, FormDecoder] = {
    "shfl": _synchronised(_shfl),
    "vote": _synchronised(_vote),
    "redux": _synchronised(_redux),
    "match": _synchronised(_match),
    "elect": _synchronised(_elect),
}
