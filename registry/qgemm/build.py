"""Putting a quantised GEMM together: a launch that narrows x, and one that decodes and multiplies."""

from typing import Any

from ptxgen.blocks.mma import WARPGROUP
from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.formats import QuantizedFormat
from ptxgen.ptx import Builder
from ptxgen.registry.gemm.hopper import WarpSpecialised, warp_rectangle
from ptxgen.registry.gemm.output import Output
from ptxgen.registry.gemm.scheduler import Schedule
from ptxgen.registry.gemv.kernel import gemv
from ptxgen.registry.qgemm.activations import Activations
from ptxgen.registry.qgemm.hopper import DecodingLoop
from ptxgen.registry.qgemm.multistage import Multistage
from ptxgen.registry.qgemm.problem import QuantizedGemm
from ptxgen.registry.qgemm.space import check, pick, pieces_of_x
from ptxgen.registry.qgemm.weights import Weights


def on_tensor_cores(b: Builder, p: QuantizedGemm) -> None:
    if not isinstance(p.format, QuantizedFormat) and p.config is None and not p.experts:
        gemv(b, p.as_gemv)  # it uses plain weights as they are, beside x of any type
        return
    c = p.config or pick(p, b.target)
    check(p, c, b.target)
    rows = b.size("m", at_most=p.m)
    x, w = Activations(b, p, rows, c.tile_m), Weights(b, p, c.tile_n)
    schedule = Schedule(b, c, rows=rows, columns=p.columns, depth=p.k, groups=x.groups)
    rectangle = warp_rectangle(c) if c.engine == "wgmma" else (c.part_m, c.part_n)
    frame: dict[str, Any] = {"rows": rows, "columns": p.columns, "dtype": p.dtype, "align": VECTOR_BYTES}
    frame["row_strides"] = p.strided
    frame["batch" if p.is_masked else "groups"] = p.experts or None
    output = Output(b, schedule, p.epilogue, rectangle, **frame)

    x.launch_narrowing()
    b.launch(
        schedule.grid,
        c.summing_threads + WARPGROUP * (c.engine == "wgmma"),
        resident_blocks=1,
        name="multiply",
    )
    b.comment(f"Configuration: {c}")
    if c.engine == "wgmma":
        WarpSpecialised(b, schedule, DecodingLoop(b, c, x, w, pieces_of_x(p, c, b.target)), output).emit()
    else:
        Multistage(b, schedule, x, w, output).emit()
    output.tail.finish_reductions()
