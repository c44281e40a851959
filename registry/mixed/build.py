"""Putting a mixed-precision GEMM together, from the dense one's scheduler, pipelines and epilogue."""

from ptxgen.blocks.tiles import CHUNK_BYTES
from ptxgen.ptx import Builder
from ptxgen.registry.gemm import hopper
from ptxgen.registry.gemm.groups import Groups, MaskedGroups
from ptxgen.registry.gemm.output import Output
from ptxgen.registry.gemm.scheduler import Schedule
from ptxgen.registry.mixed.cost import pick
from ptxgen.registry.mixed.few_rows.loop import FewRows
from ptxgen.registry.mixed.hopper import MixedLoop
from ptxgen.registry.mixed.inputs import Inputs
from ptxgen.registry.mixed.multistage import Multistage
from ptxgen.registry.mixed.problem import MixedGemm, is_for_few_rows
from ptxgen.registry.mixed.space import check


def mixed_gemm(b: Builder, p: MixedGemm) -> None:
    config, layer = p.config or pick(p, b.target), p.layer
    check(p, config, b.target)
    c, m = config.schedule, b.size("m", at_most=p.m)
    inputs = Inputs(b, p, m)
    if is_for_few_rows(c):
        FewRows(b, p, c, inputs, m).emit()
        return
    groups = (MaskedGroups if p.is_masked else Groups)(b, layer.experts, m) if layer.experts else None
    schedule = Schedule(b, c, rows=m, columns=layer.n, depth=layer.k, groups=groups)
    rectangle = hopper.warp_rectangle(c) if c.engine == "wgmma" else (c.part_m, c.part_n)
    experts = {"batch" if p.is_masked else "groups": layer.experts or None}
    output = Output(
        b,
        schedule,
        p.tail,
        rectangle,
        rows=m,
        columns=layer.n,
        dtype=layer.result,
        align=CHUNK_BYTES,
        **experts,
    )
    if c.engine == "wgmma":
        hopper.launch(b, schedule)
        b.comment(f"Configuration: {config}")
        hopper.WarpSpecialised(b, schedule, MixedLoop(b, p, schedule, inputs), output).emit()
    else:
        b.launch(schedule.grid, c.summing_threads, resident_blocks=config.blocks)
        b.comment(f"Configuration: {config}")
        Multistage(b, p, c, inputs).emit(schedule, output)
    output.tail.finish_reductions()
