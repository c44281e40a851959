"""The sampler's options, top-k and log-softmax at real vocabularies."""

import numpy as np
import pytest

import ptxgen
from ptxgen import ops
from ptxgen.registry.sampling.reference import penalised, probabilities


@pytest.mark.parametrize(("vocabulary", "rows"), [(50257, 10), (128256, 10), (248320, 10), (128256, 130)])
def test_every_option_draws_the_references_tokens(vocabulary, rows):
    options = {"min_p": True, "bitmask": True, "counts_dtype": "s32", "dtype": "bf16"}
    report = ptxgen.build(
        "Sample", target="native", vocab_size=vocabulary, batch_size=rows, **options
    ).verify("cuda")
    assert report, str(report)


def test_the_distribution_of_many_draws():
    rng, rows, vocabulary = np.random.default_rng(0), 40_000, 256
    logits, counts = (
        rng.standard_normal(vocabulary, np.float32) * 2,
        rng.integers(-1, 3, vocabulary, np.int32),
    )
    allowed = rng.random(vocabulary) < 0.7
    adjusted = np.where(allowed, penalised(logits.astype(float), counts, 1.3, 0.4, 0.2), -np.inf)
    expected = rows * probabilities(adjusted, 1.2, 50, 0.9, 0.02)
    tokens = ops.sample(
        np.tile(logits, (rows, 1)),
        1.2,
        50,
        0.9,
        seed=1,
        min_p=0.02,
        bitmask=np.tile(np.packbits(allowed, bitorder="little").view(np.int32), (rows, 1)),
        counts=np.tile(counts, (rows, 1)),
        repetition_penalty=1.3,
        presence_penalty=0.4,
        frequency_penalty=0.2,
    )
    drawn, kept = np.bincount(tokens, minlength=vocabulary), expected > 0
    assert not drawn[~kept].any()
    assert ((drawn - expected)[kept] ** 2 / expected[kept]).sum() < kept.sum() + 4 * np.sqrt(2 * kept.sum())


@pytest.mark.parametrize("k", [1, 20, 2048])
@pytest.mark.parametrize("shape", [(3, 50257), (140, 128256), (3, 262144), (2, 1 << 21)])
def test_top_k_of_log_probabilities_beside_torch(shape, k):
    torch = pytest.importorskip("torch")
    x = torch.randn(shape, generator=torch.Generator("cuda").manual_seed(0), device="cuda").bfloat16()
    x[1] = 1
    y = ops.log_softmax(x)
    assert torch.allclose(y.double(), x.double().log_softmax(-1), rtol=2**-7, atol=0)
    for got, expected in zip(ops.top_k(y, k), y.sort(dim=-1, descending=True, stable=True), strict=True):
        assert torch.equal(got, expected[:, :k])
