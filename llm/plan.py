"""Which kernel runs on which tensors, in what order. A plan is data, and touches no device."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import ptxgen
from ptxgen import Request
from ptxgen.llm.gguf_file import Array
from ptxgen.llm.model import Model

VERSION, VERSION_WITH_CONSTANTS = 1, 2
CHUNK = 512

_RESIDUAL_F32 = "residual: Tensor[f32]; cast(acc + residual, f32)"
"""The epilogue of a GEMM with f16 inputs whose result is added to the f32 residual stream."""
_GATE = "lifted: Tensor; silu(acc) * lifted"
"""The gate projection's epilogue, where `lifted` is the up projection's output.

SwiGLU takes two launches like this when the gate and up weights have different formats.
"""


class PlanBuffer(NamedTuple):
    dtype: str
    shape: tuple[int | str, ...]
    """"rows" stands for the number of tokens in a chunk, and "context" for the KV cache's capacity."""
    constant: bool = False
    """Whether attention may read it before `griddepcontrol.wait`, while any earlier kernel may still run."""


@dataclass(frozen=True)
class PlanStep:
    kernel: str
    """A key of `Plan.kernels`."""
    arguments: dict[str, str]
    """Maps each of the kernel's buffers to the name of a model tensor, a plan buffer or a constant."""


