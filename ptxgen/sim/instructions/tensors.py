"""TMA's tensor copies: a box of a tensor moves between global and shared memory, as a tensor map says."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ptxgen.device import TENSOR_MAP_BYTES, TensorMap
from ptxgen.dtypes import Array
from ptxgen.sim import tensor_maps
from ptxgen.sim.context import Access
from ptxgen.sim.decoder import StepDecoder
from ptxgen.sim.instructions.copies import (
    CHUNK,
    COMPLETE_TX,
    AsyncStore,
    load_prefixes,
    read_for_group,
    write_out,
)
from ptxgen.sim.instructions.loads import ATOMIC_OPERATIONS, SPACES, without_hints
from ptxgen.sim.layout import RANK_SHIFT
from ptxgen.sim.machine import Machine
from ptxgen.sim.syntax import Address, Operand
from ptxgen.sim.threads import Threads

_RANKS = tuple(f"{axes}d" for axes in range(1, tensor_maps.MAX_AXES + 1))
_MAP_ALIGNMENT = 64
_BOX_ALIGNMENT = 128
_READ_MAP = Access("global", reads=True, async_proxy=True)


@dataclass(frozen=True)
class _TmaBoxes:
    """The boxes of the threads that use one tensor map, split into 16-byte chunks."""

    view: TensorMap
    positions: Array
    """The positions of those threads among all that run the instruction."""
    corners: Array
    owners: Array
    """The index of each chunk's box. The arrays below also have an element for each chunk."""
    ids: Array
    addresses: Array
    """Each chunk's address in global memory."""
    lengths: Array
    """How many of the chunk's bytes are inside the tensor."""

    @classmethod
    def at(cls, view: TensorMap, positions: Array, corners: Array, ids: Array) -> "_TmaBoxes":
        element, count = view.dtype.bytes, len(corners)
        starts = corners[:, :1] * element + np.arange(0, view.box[0] * element, CHUNK)
        lengths = np.minimum(view.dims[0] * element - starts, CHUNK)
        lengths *= (starts >= 0) & (lengths > 0)
        addresses = starts + view.address
        for axis, stride in enumerate(view.strides, start=1):
            indices = corners[:, axis, None, None] + np.arange(view.box[axis])[:, None]
            addresses = (indices * stride + addresses[:, None]).reshape(count, -1)
            lengths = (((indices >= 0) & (indices < view.dims[axis])) * lengths[:, None]).reshape(count, -1)
        owners = np.arange(count).repeat(addresses.shape[1])
        return cls(view, positions, corners, owners, ids.take(owners), addresses.ravel(), lengths.ravel())

    def in_shared(self, m: Machine, starts: Array) -> Array:
        """Each chunk's shared address, from that of each thread's box."""
        starts = starts.take(self.positions)
        if np.count_nonzero(starts % _BOX_ALIGNMENT):
            at = (starts % _BOX_ALIGNMENT).argmax()
            problem = f"a box in shared memory must start at a multiple of {_BOX_ALIGNMENT}."
            thread, offset = self.ids[self.owners == at][0], int(starts[at]) % (1 << RANK_SHIFT)
            raise m.memory.shared.finding("misaligned", problem, thread, offset)
        row_bytes, span = self.view.box[0] * self.view.dtype.bytes, self.view.swizzle
        # A swizzled row takes up the swizzle's whole span, even if it is shorter.
        rows = np.arange(math.prod(self.view.box[1:]))[:, None] * (span or row_bytes)
        return tensor_maps.swizzled(
            starts[:, None, None] + (rows + np.arange(0, row_bytes, CHUNK)), span
        ).ravel()


def _read_map(m: Machine, ids: Array, address: int, axes: int) -> TensorMap:
    if address % _MAP_ALIGNMENT:
        raise m.finding("misaligned", f"a tensor map must lie at a multiple of {_MAP_ALIGNMENT}.", ids[0])
    chunks = np.arange(address, address + TENSOR_MAP_BYTES, CHUNK)
    view = tensor_maps.decode(m.memory.load(_READ_MAP, ids[:1].repeat(len(chunks)), chunks, CHUNK).tobytes())
    if view is None or len(view.dims) != axes:
        raise m.finding("invalid", f"this address holds no tensor map of {axes} axes.", ids[0])
    return view


