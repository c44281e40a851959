"""Turns lines such as "shl.b{32,64} _ count" into programs that run each form on many operands.

A line is an opcode, with alternatives in braces, and then what to give each operand: an immediate, a kind
from `operands.py`, or `_` for any value of its type (the default). Those of `mma` stand for A, B and C.
"""

import re
from dataclasses import dataclass
from functools import cache, cached_property, partial

import ml_dtypes
import numpy as np

import ptxgen
from ptxgen.sim.alu import find
from ptxgen.sim.alu.form import BITS, lane_type, raw
from ptxgen.sim.alu.rounding import FORMATS
from tests.differential.case import Case
from tests.differential.operands import THREADS, operand

_SAMPLE = np.r_[:128, 128:THREADS:15]
"""The threads whose approximate answers are kept, since the record holds those in full."""

_PROGRAM = """.version 8.4
.target sm_90
.address_size 64
.visible .entry forms(.param .u64 operands, .param .u64 results)
{{
.reg .pred %p<16>;
.reg .b16 %h<16>;
.reg .b32 %r<16>, %thread, %flag;
.reg .b64 %d<24>, %in, %out;
mov.u32 %thread, %ctaid.x;
mov.u32 %flag, %tid.x;
mad.lo.u32 %thread, %thread, 256, %flag;
ld.param.u64 %in, [operands];
ld.param.u64 %out, [results];
cvta.to.global.u64 %in, %in;
cvta.to.global.u64 %out, %out;
mad.wide.u32 %in, %thread, 8, %in;
mad.wide.u32 %out, %thread, 8, %out;
{body}
ret;
}}
"""
_ROW_BYTES = 8 * THREADS
_operand = cache(operand)


def expand(pattern):
    choice = re.search(r"\{([^{}]*)\}", pattern)
    if choice is None:
        return [pattern]
    before, after = pattern[: choice.start()], pattern[choice.end() :]
    return list(
        dict.fromkeys(line for option in choice[1].split(",") for line in expand(before + option + after))
    )


