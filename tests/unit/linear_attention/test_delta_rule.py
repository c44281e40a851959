"""The gated delta rule against its recurrence in float64."""

import numpy as np
import pytest

import ptxgen
from ptxgen import UsageError, ops
from tests.unit.linear_attention.layers import (
    CHUNKED_LIMITS,
    DECAYS,
    FORMS,
    assert_close,
    layer,
    part,
    recurrence,
    run_in_parts,
)

slow = pytest.mark.slow


def check_in_parts(arrays, cuts, limit, device):
    y, state = recurrence(**arrays)
    assert_close(run_in_parts(arrays, cuts, device), y, limit)
    assert_close(arrays["state"][0], state, limit)


@pytest.mark.parametrize("form", FORMS)
def test_f32_is_exact_in_any_split(form, device):
    check_in_parts(layer(form, 9, "f32", dims=(20, 7)), [1, 2, 8], 1e-5, device)


@slow
@pytest.mark.parametrize("decays", DECAYS)
@pytest.mark.parametrize("form", FORMS)
def test_prefill_and_decode_in_turn_with_any_decays(form, decays, device):
    check_in_parts(layer(form, 60, "bf16", decays), [40, 41], CHUNKED_LIMITS["bf16"], device)


@slow
def test_one_key_repeated_without_decay(device):
    """This makes the powers of a chunk's triangle as large as they can be."""
    arrays = layer("delta", 64, "f16", "none")
    arrays["k"][:], arrays["beta"][:] = arrays["k"][0], 1
    check_in_parts(arrays, [], CHUNKED_LIMITS["f16"], device)


@pytest.mark.parametrize("dtype", ["f32", pytest.param("bf16", marks=slow)])
def test_packed_sequences_with_padding_and_slots_out_of_range(dtype, device):
    offsets, slots = np.array([2, 3, 3, 33, 38, 45, 47], np.int32), np.array([3, 1, 0, -1, 2, 1 << 32])
    arrays = layer("delta", 50, dtype, slots=4)
    for name in ("q", "k", "v", "g", "beta"):
        arrays[name][[0, 1, *range(33, 38), *range(45, 50)]] = np.nan
    expected, states = np.zeros(arrays["v"].shape), arrays["state"].astype(float)
    for first, end, slot in [(2, 3, 3), (3, 33, 0), (38, 45, 2)]:
        expected[first:end], states[slot] = recurrence(**part(arrays, first, end), slot=slot)
    y = ops.gated_delta_rule(**arrays, offsets=offsets, slots=slots, normalize_qk=True, device=device)
    assert_close(y, expected, CHUNKED_LIMITS.get(dtype, 1e-5))
    assert_close(arrays["state"], states, CHUNKED_LIMITS.get(dtype, 1e-5))
    assert (arrays["state"][1] == states[1]).all()


@slow
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_wild_offsets_stay_inside_the_buffers(dtype):
    arrays, offsets = layer("delta", 40, dtype, slots=4), np.array([1 << 40, -5, 30, 7, 1 << 31])
    assert ops.gated_delta_rule(**arrays, offsets=offsets, device="sim").shape == arrays["v"].shape


@pytest.mark.parametrize("form", ["delta", pytest.param("kda", marks=slow)])
def test_the_fused_decode_is_the_separate_ops(form, device):
    rng, slots, channels = np.random.default_rng(1), np.array([2, 7, 0]), 2 * 8 + 2 * 12
    arrays = layer(form, 3, "f32", dims=(8, 12), slots=3)
    shapes = [
        (3, channels),
        (channels, 4),
        (3, channels, 3),
        channels,
        2,
        arrays["g"].shape[1:],
        (3, 2, 12),
        12,
    ]
    x, weight, window, bias, a_log, dt_bias, gate, gamma = (
        rng.standard_normal(s, np.float32) for s in shapes
    )

    def heads(rows):
        return {"q": rows[:, None, :8], "k": rows[:, None, 8:16], "v": rows[:, 16:].reshape((3, 2, 12))}

    state, conv_state = arrays["state"].copy(), window.copy()
    convolved = heads(ops.causal_conv1d(x, weight, conv_state, bias, slots=slots, device=device))
    g = -np.exp(a_log).reshape(2, *[1] * (form == "kda")) * np.logaddexp(arrays["g"] + dt_bias, 0)
    beta = 1 / (1 + np.exp(-arrays["beta"]))
    y = ops.gated_delta_rule(*convolved.values(), g, beta, state, None, slots, True, device=device)
    expected = ops.rms_norm(y, gamma, 1e-6, gate=gate, device=device)

    fused = {
        "conv_weight": weight,
        "conv_state": window,
        "conv_bias": bias,
        "gate": gate,
        "norm_weight": gamma,
    }
    fused |= {"a_log": a_log, "dt_bias": dt_bias, "slots": slots, "normalize_qk": True, "device": device}
    assert_close(ops.gated_delta_rule(**arrays | heads(x), **fused), expected, 1e-5)
    assert_close(arrays["state"], state, 1e-5)
    assert (window == conv_state).all()


