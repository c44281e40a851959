"""The epilogues that have names."""

from ptxgen.epilogue.functions import ACTIVATIONS

_LINEAR = "alpha * acc + scaled(beta, residual)"
_CURVED = [name for name in ACTIVATIONS if name != "identity"]

READY_MADE = {
    "none": "acc",
    "identity": "acc",
    "bias": "acc + bias",
    "residual": "acc + residual",
    "bias_residual": "acc + bias + residual",
    "swiglu": "swiglu(acc)",
    "geglu": "geglu(acc)",
    "clamped_swiglu": "g = minimum(gate, 7); g * sigmoid(1.702 * g) * (clamp(up, -7, 7) + 1)",
    "linear": _LINEAR,
    "linear_clamp": f"low: Scalar; high: Scalar; clamp({_LINEAR}, low, high)",
    "linear_bias": f"{_LINEAR} + bias",
    "layer_norm_statistics": "dict(y=acc, mean=mean(acc, axis=1), variance=variance(acc, axis=1))",
    **{name: f"{name}(acc)" for name in _CURVED},
    **{f"bias_{name}": f"{name}(acc + bias)" for name in _CURVED},
    **{f"linear_bias_{name}": f"{name}({_LINEAR} + bias)" for name in _CURVED},
    **{
        f"{name}_backward": f"z: Tensor; h = {name}(z); dict(dz=acc * derivative(h), y=h)" for name in _CURVED
    },
}
