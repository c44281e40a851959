"""Small random models with our attention, beside transformers' plain one. They are skipped without it."""

import copy

import pytest

from ptxgen import UsageError

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import ptxgen.integrations.transformers  # noqa: E402, F401

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 16},
    "gpt_oss": EXPERTS | WINDOWS,
    "gemma2": WINDOWS | {"attn_logit_softcapping": 0.5},
    "gemma3_text": WINDOWS,
    "llama4_text": EXPERTS
    | {"attention_chunk_size": 4, "intermediate_size_mlp": 32, "no_rope_layers": [1, 0]},
}
LEFT = [[1] * 9, [0] * 3 + [1] * 6, [0] * 8 + [1]]
PADDINGS = {"none": [[1] * 9] * 3, "left": LEFT, "right": [row[::-1] for row in LEFT]}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    torch.manual_seed(0)
    with torch.no_grad():
        yield request.param


def both(name, where, auto=transformers.AutoModelForCausalLM, **options):
    config = transformers.AutoConfig.for_model(name, **SIZES | MODELS.get(name, {}) | options)
    plain, ours = (
        auto.from_config(copy.deepcopy(config), attn_implementation=each).eval().to(where)
        for each in ("eager", "ptxgen")
    )
    ours.load_state_dict(plain.state_dict())
    return plain, ours


def batch(mask, where):
    mask = torch.tensor(mask, device=where)
    return {"input_ids": torch.randint(1, 50, mask.shape, device=where) * mask, "attention_mask": mask}


def assert_close(got, expected):
    assert (got - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", MODELS)
def test_logits_of_a_padded_batch(name, padding, where):
    inputs = batch(PADDINGS[padding], where)
    expected, got = (model(**inputs).logits[inputs["attention_mask"] == 1] for model in both(name, where))
    assert_close(got, expected)


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", MODELS)
def test_generate(name, cache, padding, where):
    options = {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    inputs = batch(PADDINGS[padding], where) | {
        "max_new_tokens": 4,
        "do_sample": False,
        "disable_compile": True,
    }
    expected, got = (model.generate(**inputs, **options) for model in both(name, where))
    assert torch.equal(got.sequences, expected.sequences)
    assert_close(torch.stack(got.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "llama4_text"])
def test_a_prompt_that_goes_on_from_a_cache(name, where):
    inputs, results = batch([[1] * 13, [0] * 2 + [1] * 11], where), []
    ids, mask = inputs.values()
    for model in both(name, where):
        cache = model(ids[:, :7], mask[:, :7]).past_key_values
        results.append(model(ids[:, 7:], mask, past_key_values=cache).logits)
    assert_close(*results)


@pytest.mark.parametrize("padding", ["none", "right"])
def test_an_encoder(padding, where):
    inputs = batch(PADDINGS[padding], where)
    assert_close(*(model(**inputs)[0] for model in both("bert", where, transformers.AutoModel)))


def test_bf16_runs_on_tensor_cores_and_stays_close(where):
    inputs, (plain, ours) = batch(LEFT, where), both("llama", where, initializer_range=0.1)
    expected, got = (model(**inputs).logits[:, -1] for model in (plain, ours.bfloat16()))
    assert (got - expected).norm() < 0.03 * expected.norm()


def test_a_step_with_its_masks_made_beforehand_compiles_whole(where):
    """That is how `generate` calls a model that has a static cache."""
    inputs, (plain, ours) = batch(LEFT, where), both("gemma3_text", where)
    embeddings = ours.get_input_embeddings()(inputs["input_ids"])
    masks = transformers.masking_utils.create_masks_for_generate(
        ours.config, embeddings, inputs["attention_mask"], None
    )
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    got = compiled(inputs["input_ids"], masks, use_cache=False)
    assert_close(got.logits[:, -1], plain(**inputs).logits[:, -1])


def test_a_callers_own_mask(where):
    ids, mask = batch(LEFT[:2], where).values()
    sees = mask.bool()[:, None, None] & torch.ones(9, 9, dtype=torch.bool, device=where).tril()
    added = torch.where(sees, 0, torch.finfo(torch.float32).min)
    plain, ours = both("llama", where)
    for given in (sees, added):
        assert_close(ours(ids, given).logits[mask == 1], plain(ids, added).logits[mask == 1])
    with pytest.raises(UsageError, match="adds a bias"):
        ours(ids, added + 1)


def test_what_cannot_be_expressed_is_refused(where):
    _, ours = both("llama", where)
    holed = batch([[1, 1, 0, 1]], where)
    with pytest.raises(UsageError, match="padding between tokens"):
        ours(**holed)
    with pytest.raises(UsageError, match="packed sequences"):
        ours(holed["input_ids"], position_ids=torch.tensor([[0, 1, 0, 1]], device=where), use_cache=False)
    with pytest.raises(UsageError, match="Pad on the left"):
        ours.generate(**batch(PADDINGS["right"], where), max_new_tokens=2)
    with torch.enable_grad(), pytest.raises(UsageError, match="no backward pass"):
        ours.train()(holed["input_ids"])


def test_a_model_with_attention_of_its_own_is_refused(where):
    """Given no mask, it would let each token see the later ones."""
    _, ours = both("bloom", where)
    with pytest.raises(UsageError, match="BloomModel has attention of its own"):
        ours(**batch(PADDINGS["none"], where))