def _boxes(d: StepDecoder, operand: Operand) -> Callable[[Machine, Threads], Iterator[_TmaBoxes]]:
    d.flag("tile")
    axes, address = int(d.need(_RANKS)[0]), d.address(operand, "generic")
    if not isinstance(operand, Address) or len(operand.coordinates) != axes:
        d.malformed(f"{d.opcode} takes a tensor map and {axes} coordinates in brackets.")
    coordinates = [d.numbers(each, "s32") for each in operand.coordinates]

    def by_map(m: Machine, t: Threads) -> Iterator[_TmaBoxes]:
        map_addresses, all_corners = address(m, t), np.array([read(m, t) for read in coordinates]).T
        for map_address in sorted(set(map_addresses.tolist())):
            positions = np.flatnonzero(map_addresses == map_address)
            ids, corners = t.ids.take(positions), all_corners[positions]
            view = _read_map(m, ids, map_address, axes)
            problem = f"the innermost coordinate must stand for a multiple of {CHUNK} bytes."
            m.require(corners[:, 0] * view.dtype.bytes % CHUNK == 0, ids, "misaligned", problem)
            yield _TmaBoxes.at(view, positions, corners, ids)

    return by_map


def _load(d: StepDecoder) -> None:
    d.need_all(COMPLETE_TX)
    paired = d.take(("cta_group::1", "cta_group::2")) == "cta_group::2"
    dst, src, signal, *mask = without_hints(d, 3 + d.flag("multicast::cluster"))
    target, by_map, barrier = d.address(dst, "shared"), _boxes(d, src), d.address(signal, "shared")
    masks = d.numbers(mask[0], "u16") if mask else None

    def run(m: Machine, t: Threads) -> None:
        for boxes in by_map(m, t):
            data = load_prefixes(m, boxes.ids, boxes.addresses, CHUNK, boxes.lengths)
            addresses, pick = boxes.in_shared(m, target(m, t)), boxes.positions
            store = AsyncStore(t.ids[pick], barrier(m, t)[pick], boxes.owners, addresses, data, paired=paired)
            store.send(m, masks(m, t)[pick] if masks else None)

    d.emit(run)


def _store(d: StepDecoder) -> None:
    d.need_all("bulk_group")
    operation = d.need(ATOMIC_OPERATIONS) if "reduce" in d.opcode else None
    dst, src = without_hints(d, 2)
    by_map, source = _boxes(d, dst), d.address(src, "shared")

    def run(m: Machine, t: Threads) -> None:
        for boxes in by_map(m, t):
            problem = "a box that is stored cannot start at a negative coordinate."
            m.require(boxes.corners.min(axis=1) >= 0, t.ids[boxes.positions], "out-of-bounds", problem)
            dtype, shared = boxes.view.dtype, boxes.in_shared(m, source(m, t))
            kind = f"b{dtype.bits}" if operation in ("and", "or", "xor") else dtype.name
            reduction = (operation, kind) if operation else None
            whole = np.flatnonzero(boxes.lengths == CHUNK)
            partial, element = np.nonzero(np.arange(0, CHUNK, dtype.bytes) < (boxes.lengths % CHUNK)[:, None])
            for chunks, offsets, size in ((whole, 0, CHUNK), (partial, element * dtype.bytes, dtype.bytes)):
                if chunks.size:
                    data = read_for_group(m, boxes.ids[chunks], shared[chunks] + offsets, size)
                    write_out(m, boxes.ids[chunks], boxes.addresses[chunks] + offsets, data, reduction)

    d.emit(run)


def _copy(d: StepDecoder) -> None:
    spaces = SPACES[d.need(SPACES)], SPACES[d.need(SPACES)]
    if spaces == ("global", "shared"):
        _store(d)
    elif spaces in (("shared", "global"), ("cluster", "global")) and "reduce" not in d.opcode:
        _load(d)
    else:
        d.unsupported("it has no such copy between these spaces")


def _prefetch(d: StepDecoder) -> None:
    d.ignore(("L2", "global"))
    by_map = _boxes(d, without_hints(d, 1)[0])

    def check(m: Machine, t: Threads) -> None:
        list(by_map(m, t))

    d.emit(check)


DECODERS = {
    "cp.async.bulk.tensor": _copy,
    "cp.reduce.async.bulk.tensor": _copy,
    "cp.async.bulk.prefetch.tensor": _prefetch,
}
