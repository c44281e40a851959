"""A model's plan as C: the tables and steps that `model.h`, beside this file, loads and runs."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ptxgen.expr import Expr, Size
from ptxgen.registry.export.bound_plan import BoundPlan, BoundStep, ModelPlan
from ptxgen.registry.export.c_syntax import HeaderKernel, braces, c_size, c_string, c_type, sizing_scalars
from ptxgen.runtime.manifest import Buffer, ScalarArgument, Workspace
from ptxgen.runtime.manifest_reader import parse_manifest
from ptxgen.targets import TARGETS

_WORDS_PER_LINE = 8
_MAX_NAME = 80


def model_section(plan: ModelPlan, sources: Sequence[HeaderKernel]) -> Iterator[str]:
    """Write the model's part of the header. Names from the plan or the file go only into string literals."""
    kernels = {
        target: found
        for target in reversed(TARGETS)  # the best first
        if (found := {source.id: source for source in sources if source.manifest["target"] == target})
    }
    manifests = {
        target: {id: parse_manifest(source.manifest) for id, source in found.items()}
        for target, found in kernels.items()
    }
    bound = BoundPlan(plan, manifests)
    yield f"\n#define PTXGEN_MODEL_VOCABULARY {bound.vocabulary}"
    yield f"#define PTXGEN_MODEL_MAX_CONTEXT {bound.max_context}"
    yield from _weights(bound)
    targets = [_TargetCode(bound, target, found) for target, found in kernels.items()]
    for target in targets:
        yield from target.definitions()
    yield "\nstatic inline const ptxgen_plan *ptxgen_plan_get(void)\n{"
    yield "    static const ptxgen_plan_target targets[] = {"
    yield from (target.row() for target in targets)
    yield f"    }};\n    static const int32_t stop_tokens[] = {braces([*bound.stop, -1])};"
    yield "    static const ptxgen_plan plan = {"
    yield f"        {_label(bound.name)}, {c_string(' or '.join(kernels))},"
    yield f"        PTXGEN_MODEL_VOCABULARY, PTXGEN_MODEL_MAX_CONTEXT, {bound.chunk},"
    yield f"        {bound.file_bytes}, {bound.metadata_bytes}, {bound.metadata_crc:#010x}u,"
    yield f"        ptxgen_plan_weights, {len(bound.weights)}, targets, {len(targets)}, stop_tokens,"
    yield "    };\n    return &plan;\n}"


def _weights(plan: BoundPlan) -> Iterator[str]:
    rows = []
    for index, (name, weight) in enumerate(plan.weights.items()):
        if weight.offset is None:
            yield f"\nstatic const uint32_t ptxgen_plan_values_{index}[] = {{ /* the bits of f32s or s32s */"
            words = [f"{word:#010x}u," for word in weight.data.reshape(-1).view(np.uint32).tolist()]
            for start in range(0, len(words), _WORDS_PER_LINE):
                yield "    " + " ".join(words[start : start + _WORDS_PER_LINE])
            yield "};"
            fields = f"0, {weight.data.nbytes}, 0, ptxgen_plan_values_{index}"
        else:
            fields = f"{weight.offset}, {weight.data.nbytes}, {weight.crc:#010x}u, NULL"
        rows.append(f"    /* {index} */ {{{_label(name)}, {fields}}},")
    yield from ("\nstatic const ptxgen_plan_weight ptxgen_plan_weights[] = {", *rows, "};")


