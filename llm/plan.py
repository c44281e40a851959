"""Which kernel runs on which tensors, in what order. A plan is data, and touches no device."""

import functools
import json
from typing import Any

import ptxgen
from ptxgen import TARGETS, Request, UsageError
from ptxgen.llm.layers import Layers
from ptxgen.llm.model import Model
from ptxgen.llm.trace import PlanStep

CHUNK = 512


class Plan:
    """`prefill` adds up to `chunk` tokens to the KV cache. `decode` adds one, and samples the next.

    `context` is the most tokens that it must serve, by default the model's own. `activations` is the type of
    prefill's: "bf16" is faster than "f32", and many times so with plain weights or the delta rule.
    """

    def __init__(
        self,
        model: Model,
        target: str = "sm_80",
        chunk: int = CHUNK,
        context: int | None = None,
        activations: str = "f32",
    ) -> None:
        self.model, self.target, self.chunk, self.activations = model, target, chunk, activations
        self.context = model.context if context is None else context
        if not 1 <= self.context <= model.context:
            raise UsageError(f"this model's context holds 1 to {model.context} tokens, not {context}.")
        if chunk < 1:
            raise UsageError(f"a chunk has at least one token, not {chunk}.")
        if activations not in ("f32", "bf16"):
            raise UsageError(f"activations are f32 or bf16, not {activations!r:.40}.")
        trace = Layers(model, self.context, chunk, activations)
        trace.begin(is_decode=False)
        model.forward(trace)
        # Prefill only fills the KV cache, so the rest of the last layer is not needed.
        self.prefill = trace.steps[: trace.kept_steps]
        trace.begin(is_decode=True)
        model.forward(trace)
        self.decode = trace.steps
        self._kernels = {step.kernel: trace.kernels[step.kernel] for step in self.prefill + self.decode}
        self.buffers, self.constants = trace.buffers, trace.constants
        """The arrays to allocate, and those that the steps read and that are not in the model's file."""
        self.views = {name: view for view, name in trace.views.items()}
        self.states = sorted(trace.states)
        """The buffers that must hold zeros when a sequence starts."""
        self.rewind = trace.rewind
        """How many of its last tokens a sequence can drop and still go on."""

    @functools.cached_property
    def kernels(self) -> dict[str, Request]:
        """A GEMM's default configuration keeps its launch arguments fixed. With bf16 it takes the fastest."""
        requests = {}
        for id, (name, options) in self._kernels.items():
            variant = ptxgen.find_variant(name)
            if self.activations != "f32" and name.endswith("Gemm") and variant.family.configurations:
                parameters = variant.parameters(variant.read_options(options))
                options = options | {
                    "config": variant.family.configurations(parameters, TARGETS[self.target])[0]
                }
            requests[id] = Request(variant, options, self.target, id)
        return requests

    @property
    def cache_bytes(self) -> int:
        """Of all that the layers keep from token to token."""
        kept = (b for name, b in self.buffers.items() if name.startswith("blk."))
        return sum(buffer.nbytes(self.chunk, self.context) for buffer in kept)

    @property
    def token_bytes(self) -> int:
        """What a token of a chunk takes: its rows of the buffers, and of the f16 x that GEMMs share."""
        gemms = [
            o for id, (_, o) in self._kernels.items() if id.startswith("gemm") and "transpose_b" not in o
        ]
        narrowed = (o["k"] * (self.chunk if o.get("routing") == "indexed" else o["m"]) for o in gemms)
        buffers = (b.nbytes(1, 0) for b in self.buffers.values() if b.shape[0] == "rows")
        return 2 * max(narrowed, default=0) // self.chunk + sum(buffers)

    def to_json(self) -> str:
        """It has the lowest version that can hold it, so that as many programs as possible can read it."""

        def phase(steps: list[PlanStep], rows: int) -> dict[str, Any]:
            return {"most_rows": rows, "steps": [vars(step) for step in steps]}

        document = {
            "generator": "ptxgen",
            "version": 1,
            "most_context": self.context,
            "tensors": {n: {"format": t.format, "shape": t.shape} for n, t in self.model.tensors.items()},
            "buffers": {name: {"type": b.dtype, "shape": b.shape} for name, b in self.buffers.items()},
            "prefill": phase(self.prefill, self.chunk),
            "decode": phase(self.decode, 1),
        }
        constants, tables = (
            {n: a.tolist() for n, a in self.constants.items() if a.dtype.kind == kind} for kind in "fi"
        )
        views = {
            name: {"of": v.of, "shape": v.whole if v.reshaped else None, "cut": v.cut, "swapped": v.swapped}
            for name, v in self.views.items()
        }
        for version, more in (
            (2, {"constants": constants}),
            (3, {"tables": tables, "views": views, "states": self.states}),
        ):
            if any(more.values()):
                document |= {"version": version, **more}
        return json.dumps(document, indent=1) + "\n"
