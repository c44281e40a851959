"""What the manual gives as a limit is reached, and one more is refused."""

import numpy as np
import pytest

import ptxgen
from ptxgen import UsageError, ops
from ptxgen.epilogue import Epilogue

ONES = np.ones((16, 16), np.float16)


def balanced_sum(terms):
    half = len(terms) // 2
    return f"({balanced_sum(terms[:half])} + {balanced_sum(terms[half:])})" if half else terms[0]


def spec_of(folder, epilogue):
    path = folder / "kernels.yaml"
    path.write_text(f"kernels:\n  - kernel: Elementwise\n    n: 8\n    epilogue: |\n      {epilogue}\n")
    return path


@pytest.mark.parametrize("length", [3000, 32768])
def test_a_long_epilogue_in_a_spec(length, tmp_path):
    name = "a_tensor_whose_name_has_forty_characters"
    body = balanced_sum([f"{name} * {i}" for i in range(1, 56)])
    ptxgen.export(ptxgen.read_spec(spec_of(tmp_path, f"{name}: Tensor;{body:>{length - 49}}")), tmp_path)
    (exported,) = ptxgen.read_export(tmp_path)
    assert (exported.load()(**{name: np.ones(8, np.float32)}, device="sim") == 55 * 56 / 2).all()
    assert exported.rebuild().ptx == exported.ptx


def test_a_longer_one_is_refused(tmp_path):
    with pytest.raises(UsageError, match="yaml:4: epilogue is longer than 32768"):
        ptxgen.read_spec(spec_of(tmp_path, "-" + "acc".rjust(32768)))


def with_values(count):
    """`acc`, and a constant, a product and a sum for each further term."""
    terms = balanced_sum(["acc", *(f"acc * {i}" for i in range(2, 87))])
    return "-" * (count - 256) + terms


def with_levels(count):
    return "acc" + " + acc" * count


def with_buffers(count):
    names = [f"t{i}" for i in range(count - 1)]
    return "".join(f"{name}: Tensor; " for name in names) + " + ".join(["acc", *names])


@pytest.mark.parametrize(
    ("make", "limit", "result"),
    [(with_values, 256, 16 * 86 * 87 // 2), (with_levels, 64, 16 * 65), (with_buffers, 16, 16 + 15)],
)
def test_the_largest_epilogues(make, limit, result):
    text = make(limit)
    given = dict.fromkeys(Epilogue(text).inputs, ONES)
    assert (ops.gemm(ONES, ONES, epilogue=text, out_dtype="f32", **given, device="sim") == result).all()
    assert ptxgen.build("Gemm", target="sm_90a", m=64, n=64, k=64, epilogue=text)
    with pytest.raises(UsageError, match=f" {limit} "):
        Epilogue(make(limit + 1))


@pytest.mark.parametrize(
    ("name", "size", "limit"),
    [
        ("LayerNorm", "hidden_size", 2**30),
        ("PreciseRmsNorm", "hidden_size", 2**30),
        ("Softmax", "dim", 2**30),
        ("ArgMax", "length", 2**30),
        ("BatchedArgMax", "length", 2**30),
        ("Sample", "vocab_size", 2**30),
        ("DecodeAttention", "head_dim", 256),
    ],
)
@pytest.mark.parametrize("target", ["sm_75", "sm_90a"])
def test_the_largest_rows(name, size, limit, target):
    assert ptxgen.build(name, target=target, **{size: limit}).manifest["parameters"][size] == limit
    with pytest.raises(UsageError, match=f"to {limit}"):
        ptxgen.build(name, target=target, **{size: limit + 1})


@pytest.mark.parametrize("target", ["sm_75", "sm_90a"])
def test_the_widest_heads(target):
    widest = {"head_dim": 576, "value_dim": 512, "latent": True}
    assert ptxgen.build("FlashAttention", target=target, **widest).manifest["parameters"]["head_dim"] == 576
    for name in ("head_dim", "value_dim"):
        with pytest.raises(UsageError, match=f"to {widest[name]}"):
            ptxgen.build("FlashAttention", target=target, **widest | {name: widest[name] + 8})


@pytest.mark.parametrize(("name", "size"), [("FlashAttention", "kv_len"), ("DecodeAttention", "capacity")])
def test_the_longest_sequence(name, size):
    longest = {"max_seq_len": 2**31 - 1} if size == "capacity" else {}
    arguments = ptxgen.build(name, head_dim=16, **longest).manifest["arguments"]
    assert next(argument["max"] for argument in arguments if argument["name"] == size) == 2**29


def test_the_largest_spec(tmp_path):
    text = f"kernels:\n  - {{kernel: Silu, id: {'x' * 100}, n: {list(range(1, 10_001))}}}\n"
    (path := tmp_path / "kernels.yaml").write_text(text.ljust(1 << 20))
    requests = ptxgen.read_spec(path)
    assert len(requests) == 10_000 and len(ptxgen.export(requests[-1:], tmp_path / "ptx")) == 2


@pytest.mark.parametrize(
    ("parameters", "version"),
    [
        ({"target": "sm_90a"}, "8.1"),
        ({"target": "sm_90a", "cluster": 1}, "8.0"),
        ({"target": "sm_89"}, "7.8"),
    ],
)
def test_only_a_cluster_needs_the_ptx_of_cuda_12_1(parameters, version):
    assert ptxgen.build("Sample", **parameters).manifest["ptx_version"] == version
