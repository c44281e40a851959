"""The modules that stand in for transformers' norms, experts and embeddings."""

from typing import Any, Literal, NamedTuple

import torch

from ptxgen import UsageError

_OPS = torch.ops.ptxgen


class NormForm(NamedTuple):
    """x / √(mean(x²) + eps) · (weight + offset)"""

    eps: float
    offset: int
    promotes: bool
    """Whether a weight of a wider type than x widens the result."""


class GatedNormForm(NamedTuple):
    """x / √(mean(x²) + eps) · weight · activation(gate)"""

    eps: float
    activation: str


class ExpertsForm(NamedTuple):
    activation: str
    """An epilogue of `gate` and `up`, or of `acc` for experts with no gate."""
    rows: Literal["halves", "alternate", "ungated"]
    """Where the gate and the up lie in the first matrix."""
    is_transposed: bool

    @property
    def first(self) -> str:
        """transformers' name for the first matrix."""
        return "up_proj" if self.rows == "ungated" else "gate_up_proj"

    def split(self, fused: Any) -> tuple[Any, Any]:
        """`ops.moe`'s gate and up, as views of a matrix, a `Weight` or a bias with an axis of experts."""
        if fused is None or self.rows == "ungated":
            return fused, None
        if self.rows == "alternate":
            return fused[:, ::2], fused[:, 1::2]
        half = fused.shape[1] // 2
        return fused[:, :half], fused[:, half:]

    def matrices(self, experts: torch.nn.Module) -> list[tuple[Any, Any]]:
        """The weights `[experts, n, k]` and the bias of the gate, the up and the down, as views."""
        first, down = (getattr(experts, name) for name in (self.first, "down_proj"))
        first, down = (first.mT, down.mT) if self.is_transposed else (first, down)
        biases = self.split(getattr(experts, f"{self.first}_bias", None))
        return [
            *zip(self.split(first), biases, strict=True),
            (down, getattr(experts, "down_proj_bias", None)),
        ]


class FusedRmsNorm(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, weight: torch.nn.Parameter, form: NormForm) -> None:
        super().__init__()
        self.weight, self.form = weight, form

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        x, (eps, offset, promotes) = hidden_states, self.form
        refuse_training(self, x)
        # bf16 would lose most of a small weight's bits beside the 1.
        gamma = self.weight.float() + offset if offset else self.weight
        x = x.to(torch.promote_types(x.dtype, self.weight.dtype)) if promotes else x
        return _OPS.rms_norm(x, gamma, eps)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.form.eps}, offset={self.form.offset}"


class FusedGatedRmsNorm(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, weight: torch.nn.Parameter, form: GatedNormForm) -> None:
        super().__init__()
        self.weight, self.form = weight, form

    def forward(self, hidden_states: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        x, (eps, activation) = hidden_states, self.form
        refuse_training(self, x)
        if activation == "silu":
            return _OPS.gated_rms_norm(x, gate.to(x.dtype).expand_as(x), self.weight, eps)
        return _OPS.rms_norm(x, self.weight, eps) * gate.sigmoid().to(x.dtype)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.form.eps}, {self.form.activation}"


class FusedExperts(torch.nn.Module):  # type: ignore[misc]
    """Experts on our kernels. They keep the original's names and shapes, and so its `state_dict`."""

    def __init__(self, experts: torch.nn.Module, form: ExpertsForm) -> None:
        super().__init__()
        self.form = form
        for name, parameter in experts.named_parameters():
            if form.is_transposed and parameter.ndim == 3:  # the kernels want k contiguous
                parameter.data = parameter.data.mT.contiguous().mT
            self.register_parameter(name, parameter)

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return _moe(self, x, ids, weights, self.form.matrices(self))

    def extra_repr(self) -> str:
        return self.form.activation


class QuantizedExperts(torch.nn.Module):  # type: ignore[misc]
    """Each matrix is a `WeightModule`, and they may differ in format. Ungated experts have no `up`."""

    def __init__(self, form: ExpertsForm, gate: Any, down: Any, up: Any = None) -> None:
        super().__init__()
        self.form, self.gate, self.up, self.down = form, gate, up, down

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        matrices = [
            (None, None) if m is None else (m.as_weight(), m.bias) for m in (self.gate, self.up, self.down)
        ]
        return _moe(self, x, ids, weights, matrices)

    def extra_repr(self) -> str:
        return self.form.activation


class QuantizedEmbedding(torch.nn.Module):  # type: ignore[misc]
    """`table` is a `QuantizedLinear`, so that a tied head can be that very module, wherever it moves."""

    def __init__(self, table: Any, scale: torch.Tensor) -> None:
        super().__init__()
        self.table, self.is_scaled = table, bool(scale != 1)
        self.register_buffer("scale", scale, persistent=False)  # its type is the model's, and the result's

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        rows = _OPS.embedding(input_ids, self.table.as_weight(), out_dtype=self.scale.dtype)
        return rows * self.scale if self.is_scaled else rows


def _moe(module: torch.nn.Module, x: Any, ids: Any, weights: Any, matrices: list[tuple[Any, Any]]) -> Any:
    refuse_training(module, x)
    (gate, gate_bias), (up, up_bias), (down, down_bias) = matrices
    biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
    return _OPS.moe(x, ids, weights.float(), gate, up, down, activation=module.form.activation, **biases)


def refuse_training(module: torch.nn.Module, x: torch.Tensor) -> None:
    if (
        module.training
        and torch.is_grad_enabled()
        and any(t.requires_grad for t in (x, *module.parameters()))
    ):
        raise UsageError("ptxgen's modules have no backward pass: call model.eval().")