class _TargetCode:
    """The plan for one target. Each has its own, since a kernel's arguments may differ between them."""

    def __init__(self, plan: BoundPlan, target: str, sources: Mapping[str, HeaderKernel]) -> None:
        self._plan, self._target, self._sources = plan, TARGETS[target], sources
        self._prefix = f"ptxgen_plan_{target}"
        self._phases = {"prefill": plan.prefill[target], "decode": plan.decode[target]}
        self._steps = [step for steps in self._phases.values() for step in steps]
        self._manifests = {step.kernel: step.manifest for step in self._steps}
        self._members = {id: f"kernel_{index}" for index, id in enumerate(self._manifests)}
        self._arrays = {name: f"weights[{index}]" for index, name in enumerate(plan.weights)}
        self._arrays |= {name: f"buffers[{index}]" for index, name in enumerate(plan.buffers)}
        # All of a kernel's steps share its workspaces, since they run on one stream.
        workspaces = [(id, w) for id, m in self._manifests.items() for w in m.of_kind(Workspace).values()]
        self._workspaces = {key: index for index, key in enumerate(workspaces, len(plan.buffers))}

    def definitions(self) -> Iterator[str]:
        yield from self._kernels()
        yield from self._buffers()
        for phase, steps in self._phases.items():
            yield from self._phase(phase, steps)

    def row(self) -> str:
        target, prefix = self._target, self._prefix
        return (
            f"        {{{c_string(target.name)}, {target.sm}, {target.portable:d},\n"
            f"         {prefix}_kernels, {len(self._members)}, sizeof({prefix}),\n"
            f"         {prefix}_buffers, {len(self._plan.buffers) + len(self._workspaces)},\n"
            f"         {prefix}_sizes, {prefix}_prefill, {prefix}_decode}},"
        )

    def _kernels(self) -> Iterator[str]:
        prefix = self._prefix
        yield "\ntypedef struct {"
        yield from (f"    {self._sources[id].name} {member};" for id, member in self._members.items())
        yield f"}} {prefix};"
        for id, member in self._members.items():
            yield f"\nstatic inline CUresult {prefix}_load_{member}(void *kernels, const void *image)\n{{"
            yield f"    return {self._sources[id].name}_load(&(({prefix} *)kernels)->{member}, image);\n}}"
        yield f"\nstatic const ptxgen_plan_kernel {prefix}_kernels[] = {{"
        for id, member in self._members.items():
            source, cubin = self._sources[id], "NULL, 0, 0"
            if source.cubin:
                file = c_string(source.manifest["cubin"]["file"])
                cubin = f"{file}, {len(source.cubin)}, {zlib.crc32(source.cubin):#010x}u"
            yield f"    {{{c_string(id)}, {prefix}_load_{member},"
            yield f"     offsetof({prefix}, {member}.module), offsetof({prefix}, {member}.entries),"
            yield f"     {len(self._manifests[id].steps)}, {cubin}}},"
        yield "};"

    def _buffers(self) -> Iterator[str]:
        yield f"\nstatic const ptxgen_plan_buffer {self._prefix}_buffers[] = {{"
        for index, (name, buffer) in enumerate(self._plan.buffers.items()):
            state_bytes = buffer.bytes if name in self._plan.states else 0
            yield f"    /* {index} */ {{{_label(name)}, 0, {state_bytes}}},"
        for (id, workspace), index in self._workspaces.items():
            yield f"    /* {index} */ {{{_label(f'{workspace.name} of {id}')}, {workspace.zeroed:d}, 0}},"
        yield "};"
        sizes = [(index, c_size(buffer.bytes)) for index, buffer in enumerate(self._plan.buffers.values())]
        for step in self._steps:
            for workspace in step.manifest.of_kind(Workspace).values():
                scalars = (_scalar(step, scalar) for scalar in sizing_scalars(step.manifest, workspace))
                call = self._call(step, f"{workspace.name}_bytes", *scalars)
                sizes.append((self._workspaces[step.kernel, workspace], f"(int64_t){call}"))
        yield f"\nstatic inline void {self._prefix}_sizes("
        yield "    const void *kernels, int64_t rows_, int64_t context_, int64_t *bytes)"
        yield from self._opening()
        yield from (f"    bytes[{i}] = ptxgen_max(bytes[{i}], {size});" for i, size in dict.fromkeys(sizes))
        yield "}"

    def _phase(self, phase: str, steps: list[BoundStep]) -> Iterator[str]:
        yield f"\nstatic inline CUresult {self._prefix}_{phase}("
        yield "    const void *kernels, const CUdeviceptr *weights, const CUdeviceptr *buffers,"
        yield "    int64_t rows_, int64_t context_, CUstream stream)"
        yield from self._opening()
        for step in steps:
            yield f"    PTXGEN_TRY({self._call(step, 'launch', *self._arguments(step), 'stream')});"
        yield "    return CUDA_SUCCESS;\n}"

    def _opening(self) -> Iterator[str]:
        yield f"{{\n    const {self._prefix} *k = (const {self._prefix} *)kernels;"
        yield "    (void)k, (void)rows_, (void)context_;"

    def _call(self, step: BoundStep, function: str, *arguments: str) -> str:
        kernel = f"&k->{self._members[step.kernel]}"
        return f"{self._sources[step.kernel].name}_{function}({', '.join([kernel, *arguments])})"

    def _arguments(self, step: BoundStep) -> Iterator[str]:
        """Give a step's arguments in C. Tensor maps are left out, since `_launch` makes them itself."""
        for argument in step.manifest.arguments:
            match argument:
                case Buffer():
                    array = step.arrays[argument.name]
                    offset = f" + (CUdeviceptr){c_size(array.offset)}" if array.offset != 0 else ""
                    yield self._arrays[array.of] + offset
                case Workspace():
                    yield f"buffers[{self._workspaces[step.kernel, argument]}]"
                case ScalarArgument():
                    yield _scalar(step, argument)


def _scalar(step: BoundStep, scalar: ScalarArgument) -> str:
    value: Size | float = step.scalars[scalar.name]
    if isinstance(value, Expr):
        return f"({c_type(scalar.dtype)}){c_size(value)}"
    if not scalar.dtype.is_float:
        return str(int(value))
    if scalar.dtype.bits < 32:  # `_launch` takes its bits
        return hex(int.from_bytes(scalar.check(value), "little"))
    return f"({c_type(scalar.dtype)})" + (repr(value) if math.isfinite(value) else f'strtod("{value}", NULL)')


def _label(name: str) -> str:
    """A name for error messages, without the control characters that a terminal would act on."""
    return c_string("".join(c if c.isprintable() else "?" for c in name[:_MAX_NAME]))