class Plan:
    """`prefill` adds up to `chunk` tokens to the KV cache. `decode` adds one, and samples the next."""

    def __init__(self, model: Model, target: str = "sm_80", chunk: int = CHUNK) -> None:
        self.model, self.target, self.chunk = model, target, chunk
        self.kernels: dict[str, Request] = {}
        self.buffers = self._buffers()
        self.constants = self._constants()
        """The f32 arrays that the steps read and that are not in the model's file."""
        self.prefill = list(self._prefill())
        self.decode = list(self._decode())

    def to_json(self) -> str:
        def phase(steps: list[PlanStep], rows: int) -> dict[str, Any]:
            return {"most_rows": rows, "steps": [vars(step) for step in steps]}

        document = {
            "generator": "ptxgen",
            "version": VERSION,
            "most_context": self.model.context,
            "tensors": {
                name: {"format": t.format, "shape": t.shape} for name, t in self.model.tensors.items()
            },
            "buffers": {name: {"type": b.dtype, "shape": b.shape} for name, b in self.buffers.items()},
            "prefill": phase(self.prefill, self.chunk),
            "decode": phase(self.decode, 1),
        }
        if self.constants:  # other plans stay readable by programs that know only the first version
            constants = {name: array.tolist() for name, array in self.constants.items()}
            document |= {"version": VERSION_WITH_CONSTANTS, "constants": constants}
        return json.dumps(document, indent=1) + "\n"

    def _constants(self) -> dict[str, Array]:
        """Linear RoPE scaling divides every frequency, so it is merged into the per-frequency factors."""
        m = self.model
        if m.rope_scale == 1:
            return {}
        stored = m.tensors.get("rope_freqs.weight")
        factors = stored.data if stored else np.ones(m.head_dim // 2)
        return {"rope_factors": (factors * m.rope_scale).astype(np.float32)}

    def _buffers(self) -> dict[str, PlanBuffer]:
        m = self.model
        q, kv = m.heads * m.head_dim, m.kv_heads * m.head_dim
        # The residual stream, x, is f32 because it overflows f16 in real models.
        widths = {"x": m.hidden, "normed": m.hidden, "q": q, "k": kv, "v": kv, "gated": m.feed_forward}
        cache = PlanBuffer("f16", (1, m.kv_heads, "context", m.head_dim), constant=True)
        return {
            "tokens": PlanBuffer("s32", ("rows",)),
            "positions": PlanBuffer("s32", ("rows",)),
            "offsets": PlanBuffer("s32", (2,)),
            "length": PlanBuffer("s64", (1,), constant=True),
            "temperature": PlanBuffer("f32", (1,)),
            "top_k": PlanBuffer("s32", (1,)),
            "top_p": PlanBuffer("f32", (1,)),
            "seed": PlanBuffer("s64", (1,)),
            **{name: PlanBuffer("f32", ("rows", width)) for name, width in widths.items()},
            "q_f16": PlanBuffer("f16", ("rows", q)),
            "attended_f16": PlanBuffer("f16", ("rows", q)),
            "attended": PlanBuffer("f32", (1, q)),
            "logits": PlanBuffer("f32", (1, m.vocabulary)),
            **{f"blk.{i}.{name}": cache for i in range(m.layers) for name in ("k_cache", "v_cache")},
        }

    # Decode: five launches a layer. Under PDL, the GEMVs read their weights while earlier kernels run.

    def _decode(self) -> Iterator[PlanStep]:
        m = self.model
        yield self._embedding()
        for layer in self._layers():
            yield self._qkv(layer)
            yield self._decode_attention(layer)
            yield self._gemv("output", "residual", x="attended", w=layer["attn_output"], residual="x", y="x")
            gate, up, gamma = layer["ffn_gate"], layer["ffn_up"], layer["ffn_norm"]
            if self._format(gate) == self._format(up):
                yield self._gemv("gate_up", "swiglu", x="x", gamma=gamma, w_gate=gate, w_up=up, y="gated")
            else:
                yield self._gemv("up", "none", x="x", gamma=gamma, w=up, y="gated")
                yield self._gemv("gate", _GATE, x="x", gamma=gamma, w=gate, lifted="gated", y="gated")
            yield self._gemv("down", "residual", x="gated", w=layer["ffn_down"], residual="x", y="x")
        head = "output.weight" if "output.weight" in m.tensors else "token_embd.weight"
        yield self._gemv("logits", "none", x="x", gamma="output_norm.weight", w=head, y="logits")
        # Sample increments its RNG counter. The sequence length serves as that counter, so the position
        # advances with no extra launch.
        arguments = {name: name for name in ("logits", "temperature", "top_k", "top_p")}
        arguments |= {"random_seed": "seed", "counter": "length", "token": "tokens"}
        yield self._step("sample", "Sample", arguments, vocab_size=m.vocabulary)

    def _gemv(self, role: str, epilogue: str, **arguments: str) -> PlanStep:
        options = self._norm() if "gamma" in arguments else {}
        return self._weight_step(
            f"gemv-{role}", "QuantizedGemv", arguments, epilogue=epilogue, constant_weights=True, **options
        )

    def _qkv(self, layer: dict[str, str]) -> PlanStep:
        m = self.model
        arguments = {"x": "x", "gamma": layer["attn_norm"]}
        for name in "qkv":
            arguments |= {f"w_{name}": layer[f"attn_{name}"], name: name}
            if bias := layer.get(f"attn_{name}.bias"):
                arguments[f"bias_{name}"] = bias
        q, k, v = (self._format(arguments[f"w_{name}"]) for name in "qkv")
        return self._step(
            f"gemv-qkv-{q}-{k}-{v}", "QuantizedQkv", arguments,
            k=m.hidden, n=m.heads * m.head_dim, kv_dim=m.kv_heads * m.head_dim,
            format=q, k_format=k, v_format=v,
            epilogue="bias" if "bias_q" in arguments else "none", constant_weights=True, **self._norm(),
        )  # fmt: skip

    def _decode_attention(self, layer: dict[str, str]) -> PlanStep:
        arguments, options = self._rope_and_append(layer)
        return self._step(
            "decode_attention", "DecodeAttention", arguments | {"seq_len": "length", "y": "attended"},
            max_seq_len=self.model.context, append=True, constant_cache=True, int64="seq_len",
            **options, **self._score_scale(),
        )  # fmt: skip

    # Prefill.

    def _prefill(self) -> Iterator[PlanStep]:
        yield self._embedding()
        for index, layer in enumerate(self._layers(), 1):
            yield self._rms_norm(layer["attn_norm"])
            for name in "qkv":
                role, w = "q" if name == "q" else "kv", layer[f"attn_{name}"]
                if bias := layer.get(f"attn_{name}.bias"):
                    yield self._gemm(role, "bias", x="normed", w=w, bias=bias, y=name)
                else:
                    yield self._gemm(role, "none", x="normed", w=w, y=name)
            yield self._cache_write(layer)
            if index == self.model.layers:
                return  # prefill only fills the KV cache, so the rest of the last layer is not needed
            yield self._flash_attention(layer)
            w = layer["attn_output"]
            yield self._gemm("output", _RESIDUAL_F32, "f16", x="attended_f16", w=w, residual="x", y="x")
            yield self._rms_norm(layer["ffn_norm"])
            gate, up = layer["ffn_gate"], layer["ffn_up"]
            if self._format(gate) == self._format(up):
                yield self._gemm("gate_up", "swiglu", x="normed", w_gate=gate, w_up=up, y="gated")
            else:
                yield self._gemm("up", "none", x="normed", w=up, y="gated")
                yield self._gemm("gate", _GATE, x="normed", w=gate, lifted="gated", y="gated")
            yield self._gemm("down", "residual", x="gated", w=layer["ffn_down"], residual="x", y="x")

    def _gemm(self, role: str, epilogue: str, dtype: str = "f32", **arguments: str) -> PlanStep:
        options = {"m": self.chunk, "epilogue": epilogue, "dtype": dtype}
        return self._weight_step(f"gemm-{role}", "QuantizedGemm", arguments, **options)

    def _rms_norm(self, gamma: str) -> PlanStep:
        return self._step(
            "rms_norm", "BatchedVectorizedRmsNorm", {"x": "x", "gamma": gamma, "y": "normed"},
            hidden_size=self.model.hidden, batch_size=self.chunk, epsilon=self.model.epsilon,
        )  # fmt: skip

    def _cache_write(self, layer: dict[str, str]) -> PlanStep:
        arguments, options = self._rope_and_append(layer)
        arguments |= {"slots": "positions", "positions": "positions", "q_out": "q_f16"}
        return self._step(
            "cache_write",
            "CacheWrite",
            arguments,
            tokens=self.chunk,
            queries=True,
            q_out_dtype="f16",
            **options,
        )

    def _flash_attention(self, layer: dict[str, str]) -> PlanStep:
        arguments = {"q": "q_f16", "q_offsets": "offsets", "seq_len": "length", "y": "attended_f16"}
        return self._step(
            "flash_attention", "FlashAttention", arguments | _caches(layer),
            seq_len=self.chunk, layout="cache", causal=True, dtype="f16", int64="seq_len",
            **self._heads(), **self._score_scale(),
        )  # fmt: skip

    # Shared by prefill and decode.

    def _layers(self) -> list[dict[str, str]]:
        """Each layer's tensors and caches by their short names, such as "attn_q" and "attn_q.bias"."""
        layers: list[dict[str, str]] = [{} for _ in range(self.model.layers)]
        for name in (*self.model.tensors, *self.buffers):
            if name.startswith("blk."):
                _, index, short = name.split(".", 2)
                layers[int(index)][short.removesuffix(".weight")] = name
        return layers

    def _embedding(self) -> PlanStep:
        return self._weight_step(
            "embedding", "Embedding", {"ids": "tokens", "w": "token_embd.weight", "y": "x"}
        )

    def _rope_and_append(self, layer: dict[str, str]) -> tuple[dict[str, str], dict[str, Any]]:
        """The arguments and options for QK-norm, RoPE on q and k, and appending k and v to the KV cache."""
        m = self.model
        arguments = {"q": "q", "k": "k", "v": "v", **_caches(layer)}
        options = {**self._heads(), "dtype": "f32", "cache_dtype": "f16", "rope": m.rope, "theta": m.theta}
        factors = "rope_factors" if "rope_factors" in self.constants else "rope_freqs.weight"
        if factors in self.constants or factors in m.tensors:
            arguments["factors"] = factors
            options["rope_factors"] = True
        if "attn_q_norm" in layer:
            arguments |= {"q_gamma": layer["attn_q_norm"], "k_gamma": layer["attn_k_norm"]}
            options |= {"qk_norm": True, "epsilon": m.epsilon}
        return arguments, options

    def _heads(self) -> dict[str, Any]:
        m = self.model
        return {"head_dim": m.head_dim, "n_heads": m.heads, "n_kv_heads": m.kv_heads}

    def _score_scale(self) -> dict[str, Any]:
        """RoPE's attention factor multiplies both q and k, so its square scales the attention scores."""
        m = self.model
        return {"scale": m.rope_attn_factor**2 / math.sqrt(m.head_dim)} if m.rope_attn_factor != 1 else {}

    def _norm(self) -> dict[str, Any]:
        return {"norm": True, "epsilon": self.model.epsilon}

    def _format(self, name: str) -> str:
        return self.model.tensors[name].format

    def _weight_step(self, role: str, variant: str, arguments: dict[str, str], **options: Any) -> PlanStep:
        """A step whose sizes and format are those of its weights."""
        w = self.model.tensors[arguments.get("w") or arguments["w_gate"]]
        n, k = w.shape
        return self._step(f"{role}-{w.format}", variant, arguments, n=n, k=k, format=w.format, **options)

    def _step(self, id: str, variant: str, arguments: dict[str, str], **options: Any) -> PlanStep:
        self.kernels[id] = Request(ptxgen.find_variant(variant), options, self.target, id)
        return PlanStep(id, arguments)


def _caches(layer: dict[str, str]) -> dict[str, str]:
    return {"k_cache": layer["k_cache"], "v_cache": layer["v_cache"]}
