"""Putting a matmul together: a configuration, the arguments, and the main loop that it names."""

from ptxgen.ptx import Builder, Pointer
from ptxgen.registry.matmul.config import main_loop
from ptxgen.registry.matmul.heuristics import pick
from ptxgen.registry.matmul.inputs import Inputs
from ptxgen.registry.matmul.problem import Matmul
from ptxgen.registry.matmul.rules import MAIN_LOOPS, check


def matmul(b: Builder, p: Matmul) -> None:
    c = p.config or pick(p, b.target)
    check(p, c, b.target)
    rows = p.rows.declare(b, p.m)
    x = p.x.declare(b, rows)
    w: dict[str, Pointer] = {}
    for argument in p.argument_order:
        if argument == "w":
            w = p.w.declare(b, rows.matrices, p.constant_weights)
        elif argument == "indices":
            rows.declare_indices()
        else:
            rows.declare_groups(p.w.n)
            workspaces = p.w.declare_workspaces(b, rows, c)
    MAIN_LOOPS[main_loop(c)].emit(b, p, c, Inputs(rows, x, w, workspaces))
