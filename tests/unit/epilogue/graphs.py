"""Seeded random epilogues, for every kernel that takes one."""

import random

from ptxgen import epilogue as ep
from ptxgen.epilogue.functions import ACTIVATIONS

_INPUTS = {
    "scale": "Scalar",
    "shift": "DeviceScalar",
    "gain": "PerRow",
    "bias": "PerColumn",
    "skip": "Tensor",
}
_AFTER_GATING = {"late_gain": "PerRow", "late_bias": "PerColumn", "late_skip": "Tensor"}
_UNARY = [
    *(f"{name}({{}})" for name in ACTIVATIONS),
    *(f"{{0}} * derivative({name}({{0}}))" for name in ("silu", "gelu", "gelu_erf", "squared_relu")),
    *(
        "-{}",
        "abs({}) - 0.25",
        "clamp({}, -1.5, 2)",
        "sqrt(abs({}) + 1)",
        "rsqrt({} ** 2 + 1)",
        "exp(tanh({}))",
    ),
]
_BINARY = [
    *("{} + {}", "{} - 0.5 * {}", "{} * {}", "{} / (abs({}) + 1)", "maximum({}, {})", "minimum({}, {})"),
    *("select(({0} > {1}) & ~({0} == 9), {0}, {1})", "scaled({1}, {0})"),
]
_REDUCTIONS = ["sum", "amax", "amin", "logsumexp", "mean", "variance"]


def random_epilogue(seed, gated=None, reductions=True, axes=(0, 1)):
    """Every step is continuous, so that a small error in the accumulator stays small."""
    rng, statements, values = random.Random(seed), [], ["acc"]

    def step(expression):
        values.append(f"v{len(statements)}")
        statements.append(f"{values[-1]} = {expression}")

    def chain(inputs):
        start = len(values) - 1
        for name in rng.sample(sorted(inputs), rng.randint(1, 3)):
            dtype = "" if inputs[name] == "Scalar" else rng.choice(["", "[f32]", "[f16]", "[bf16]"])
            statements.append(f"{name}: {inputs[name]}{dtype}")
            step(rng.choice(_BINARY).format(values[-1], name))
            step(rng.choice(_UNARY).format(values[-1]))
            step(f"{values[-1]} + 0.3 * {rng.choice(values[start:-1])}")

    chain(_INPUTS)
    if rng.random() < 0.3 if gated is None else gated:
        step(f"{rng.choice(['swiglu', 'geglu'])}({values[-1]}) + even(acc)")
        chain(_AFTER_GATING)
    outputs = {"y": values[-1]}
    if rng.random() < 0.5:
        form = rng.choice(["cast({}, f32)", "cast({}, f16)", "cast({}, bf16)", "add_into({})"])
        outputs["second"] = form.format(f"{rng.choice(values)} + 1")  # so that no row underflows f16
    for i in range(rng.randint(0, 2) * reductions):
        outputs[f"r{i}"] = f"{rng.choice(_REDUCTIONS)}({rng.choice(values)} + 3, axis={rng.choice(axes)})"
    return ep.Epilogue("; ".join([*statements, f"dict({', '.join(f'{k}={v}' for k, v in outputs.items())})"]))
