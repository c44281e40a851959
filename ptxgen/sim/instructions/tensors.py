"""Copies of a box of a tensor between global and shared memory, as a tensor map describes it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ptxgen.device import TENSOR_MAP_BYTES, TensorMap
from ptxgen.dtypes import Array
from ptxgen.sim import tensor_maps
from ptxgen.sim.decoder import Decoder
from ptxgen.sim.instructions.copies import (
    CHUNK,
    COMPLETE_TX,
    Delivery,
    load_prefixes,
    read_for_group,
    write_out,
)
from ptxgen.sim.instructions.loads import ATOMIC_OPERATIONS, SPACES, without_hints
from ptxgen.sim.machine import Machine
from ptxgen.sim.memory import Access
from ptxgen.sim.syntax import Address, Operand
from ptxgen.sim.threads import Threads

_RANKS = tuple(f"{axes}d" for axes in range(1, tensor_maps.MAX_AXES + 1))
_MAP_ALIGNMENT = 64
_BOX_ALIGNMENT = 128
_READ_MAP = Access("global", reads=True, proxy=True)


@dataclass(frozen=True)
class _Box:
    """One thread's box, as chunks."""

    view: TensorMap
    corner: list[int]
    ids: Array
    """The thread's id, once for each chunk."""
    addresses: Array
    """In global memory."""
    lengths: Array
    """How many of each chunk's bytes are inside the tensor."""

    @classmethod
    def at(cls, view: TensorMap, corner: list[int], thread: int) -> "_Box":
        element = view.dtype.bytes
        starts = corner[0] * element + np.arange(0, view.box[0] * element, CHUNK)
        lengths = np.clip(view.dims[0] * element - starts, 0, CHUNK) * (starts >= 0)
        addresses = starts + view.address
        for first, count, size, stride in zip(
            corner[1:], view.box[1:], view.dims[1:], view.strides, strict=True
        ):
            indices = np.arange(first, first + count)[:, None]
            addresses = (indices * stride + addresses).ravel()
            lengths = (((indices >= 0) & (indices < size)) * lengths).ravel()
        return cls(view, corner, np.full(len(addresses), thread), addresses, lengths)

    def in_shared(self, m: Machine, start: int) -> Array:
        if start % _BOX_ALIGNMENT:
            problem = f"a box in shared memory must start at a multiple of {_BOX_ALIGNMENT}."
            raise m.memory.shared.finding("misaligned", problem, self.ids[0], start & 0xFFFFFF)
        row_bytes = self.view.box[0] * self.view.dtype.bytes
        row, chunk = np.divmod(np.arange(len(self.ids)), row_bytes // CHUNK)
        # A swizzled row takes up the swizzle's whole span, even if it is shorter.
        return tensor_maps.swizzled(
            start + row * (self.view.swizzle or row_bytes) + chunk * CHUNK, self.view.swizzle
        )


def _boxes(d: Decoder, operand: Operand) -> Callable[[Machine, Threads], Iterator[_Box]]:
    d.flag("tile")
    axes, address = int(d.need(_RANKS)[0]), d.address(operand, "generic")
    if not isinstance(operand, Address) or len(operand.coordinates) != axes:
        d.malformed(f"{d.opcode} takes a tensor map and {axes} coordinates in brackets.")
    coordinates = [d.numbers(each, "s32") for each in operand.coordinates]

    def boxes(m: Machine, t: Threads) -> Iterator[_Box]:
        places, corners = address(m, t), np.transpose([read(m, t) for read in coordinates])
        problem = f"a tensor map must lie at a multiple of {_MAP_ALIGNMENT}."
        m.require(places % _MAP_ALIGNMENT == 0, t.ids, "misaligned", problem)
        words = np.arange(0, TENSOR_MAP_BYTES, CHUNK)
        for thread, place, corner in zip(t.ids, places, corners.tolist(), strict=True):
            view = tensor_maps.decode(
                m.memory.load(_READ_MAP, np.full(len(words), thread), place + words, CHUNK).tobytes()
            )
            if view is None or len(view.dims) != axes:
                raise m.finding("invalid", f"this address holds no tensor map of {axes} axes.", thread)
            if corner[0] * view.dtype.bytes % CHUNK:
                problem = (
                    f"the innermost coordinate, {corner[0]}, must stand for a multiple of {CHUNK} bytes."
                )
                raise m.finding("misaligned", problem, thread)
            yield _Box.at(view, corner, thread)

    return boxes


def _load(d: Decoder) -> None:
    d.need((COMPLETE_TX,))
    to, origin, signal, *mask = without_hints(d, 3 + d.flag("multicast::cluster"))
    target, boxes, barrier = d.address(to, "shared"), _boxes(d, origin), d.address(signal, "shared")
    multicast = d.numbers(mask[0], "u16") if mask else None

    def run(m: Machine, t: Threads) -> None:
        starts, barriers, masks = target(m, t), barrier(m, t), multicast(m, t) if multicast else None
        for position, box in enumerate(boxes(m, t)):
            one = slice(position, position + 1)
            data = load_prefixes(m, box.ids, box.addresses, CHUNK, box.lengths)
            addresses = box.in_shared(m, int(starts[position]))
            delivery = Delivery(t.ids[one], barriers[one], np.zeros_like(box.ids), addresses, data)
            delivery.send(m, None if masks is None else masks[one])

    d.emit(run)


def _store(d: Decoder) -> None:
    d.need(("bulk_group",))
    operation = d.need(ATOMIC_OPERATIONS) if "reduce" in d.opcode else None
    to, origin = without_hints(d, 2)
    boxes, source = _boxes(d, to), d.address(origin, "shared")

    def run(m: Machine, t: Threads) -> None:
        for box, start in zip(boxes(m, t), source(m, t).tolist(), strict=True):
            if min(box.corner) < 0:
                raise m.finding("out-of-bounds", f"a stored box cannot start at {box.corner}.", box.ids[0])
            dtype, shared = box.view.dtype, box.in_shared(m, start)
            kind = f"b{dtype.bits}" if operation in ("and", "or", "xor") else dtype.name
            reduction = (operation, kind) if operation else None
            whole = np.flatnonzero(box.lengths == CHUNK)
            cut, byte = np.nonzero(np.arange(0, CHUNK, dtype.bytes) < (box.lengths % CHUNK)[:, None])
            for chunks, offsets, size in ((whole, 0, CHUNK), (cut, byte * dtype.bytes, dtype.bytes)):
                if chunks.size:
                    data = read_for_group(m, box.ids[chunks], shared[chunks] + offsets, size)
                    write_out(m, box.ids[chunks], box.addresses[chunks] + offsets, data, reduction)

    d.emit(run)


def _copy(d: Decoder) -> None:
    spaces = SPACES[d.need(SPACES)], SPACES[d.need(SPACES)]
    if spaces == ("global", "shared"):
        _store(d)
    elif spaces in (("shared", "global"), ("cluster", "global")) and "reduce" not in d.opcode:
        _load(d)
    else:
        d.unsupported("it has no such copy between these spaces")


def _prefetch(d: Decoder) -> None:
    d.ignore(("L2", "global"))
    boxes = _boxes(d, without_hints(d, 1)[0])

    def check(m: Machine, t: Threads) -> None:
        list(boxes(m, t))

    d.emit(check)


DECODERS = {
    "cp.async.bulk.tensor": _copy,
    "cp.reduce.async.bulk.tensor": _copy,
    "cp.async.bulk.prefetch.tensor": _prefetch,
}
