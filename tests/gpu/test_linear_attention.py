"""Linear attention at real models' sizes, over long sequences, and in graphs."""

import numpy as np
import pytest

import ptxgen
from ptxgen import ops
from tests.unit.linear_attention.layers import (
    CHUNKED_LIMITS,
    FORMS,
    assert_close,
    layer,
    recurrence,
    run_in_parts,
)

LONG = 32768


@pytest.mark.parametrize("decays", ["none", "slow", "bursts", "any"])
@pytest.mark.parametrize("form", FORMS)
def test_a_long_sequence_whole_and_in_parts(form, decays):
    arrays = layer(form, LONG, "bf16", decays, dims=(128, 64))
    y, state = recurrence(**arrays)
    wide = {name: arrays[name].astype(np.float32) for name in "qkv"}
    # Where q . k all but cancels, and the rest has decayed, f32 itself cannot give one token's y to 1e-4.
    for changes, cuts, limit, together in [
        ({}, [], CHUNKED_LIMITS["bf16"], 1),
        ({}, [1, 1000, 1001, 1004, 20001, LONG - 2, LONG - 1], CHUNKED_LIMITS["bf16"], 1),
        (wide, [LONG - 1], 1e-4, 2),
    ]:
        call = arrays | changes | {"state": arrays["state"].copy()}
        got = run_in_parts(call, cuts, "cuda")
        assert_close(got.reshape(LONG // together, -1), y.reshape(LONG // together, -1), limit)
        assert_close(call["state"][0], state, limit)


@pytest.mark.parametrize("target", ["native", "sm_80"])
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ("ChunkedGatedDeltaRule", {"tokens": 700, "batch_size": 3}),
        ("ChunkedGatedDeltaRule", {"tokens": 700, "batch_size": 9, "tile_v": 128, "dtype": "f16"}),
        ("ChunkedGatedDeltaRule", {"tokens": 500, "batch_size": 5, "tile_v": 128, "per_channel": True}),
        ("GatedDeltaRule", {"tokens": 40, "conv_width": 4, "a_log_dtype": "f32"}),
        ("GatedDeltaRule", {"tokens": 40, "conv_width": 4, "gate_activation": "silu"}),
        ("CausalConv1d", {"tokens": 700, "batch_size": 9, "offsets_dtype": "s32"}),
    ],
    ids=str,
)
def test_a_whole_layer(kernel, options, target):
    report = ptxgen.build(kernel, target=target, slots_dtype="s32", **options).verify("cuda")
    assert report, str(report)


def test_a_graph_follows_new_offsets_and_slots():
    arrays = layer("delta", 300, heads=(2, 4), dims=(128, 128), slots=3)
    there = {name: ptxgen.to_device(array) for name, array in arrays.items()}
    offsets, slots = ptxgen.to_device(np.array([0, 300, 300])), ptxgen.to_device(np.array([0, 1]))
    with ptxgen.capture() as graph:
        y = ops.gated_delta_rule(**there, offsets=offsets, slots=slots, normalize_qk=True)
    for new_offsets, new_slots in [([0, 100, 300], [2, 0]), ([0, 1, 130], [0, -1])]:
        indices = {"offsets": np.array(new_offsets), "slots": np.array(new_slots)}
        offsets.copy_from(indices["offsets"])
        slots.copy_from(indices["slots"])
        graph.replay()
        assert (y.numpy() == ops.gated_delta_rule(**arrays, **indices, normalize_qk=True)).all()
        assert (there["state"].numpy() == arrays["state"]).all()