@slow
def test_views_of_one_projection_on_the_device_and_y_over_v(device):
    arrays = layer("delta", 20)
    y, _ = recurrence(**arrays)
    qkv = ptxgen.to_device(np.concatenate([arrays[name].reshape(20, 1, 32) for name in "qkv"], 1), device)
    state, values = ptxgen.to_device(arrays["state"], device), qkv.reshape((20, 6, 16))[:, 4:]
    gates = [ptxgen.to_device(x, device) for x in (arrays["g"], arrays["beta"])]
    offsets = ptxgen.to_device(np.array([0, 20]), device)
    out = ops.gated_delta_rule(
        qkv[:, :1], qkv[:, 1:2], values, *gates, state, offsets, None, True, out=values
    )
    assert out is values
    assert_close(qkv.numpy()[:, 2], y, CHUNKED_LIMITS["bf16"])


KDA, MAMBA = {"per_channel": True}, {"beta_dtype": "none"}
RAW_GATES = {"a_log_dtype": "bf16", "dt_bias_dtype": "f32", "g_dtype": "bf16"}


@slow
@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("sm_90a", {"tokens": 170, "batch_size": 1}),
        ("sm_90a", {"v_dim": 144, "tile_v": 128, "k_dim": 48, "normalize_qk": False, "scale": 2.0}),
        ("sm_90a", {"v_dim": 80, "k_dim": 96, "dtype": "f16", **KDA, **RAW_GATES}),
        ("sm_90a", {"k_dim": 256, "normalize_qk": False, **MAMBA}),
        ("sm_90a", {"k_heads": 3, "v_heads": 3, "batch_size": 40, "k_dim": 16}),
        ("sm_80", {"tokens": 170, "batch_size": 1, "dtype": "f16", **RAW_GATES}),
        ("sm_86", {"k_dim": 256, "v_dim": 80, "tokens": 40, **KDA}),
        ("sm_86", {"k_dim": 256, "v_dim": 16, "tokens": 40}),
        ("sm_80", {**KDA, **MAMBA}),
    ],
    ids=str,
)
def test_the_chunked_kernels(target, options, device):
    if device != "sim" and not ptxgen.TARGETS[target].runs_on(ptxgen.resolve_device(device).capability):
        pytest.skip(f"this GPU cannot run {target}")
    small = {"tokens": 70, "batch_size": 2, "k_heads": 1, "v_heads": 2, "k_dim": 32, "v_dim": 32}
    kernel = ptxgen.build("ChunkedGatedDeltaRule", target=target, slots_dtype="s32", **small | options)
    assert (report := kernel.verify(device)), str(report)


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"tile_v": 128, **RAW_GATES},
        {"k_dim": 1, "v_dim": 1, **MAMBA},
        {"k_dim": 250, "v_dim": 6, "conv_width": 2, "conv_state_dtype": "f32", **KDA},
        {"k_dim": 96, "v_dim": 192, "gate_activation": "sigmoid", "offsets_dtype": "s32", "dtype": "f16"},
        {"k_dim": 40, "v_dim": 255, "gate_activation": "silu", "norm_weight_dtype": "bf16"},
        {"v_heads": 1, "k_dim": 64, "v_dim": 32, "conv_width": 8, "conv_bias_dtype": "bf16"},
        {
            "k_heads": 2,
            "v_heads": 6,
            "v_dim": 72,
            "conv_width": 4,
            "slots_dtype": "s64",
            "normalize_qk": False,
        },
    ],
    ids=str,
)
def test_the_recurrent_kernels(options, device):
    kernel = ptxgen.build("GatedDeltaRule", **{"tokens": 2, "k_heads": 1, "v_heads": 2} | options)
    assert (report := kernel.verify(device)), str(report)


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": zeros(1, 2, 32, 16)}, "1 slot.*3 sequences. Without offsets"),
        ({"state": zeros(3, 2, 16, 32)}, r"state must have shape \(slots, 2, 32, 16\)"),
        ({"state": zeros(3, 2, 32, 16).astype(np.float16)}, "state must hold float32"),
        ({"g": None}, "g must be an array"),
        ({"g": zeros(3, 1)}, r"g must have shape \(3, 2\)"),
        ({"q": zeros(3, 3, 32), "k": zeros(3, 3, 32)}, "multiple of k_heads"),
        ({"slots": np.arange(2)}, r"slots must have shape \(3,\)"),
        ({"offsets": zeros(2)}, "offsets must hold int32 or int64"),
        ({"dt_bias": zeros(2)}, "without a_log"),
        ({"conv_weight": zeros(96, 4)}, "conv_state must be an array"),
        ({"gate": zeros(3, 2, 16), "offsets": np.array([0, 3])}, "only in decode"),
        ({"gate": zeros(3, 2, 16), "gate_activation": "none"}, "gate_activation must be"),
        ({"scale": 0.0}, "scale must be positive"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(UsageError, match=message):
        ops.gated_delta_rule(**layer("delta", 3, "f32", slots=3) | changes, device="sim")
