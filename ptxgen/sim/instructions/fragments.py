"""`ldmatrix` and `stmatrix`: 8x8 matrices of 16-bit elements, between shared memory and a warp's lanes."""

from collections.abc import Callable

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.context import Access
from ptxgen.sim.decoder import StepDecoder
from ptxgen.sim.instructions import convergence
from ptxgen.sim.instructions.loads import gather, take_space
from ptxgen.sim.machine import Machine
from ptxgen.sim.syntax import Operand
from ptxgen.sim.threads import WARP, Threads

_ROW_BYTES = 16


def _form(d: StepDecoder) -> tuple[str, int, Callable[[Array], Array]]:
    """The state space, the number of matrices, and a function that transposes them if there is a `.trans`."""
    d.need_all("sync", "aligned", "m8n8", "b16")
    transposed = d.flag("trans")

    def oriented(matrices: Array) -> Array:
        return matrices.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2).ravel() if transposed else matrices

    return take_space(d), int(d.need(("x1", "x2", "x4"))[1]), oriented


def _rows(
    d: StepDecoder, location: Operand, space: str, count: int
) -> Callable[[Machine, Threads], tuple[Array, Array]]:
    """The ids and addresses of the lanes that supply row addresses: the first eight for each matrix."""
    address = d.address(location, space)

    def first_lanes(values: Array) -> Array:
        return values.reshape(-1, WARP)[:, : 8 * count].ravel()

    return lambda m, t: (first_lanes(t.ids), first_lanes(address(m, t)))


def _ldmatrix(d: StepDecoder) -> None:
    space, count, oriented = _form(d)
    target, location = d.operands(2)
    access, rows = Access(space, reads=True), _rows(d, location, space, count)
    results = [d.result(operand, "b32") for operand in d.vector(target, count)]

    def run(m: Machine, t: Threads) -> None:
        words = (
            oriented(m.memory.load(access, *rows(m, t), _ROW_BYTES)).view(np.uint32).reshape(-1, count, WARP)
        )
        for matrix, write in enumerate(results):
            write(m, t, words[:, matrix].ravel())

    d.emit(run, gate=convergence.all_lanes)


def _stmatrix(d: StepDecoder) -> None:
    space, count, oriented = _form(d)
    location, src = d.operands(2)
    access, rows = Access(space, writes=True), _rows(d, location, space, count)
    words = gather([d.source(operand, "b32") for operand in d.vector(src, count)], "b32")

    def run(m: Machine, t: Threads) -> None:
        m.memory.store(
            access, *rows(m, t), oriented(words(m, t).reshape(-1, WARP, count).swapaxes(1, 2).ravel())
        )

    d.emit(run, gate=convergence.all_lanes)


DECODERS = {"ldmatrix": _ldmatrix, "stmatrix": _stmatrix}
