"""Ops on views whose rows lie along several strided axes, against the same ops on dense copies."""

import numpy as np
import pytest

import ptxgen
from ptxgen import UsageError, ops

GUARD = 77
HEADS = np.s_[:, :4]


def normal(*shape, dtype=np.float16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def on(device, *arrays):
    return [ptxgen.to_device(array, device) for array in arrays]


def assert_wrote(whole, view, expected):
    """The view holds the result, and everything around it is as it was."""
    wanted = np.full(whole.shape, GUARD, whole.dtype)
    wanted[view] = expected
    np.testing.assert_array_equal(whole.numpy(), wanted)


def test_the_norm_of_the_query_heads_of_a_fused_array(device):
    qkv, weight = normal(3, 8, 64, dtype=np.float32), normal(64, dtype=np.float32, seed=1)
    there, gamma = on(device, qkv, weight)
    q = qkv[HEADS].astype(float)
    expected = q * weight / np.sqrt(np.mean(q * q, -1, keepdims=True) + 1e-5)
    y = ops.rms_norm(there[HEADS], gamma).numpy()
    assert ptxgen.compare(y, expected, 1e-6).ok

    ops.rms_norm(there[HEADS], gamma, out=there[HEADS])
    qkv[HEADS] = y
    np.testing.assert_array_equal(there.numpy(), qkv)


@pytest.mark.parametrize("op", [ops.rms_norm, ops.layer_norm, ops.softmax])
@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((2, 3, 8, 64), np.s_[:, :, 4:6]),
        ((3, 5, 1100), np.s_[:, -2:]),
        ((3, 3, 3, 4, 13), np.s_[1:, :2, ::2, 1:, 1:8]),
    ],
)
def test_rows_in_and_out(op, shape, view, device):
    x = normal(*shape)
    there, out = on(device, x, np.full(shape, GUARD, x.dtype))
    op(there[view], out=out[view])
    assert_wrote(out, view, op(x[view].copy(), device=device))


def test_a_residual_that_is_broadcast_and_a_strided_sum(device):
    x, residual = normal(3, 4, 32), normal(4, 32, seed=1)
    total = np.full((3, 8, 32), GUARD, x.dtype)
    spread = np.broadcast_to(residual, x.shape)
    y, _ = ops.rms_norm(x, residual=spread, residual_out=total[HEADS], device=device)
    expected = ops.rms_norm(x, residual=spread.copy(), device=device)
    assert (y == expected.y).all() and (total[HEADS] == expected.residual_out).all()
    assert (total[:, 4:] == GUARD).all()


def test_a_transposed_array(device):
    x = normal(2, 3, 4, 16).transpose(0, 2, 1, 3)
    np.testing.assert_array_equal(ops.rms_norm(x, device=device), ops.rms_norm(x.copy(), device=device))


def test_tokens_from_the_last_positions(device):
    logits, view = normal(3, 5, 70, dtype=np.float32), np.s_[:, -2:]
    counter = np.arange(6).reshape(3, 2)
    there, counters = on(device, logits, counter)
    assert (ops.argmax(there[view]).numpy() == logits[view].argmax(-1)).all()
    drawn = ops.sample(there[view], seed=5, counter=counters).numpy()
    assert (drawn == ops.sample(logits[view].copy(), seed=5, counter=counter, device=device)).all()
    assert (counters.numpy() == counter).all() and counter[0, 0] == 1


def test_tokens_go_into_a_column(device):
    logits = normal(3, 70)
    there, tokens = on(device, logits, np.full((3, 4), GUARD))
    ops.argmax(there, out=tokens[:, 2])
    assert_wrote(tokens, np.s_[:, 2], logits.argmax(-1))


def test_swiglu_of_some_positions(device):
    both, gate, up = normal(3, 5, 80), np.s_[:, 1:4, :40], np.s_[:, 1:4, 40:]
    there, out = on(device, both, np.full(both.shape, GUARD, both.dtype))
    ops.swiglu(there[gate], there[up], out=out[up])
    assert_wrote(out, up, ops.swiglu(both[gate].copy(), both[up].copy(), device=device))


@pytest.mark.parametrize("tokens", [np.s_[:, -2:], np.s_[:, -1]])
def test_rope_of_some_positions(tokens, device):
    qkv, positions, view = normal(3, 5, 6, 32), np.arange(15).reshape(3, 5) * 7, (*tokens, np.s_[:4])
    there, device_positions, out = on(device, qkv, positions, np.full(qkv.shape, GUARD, qkv.dtype))
    ops.rope(there[view], device_positions[tokens], out=out[view])
    assert_wrote(out, view, ops.rope(qkv[view].copy(), positions[tokens].copy(), device=device))


def test_a_cache_write_of_some_positions(device):
    qkv, slots, tokens = normal(2, 4, 4, 32), np.arange(8).reshape(2, 4), np.s_[:, -2:]
    q, k, v = ((*tokens, heads) for heads in (np.s_[:2], np.s_[2:3], np.s_[3:]))
    caches = np.zeros((2, 1, 1, 16, 32), np.float16)
    there, device_positions, cached, out = on(
        device, qkv, slots, caches, np.full(qkv.shape, GUARD, qkv.dtype)
    )
    given = {"q": there[q], "positions": device_positions[tokens], "out": out[q]}
    ops.cache_write(there[k], there[v], cached[0], cached[1], device_positions[tokens], rope="neox", **given)

    dense = {"q": qkv[q].copy(), "positions": slots[tokens].copy(), "device": device}
    rotated = ops.cache_write(
        qkv[k].copy(), qkv[v].copy(), *caches, slots[tokens].copy(), rope="neox", **dense
    )
    assert_wrote(out, q, rotated)
    assert caches.any() and (cached.numpy() == caches).all()


@pytest.mark.parametrize(
    "view", [np.s_[:, :, :32], np.s_[:, :2, 3:35], np.s_[:, -1, 8:40], np.s_[0, 0, 1:33]]
)
def test_an_embedding_goes_into_part_of_an_array(view, device):
    table, ids = normal(10, 32), np.arange(6).reshape(2, 3)
    there, tokens, out = on(device, table, ids, np.full((2, 3, 48), GUARD, table.dtype))
    ops.embedding(tokens[view[:2]], there, out=out[view])
    assert_wrote(out, view, table[ids[view[:2]]])


def test_too_many_axes_are_refused():
    with pytest.raises(UsageError, match=r"5 axes .* takes 4"):
        ops.softmax(np.ones((3,) * 6, np.float32)[:2, :2, :2, :2, :2])


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("BatchedFusedResidualRmsNorm", {"hidden_size": 40, "row_axes": 2}),
        ("Softmax", {"dim": 40, "row_axes": 4}),
        ("BatchedArgMax", {"length": 40, "row_axes": 1}),
        ("Sample", {"vocab_size": 40, "batch_size": 3, "row_axes": 2}),
        ("BatchedRope", {"num_heads": 2, "head_dim": 16, "batch_size": 3, "row_axes": 3}),
        ("Embedding", {"k": 256, "n": 8, "row_axes": 2, "alignment": 4}),
        ("CacheWrite", {"head_dim": 16, "tokens": 3, "queries": True, "rope": "neox", "row_axes": 2}),
        ("Elementwise", {"n": 24, "batched": True, "epilogue": "dict(y=acc + bias, t=sum(acc, axis=0))"}),
    ],
)
def test_the_kernels_match_their_references(name, parameters, device):
    assert ptxgen.build(name, **parameters).verify(device=device)