@dataclass(frozen=True)
class Instruction:
    line: str
    bound: tuple[float, float] | None = None
    """The relative and the absolute error allowed, if the answer need not be bit-equal."""

    @cached_property
    def opcode(self):
        return self.line.split()[0]

    @cached_property
    def operation(self):
        return find(self.opcode)

    @cached_property
    def results(self):
        scalar_half = re.fullmatch(r"setp.*f16", self.opcode)  # These have no second predicate.
        return self.operation.results[: 1 if scalar_half else None]

    @cached_property
    def _matrices(self):
        """For mma, the element type and the number of registers of A, B and C."""
        if not self.opcode.startswith("mma"):
            return None
        rows = int(re.search(r"\.m(\d+)n", self.opcode)[1])
        c = len(self.results)
        b = (len(self.operation.operands) - c) * 8 // (rows + 8)
        return list(zip(self.opcode.split(".")[-3:], (b * rows // 8, b, c), strict=True))

    @cached_property
    def sources(self):
        """For each operand, an immediate or the arguments of `operand`."""
        types, given = self.operation.operands, self.line.split()[1:]
        kinds, elements = given + ["_"] * (len(types) - len(given)), types
        if self._matrices:
            kinds = [
                kind for kind, (_, count) in zip(kinds, self._matrices, strict=False) for _ in range(count)
            ]
            elements = [element for element, count in self._matrices for _ in range(count)]
        return [
            int(kind, 0) if kind[0].isdigit() else (kind, element, position, len(types), BITS[type])
            for position, (kind, element, type) in enumerate(zip(kinds, elements, types, strict=True))
        ]

    def operands(self):
        return [
            raw(type).type(source) if isinstance(source, int) else _operand(*source)
            for source, type in zip(self.sources, self.operation.operands, strict=True)
        ]

    def text(self, results, operands):
        if not self._matrices:
            return f"{self.opcode} {', '.join(['|'.join(results), *operands])};"
        rest = iter(operands)
        vectors = [results] + [[next(rest) for _ in range(count)] for _, count in self._matrices]
        return f"{self.opcode} {', '.join('{' + ', '.join(vector) + '}' for vector in vectors)};"

    def answer(self, results):
        """The result registers as one array. The ISA leaves the payload of an f64 NaN open."""
        type = self._matrices[2][0] if self._matrices else self.results[0]
        bits = np.stack([np.broadcast_to(result, THREADS) for result in results], axis=1)
        if type == "f64" and not self.opcode.startswith(("selp", "slct", "copysign")):
            bits = np.where(np.isnan(bits.view(np.float64)), np.uint64(FORMATS[type].nan), bits)
        if self.bound is None:
            return bits
        return bits[slice(64) if self._matrices else _SAMPLE].view(FORMATS[lane_type(type)].numpy)

    def close(self, ours, theirs):
        """Whether the GPU's answers are within the bound, plus half an ulp for the simulator's rounding."""
        relative, absolute = self.bound
        with np.errstate(all="ignore"):
            unit = np.abs(np.spacing(ours).astype(np.float64))
            magnitude = np.maximum(np.abs(ours), ml_dtypes.finfo(ours.dtype).tiny).astype(np.float64)
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            allowed = np.maximum(relative * magnitude, absolute) + np.nan_to_num(unit, posinf=0) / 2
            near = np.abs(ours - theirs) <= allowed
        return near & np.isfinite(ours) | (ours == theirs) | np.isnan(ours) & np.isnan(theirs)


def _register(type, number):
    return f"%{ {1: 'p', 8: 'h', 16: 'h', 32: 'r', 64: 'd'}[BITS[type]] }{number}"


def _load(type, register, row):
    address = f"[%in+{row * _ROW_BYTES}]"
    if type == "pred":
        return f"ld.global.b32 %flag, {address};\nsetp.ne.b32 {register}, %flag, 0;"
    return f"ld.global.b{BITS[type]} {register}, {address};"


def _store(type, register, row):
    address = f"[%out+{row * _ROW_BYTES}]"
    if type == "pred":
        return f"selp.b32 %flag, 1, 0, {register};\nst.global.b32 {address}, %flag;"
    return f"st.global.b{BITS[type]} {address}, {register};"


def _program(instructions):
    """The text, and the operand that belongs in each row of its input. Every register has a 64-bit slot."""
    lines, rows, stored = [], {}, 0
    for instruction in instructions:
        results = [_register(type, number) for number, type in enumerate(instruction.results)]
        operands = []
        for type, source in zip(instruction.operation.operands, instruction.sources, strict=True):
            if isinstance(source, int):
                operands.append(hex(source))
                continue
            operands.append(_register(type, len(results) + len(operands)))
            lines.append(_load(type, operands[-1], rows.setdefault(source, len(rows))))
        lines.append(instruction.text(results, operands))
        for type, register in zip(instruction.results, results, strict=True):
            lines.append(_store(type, register, stored))
            stored += 1
    return _PROGRAM.format(body="\n".join(lines)), list(rows)


def _run(instructions, ptx, sources, device):
    operands = np.array([_operand(*source) for source in sources], np.uint64)
    results = np.zeros((sum(len(instruction.results) for instruction in instructions), THREADS), np.uint64)
    ptxgen.launch(ptx, "forms", grid=(THREADS // 256,), block=(256,), args=[operands, results], device=device)
    rows = iter(results)
    return {
        instruction.line: instruction.answer([next(rows).astype(raw(type)) for type in instruction.results])
        for instruction in instructions
    }


def case(name, instructions):
    ptx, sources = _program(instructions)
    close = {instruction.line: instruction.close for instruction in instructions if instruction.bound}
    return Case(name, ptx, partial(_run, instructions, ptx, sources), close)
