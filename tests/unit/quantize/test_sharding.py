"""Shards of a weight matrix are exactly its parts."""

import numpy as np
import pytest

import ptxgen
from ptxgen import ops, shard_columns, shard_range, shard_rows

Q4_K = ptxgen.FORMATS["q4_k"]
W = Q4_K.random(np.random.default_rng(0), 6, 512)


@pytest.mark.parametrize("format", ptxgen.FORMATS.values(), ids=str)
def test_shards_decode_to_the_parts_of_the_whole(format):
    k = 7 * format.block
    w = format.random(np.random.default_rng(0), 10, k)
    whole = format.decode(w)
    for rank in range(3):
        rows, columns = shard_rows(w, rank, 3, multiple_of=2), shard_columns(w, rank, 3, format.name)
        np.testing.assert_array_equal(format.decode(rows), whole[shard_range(10, rank, 3, 2)])
        np.testing.assert_array_equal(format.decode(columns), whole[:, shard_range(k, rank, 3, format.block)])
        assert all(part.flags.c_contiguous and not np.shares_memory(part, w) for part in (rows, columns))


@pytest.mark.parametrize(
    ("size", "ranks", "multiple_of"), [(14336, 8, 256), (11008, 4, 256), (5, 5, 1), (9, 1, 3)]
)
def test_the_ranges_cover_all_once_and_evenly(size, ranks, multiple_of):
    parts = [range(size)[shard_range(size, rank, ranks, multiple_of)] for rank in range(ranks)]
    assert [place for part in parts for place in part] == list(range(size))
    lengths = [len(part) for part in parts]
    assert max(lengths) - min(lengths) <= multiple_of and not any(n % multiple_of for n in lengths)


def test_the_products_of_column_shards_add_up(device):
    x = np.random.default_rng(1).standard_normal((2, 512), np.float32)
    total = sum(
        ops.linear(
            x[:, shard_range(512, r, 2, 256)], shard_columns(W, r, 2, "q4_k"), format="q4_k", device=device
        )
        for r in range(2)
    )
    assert ptxgen.compare(total, x.astype(np.float64) @ Q4_K.decode(W).T, 2e-3)


def test_floats_need_no_format():
    w = np.arange(8, dtype=np.float16).reshape(2, 4)
    assert shard_columns(w, 1, 2).tolist() == [[2, 3], [6, 7]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shard_columns(W, 0, 3, "q4_k"), "512 cannot be cut into 3 parts that are multiples of 256"),
        (lambda: shard_columns(W, 0, 2), "say how it is quantised"),
        (lambda: shard_columns(W, 0, 2, "q6_k"), "blocks of 210 bytes"),
        (lambda: shard_columns(W, 0, 2, "f16"), "must be float16"),
        (lambda: shard_rows(W, 2, 2), "no rank 2 among 2"),
        (lambda: shard_rows(W, "0", 2), "must be integers"),
        (lambda: shard_rows(W, 0, 2, multiple_of=4), "multiples of 4"),
        (lambda: shard_rows(W[0], 0, 2), "must be a matrix"),
    ],
)
def test_bad_cuts_are_refused(call, message):
    with pytest.raises(ptxgen.UsageError, match=message):
        call()
