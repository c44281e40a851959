"""The layers that are products with weights. Each is written once, and fuses what its pass allows.

Decode runs on GEMVs, which apply the norm themselves. Under PDL they read their weights while earlier
kernels run. Prefill runs on GEMMs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ptxgen import UsageError
from ptxgen.llm.trace import Ref, Trace

SWIGLU, GEGLU = "silu({gate}) * {up}", "gelu({gate}) * {up}"

_PLAIN = ("f32", "f16", "bf16")


class Matrix(NamedTuple):
    role: str
    """For the names of its kernels."""
    w: Ref
    bias: Ref | None = None

    @property
    def term(self) -> str:
        """Its result, in an epilogue."""
        return "(acc + bias)" if self.bias else "acc"


@dataclass
class Normed:
    """RMSNorm of x, put off until it is known whether a product can apply it. x must not change till then."""

    x: Ref
    gamma: Ref
    made: dict[str, Ref] = field(default_factory=dict)
    """The results so far, by type."""

    def size(self) -> int:
        return self.x.size()


class Products(Trace):
    def matrix(self, name: str, *shape: int) -> Matrix:
        bias = self.floats(f"{name}.bias", *shape[:-1]) if self.has(f"{name}.bias") else None
        return Matrix(_role(name), self.tensor(f"{name}.weight", *shape), bias)

    def matrices(self, fused: str, *shape: int, **rows: int) -> list[Matrix]:
        """Those with these names and `rows`, or else the parts of one tensor. `shape` is the other axes."""
        *experts, k = shape
        if self.has(f"{next(iter(rows))}.weight") or not self.has(f"{fused}.weight"):
            return [self.matrix(name, *experts, n, k) for name, n in rows.items()]
        _, w, bias = self.matrix(fused, *experts, sum(rows.values()), k)
        biases = bias.split(*rows.values()) if bias else [None] * len(rows)
        return list(map(Matrix, map(_role, rows), w.split(*rows.values(), axis=-2), biases))

    def norm(self, x: Ref, name: str) -> Normed:
        return Normed(x, self.floats(f"{name}.weight", x.size()))

    def apply_norm(self, h: Normed, y: Ref, gate: Ref | None = None, residual: Ref | None = None) -> Ref:
        """y = the norm, times silu(gate) or plus the residual."""
        options = {"hidden_size": h.size(), "batch_size": self.rows, "epsilon": self.model.epsilon}
        more: dict[str, Any] = {"add_after": residual is not None, "strided": y.cut is not None}
        more |= {"dtype": h.x.dtype, "gamma_dtype": "f32"} if h.x.dtype != "f32" else {}
        more |= {"out_dtype": y.dtype} if y.dtype != h.x.dtype else {}
        arguments = {"x": h.x, "gamma": h.gamma, "gate": gate, "residual": residual, "y": y}
        variant = "GatedRmsNorm" if gate else "BatchedVectorizedRmsNorm"
        self.step("rms_norm", variant, arguments, **options, **{name: v for name, v in more.items() if v})
        return y

    def elementwise(self, role: str, formula: str, y: Ref, x: Ref, **more: Ref) -> Ref:
        epilogue, by_head = _epilogue(formula, more, y), len(y.whole) > 2
        options = {"n": y.size(), "dtype": x.dtype, "strided": by_head, "batched": by_head}
        self.step(role, "Elementwise", {"x": x, **more, "y": y}, epilogue=epilogue, **options)
        return y

    def type_for(self, w: Matrix, may_be_large: bool = False) -> str:
        """The type of x that suits these weights best. On tensor cores, plain ones need their own."""
        return w.w.dtype if self._takes_gemm(w) and not (may_be_large and w.w.dtype == "f16") else self.dtype

    def _takes_gemm(self, w: Matrix) -> bool:
        return self.dtype != "f32" and w.w.dtype in _PLAIN

    def operand(self, x: Ref | Normed, w: Matrix) -> Ref:
        dtype = self.type_for(w)
        if isinstance(x, Normed):
            if x.made and not self._takes_gemm(w):
                return next(iter(x.made.values()))
            if dtype not in x.made:
                x.made[dtype] = self.apply_norm(x, self.scratch("normed", x.size(), dtype=dtype))
            return x.made[dtype]
        if self._takes_gemm(w) and x.dtype != dtype:
            return self.elementwise("cast", "acc", self.scratch("cast", x.size(), dtype=dtype), x)
        return x

    def linear(
        self, x: Ref | Normed, w: Matrix, y: Ref | str, formula: str = "{}", dtype: str = "", **inputs: Ref
    ) -> Ref:
        """`formula` is an epilogue, in which {} is the product. `y` is the result, or its role."""
        y = self.scratch(y, w.w.size(-2), dtype=dtype) if isinstance(y, str) else y
        return self.product(x, [w], y, formula.format(w.term), {"bias": w.bias, **inputs})

    def add(self, x: Ref, h: Ref, w: Matrix) -> None:
        """x += h @ w.T"""
        self.linear(h, w, x, "{} + residual", residual=x)

    def qkv(self, h: Normed, *matrices: Matrix, roles: Sequence[str] = "qkv") -> list[Ref]:
        """Three products of one input, the last two of one width."""
        ys = [self.scratch(role, w.w.size(-2)) for role, w in zip(roles, matrices, strict=True)]
        biases, (q, k, v) = {w.bias is not None for w in matrices}, (w.w for w in matrices)
        if not self.is_decode or len(biases) > 1:
            return [self.linear(h, w, y) for w, y in zip(matrices, ys, strict=True)]
        arguments: dict[str, Ref | None] = {"x": h.x, "gamma": h.gamma}
        for name, w, y in zip("qkv", matrices, ys, strict=True):
            arguments |= {f"w_{name}": w.w, name: y, f"bias_{name}": w.bias}
        self.step(
            f"gemv-qkv-{q.dtype}-{k.dtype}-{v.dtype}", "QuantizedQkv", arguments,
            k=h.size(), n=q.size(-2), kv_dim=k.size(-2), format=q.dtype, k_format=k.dtype, v_format=v.dtype,
            epilogue="bias" if any(biases) else "none", constant_weights=True, norm=True,
            epsilon=self.model.epsilon,
        )  # fmt: skip
        return ys

    def product(
        self, x: Ref | Normed, ws: list[Matrix], y: Ref, formula: str, inputs: dict[str, Any], **routing: Any
    ) -> Ref:
        """One launch. Two matrices are a gate and an up. `routing` goes to `ExpertMatmul`."""
        w, role = ws[0].w, ws[0].role.replace("gate", "gate_up") if len(ws) > 1 else ws[0].role
        arrays = {name: value for name, value in routing.items() if isinstance(value, Ref)}
        options = {name: value for name, value in routing.items() if name not in arrays}
        if isinstance(x, Ref) and self._takes_gemm(ws[0]) and w.dtype == "f16" != x.dtype:
            x, scales = self._scaled_to_f16(x)
            formula, inputs = formula.replace("acc", "acc * gain_of_x"), inputs | {"gain_of_x": scales}
        options |= {"n": w.size(-2), "k": w.size(), "epilogue": _epilogue(formula, inputs, y)}
        if isinstance(x, Normed) and self.is_decode and not (x.made or routing):
            arrays, x = {"gamma": x.gamma}, x.x
            options |= {"norm": True, "epsilon": self.model.epsilon}
        x = self.operand(x, ws[0])
        arrays |= {"w_gate": w, "w_up": ws[1].w} if len(ws) > 1 else {"w": w}
        arrays, options["dtype"] = {"x": x, **arrays, **inputs, "y": y}, x.dtype
        if routing:
            variant, options = "ExpertMatmul", {"m": self.rows, **options, "scheme": w.dtype}
            options |= {"experts": w.size(0)} | ({"gate_up": "halves"} if len(ws) > 1 and w.cut else {})
            options |= {"matrix_bias": "f32"} if "matrix_bias" in arrays else {}
        elif self.is_decode:
            variant, options = "QuantizedGemv", options | {"format": w.dtype, "constant_weights": True}
        elif self._takes_gemm(ws[0]):
            variant, options = "Gemm", options | {"m": self.rows, "transpose_b": True}
            options["tf32"] = w.dtype == "f32"
            arrays = {{"x": "a", "w": "b", "y": "c"}.get(name, name): ref for name, ref in arrays.items()}
        else:
            variant, options = "QuantizedGemm", options | {"m": self.rows, "format": w.dtype}
        self.step(f"{'gemv' if self.is_decode else 'gemm'}-{role}-{w.dtype}", variant, arrays, **options)
        return y

    def _scaled_to_f16(self, x: Ref) -> tuple[Ref, Ref]:
        """Each row gets a power of two, so that none overflows."""
        *leading, k = map(int, x.whole[1:])
        codes, scales = (
            self.scratch("scaled", *leading, k, dtype="f16"),
            self.scratch("scales", *leading, 1, dtype="f32"),
        )
        self.step(
            "narrow", "Quantize", {"x": x, "codes": codes, "scales": scales}, k=k, to="f16", dtype=x.dtype
        )
        return codes, scales

    def gated(self, h: Normed, gate: Matrix, up: Matrix, y: Ref, activation: str, **routing: Any) -> Ref:
        """It takes two launches if the matrices' formats differ, and on the plain GEMM."""
        if gate.w.dtype == up.w.dtype and (routing or not self._takes_gemm(gate)):
            terms = {n: f"({n} + {n}_bias)" if w.bias else n for n, w in (("gate", gate), ("up", up))}
            biases = {"gate_bias": gate.bias, "up_bias": up.bias}
            return self.product(h, [gate, up], y, activation.format(**terms), biases, **routing)
        self.product(h, [up], y, up.term, {"bias": up.bias}, **routing)
        formula = activation.format(gate=gate.term, up="lifted")
        return self.product(h, [gate], y, formula, {"bias": gate.bias, "lifted": y}, **routing)

    def mlp(self, h: Normed, width: int, activation: str = SWIGLU, kind: str = "") -> tuple[Ref, Matrix]:
        """The hidden layer, and the matrix that projects it down."""
        gate, up = self.matrices(
            f"ffn_up{kind}", h.size(), **{f"ffn_gate{kind}": width, f"ffn_up{kind}": width}
        )
        down = self.matrix(f"ffn_down{kind}", h.size(), width)
        y = self.scratch("gated", width, dtype=self.type_for(down, may_be_large=True))
        return self.gated(h, gate, up, y, activation), down

    def route(self, h: Normed, bias: Ref | None = None, **options: Any) -> tuple[Ref, Ref]:
        """Each token's experts, and their weights. `options` are those of `TopKRouting`."""
        experts, top_k = self.keys.size("expert_count"), self.keys.size("expert_used_count")
        if top_k > experts:
            raise UsageError(f"the model's expert_used_count is {top_k}, with only {experts} experts.")
        router = self.matrix("ffn_gate_inp", experts, h.size())
        ids, weights = self.scratch("ids", top_k, dtype="s32"), self.scratch("weights", top_k, dtype="f32")
        arguments = {"bias": bias, "ids": ids, "weights": weights}
        options |= {"experts": experts, "top_k": top_k, "bias": bias is not None}
        options["scale"] = self.keys.real("expert_weights_scale", 0.0) or 1.0
        if self.is_decode and router.w.dtype in _PLAIN:
            normed = h.made["f32"] = self.scratch("normed", h.size())
            arguments |= {"x": h.x, "gamma": h.gamma, "w": router.w, "w_bias": router.bias, "normed": normed}
            options |= {"k": h.size(), "w_dtype": router.w.dtype, "w_bias": router.bias is not None}
            self.step("route", "LinearRouting", arguments, norm=True, epsilon=self.model.epsilon, **options)
        else:
            logits = self.linear(self.operand(h, router), router, "scores", dtype="f32")
            self.step("route", "TopKRouting", arguments | {"logits": logits}, **options)
        return ids, weights

    def add_experts(
        self, x: Ref, h: Normed, routed: tuple[Ref, Ref], width: int, activation: str = SWIGLU
    ) -> None:
        (ids, weights), experts, top_k = routed, self.keys.size("expert_count"), routed[0].size()
        gate, up = self.matrices(
            "ffn_gate_up_exps", experts, h.size(), ffn_gate_exps=width, ffn_up_exps=width
        )
        down = self.matrix("ffn_down_exps", experts, h.size(), width)
        if self.is_decode:
            routing: dict[str, Any] = {"ids": ids, "top_k": top_k}
            hidden = self.array("expert_hidden", "f32", experts, 1, width)
            self.gated(h, gate, up, hidden, activation, routing="chosen", **routing)
            routing |= {"weights": weights, "settled": True}
            bias = {"matrix_bias": down.bias} if down.bias else {}
            self.product(
                hidden, [down], x, "acc + residual", {"residual": x}, routing="summed", **routing, **bias
            )
            return
        offsets = self.array("expert_offsets", "s32", experts + 1)
        indices, places = (self.scratch(role, top_k, dtype="s32") for role in ("indices", "places"))
        sorting = {"ids": ids, "offsets": offsets, "indices": indices, "places": places}
        self.step("sort", "ExpertSort", sorting, experts=experts, top_k=top_k, warps=32)
        routing = {"offsets": offsets, "m": self.rows * top_k}
        hidden = self.scratch("sorted_hidden", top_k, width, dtype=self.type_for(down, may_be_large=True))
        self.gated(h, gate, up, hidden, activation, routing="indexed", indices=indices, **routing)
        results = self.scratch("sorted", top_k, h.size())
        self.product(hidden, [down], results, down.term, {"bias": down.bias}, routing="contiguous", **routing)
        arguments = {"x": results, "weights": weights, "places": places, "residual": x, "y": x}
        types = {"residual": "f32"} | ({"x_dtype": results.dtype} if results.dtype != "f32" else {})
        self.step("combine", "ExpertCombine", arguments, n=h.size(), top_k=top_k, **types)


def _role(name: str) -> str:
    return "kv" if name in ("attn_k", "attn_v") else name.removeprefix("attn_").removeprefix("ffn_")


def _epilogue(formula: str, inputs: dict[str, Any], y: Ref) -> str:
    kinds = {n: "PerColumn" if "bias" in n else "PerRow" if "gain" in n else "Tensor" for n in inputs}
    declared = [f"{name}: {kinds[name]}[{ref.dtype}]; " for name, ref in inputs.items() if ref]
    return f"{''.join(declared)}cast({formula}, {y.dtype})"
