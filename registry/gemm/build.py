"""Putting a GEMM together: its arguments, a schedule, the main loop of the chosen engine, an epilogue."""

from collections.abc import Sequence
from typing import Any

from ptxgen.blocks.mma import largest_warp_atom
from ptxgen.ptx import Builder
from ptxgen.registry.gemm import cuda_cores, hopper, multistage
from ptxgen.registry.gemm.cost import pick
from ptxgen.registry.gemm.groups import Groups
from ptxgen.registry.gemm.operands import Operand, declare_operands
from ptxgen.registry.gemm.output import Output
from ptxgen.registry.gemm.problem import Gemm
from ptxgen.registry.gemm.scheduler import Schedule
from ptxgen.registry.gemm.space import check


def gemm(b: Builder, p: Gemm) -> None:
    config = p.config or pick(p, b.target)
    check(p, config, b.target)
    m = b.size("m", at_most=p.m)
    batch = b.size("batch", at_most=p.batch) if p.batch else None
    operands = declare_operands(b, p, m, batch)
    groups = Groups(b, p.groups, m, p.index_dtype) if p.groups else None
    schedule = Schedule(b, config, rows=m, columns=p.n, depth=p.k, batch=batch, groups=groups)
    frame = {
        "rows": m,
        "columns": p.n,
        "dtype": p.result,
        "align": p.align,
        "batch": batch,
        "groups": p.groups or None,
        "row_strides": p.strided,
    }
    _ENGINES[config.engine](b, p, schedule, operands, frame)


def _wgmma(
    b: Builder, p: Gemm, schedule: Schedule, operands: Sequence[Operand], frame: dict[str, Any]
) -> None:
    output = Output(b, schedule, p.tail, hopper.warp_rectangle(schedule.config), **frame)
    hopper.launch(b, schedule)
    b.comment(f"Configuration: {schedule.config}")
    hopper.WarpSpecialised(b, schedule, hopper.DenseLoop(b, schedule, operands, p), output).emit()
    output.tail.finish_reductions()


def _mma(b: Builder, p: Gemm, schedule: Schedule, operands: Sequence[Operand], frame: dict[str, Any]) -> None:
    c = schedule.config
    output = Output(b, schedule, p.tail, (c.part_m, c.part_n), **frame)
    b.launch(schedule.grid, c.summing_threads, resident_blocks=1)
    b.comment(f"Configuration: {c}")
    left, right = (multistage.DenseSource(b, c, operand, p.k) for operand in operands)
    roomier = max(left.tiles, right.tiles, key=lambda tiles: tiles.nbytes)
    output.stage_in(roomier.start, c.stages * roomier.nbytes)
    atom = largest_warp_atom(b.target, p.operand_name)
    multistage.emit(b, schedule, atom, left, right, output, in_runs=p.sums_in_runs)
    output.tail.finish_reductions()


def _fma(b: Builder, p: Gemm, schedule: Schedule, operands: Sequence[Operand], frame: dict[str, Any]) -> None:
    c = schedule.config
    tail = p.tail.declare(b, width=cuda_cores.run_width(c.part_n), **frame)
    b.launch(schedule.grid, c.summing_threads)
    b.comment(f"Configuration: {c}")
    cuda_cores.tiled(b, schedule, operands, p.k, tail)
    tail.finish_reductions()


_ENGINES = {"wgmma": _wgmma, "mma": _mma, "fma": _fma}
