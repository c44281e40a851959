"""Small random models with our attention, beside transformers' plain one. They are skipped without it."""

import copy

import pytest

from ptxgen import UsageError
from tests.unit.integrations import transformers_models
from tests.unit.integrations.transformers_models import (
    LEFT,
    MODELS,
    PADDINGS,
    assert_close,
    batch,
    config_of,
    torch,
    transformers,
)

where = transformers_models.where


def both(name, where, auto=transformers.AutoModelForCausalLM, **options):
    config = config_of(name, **options)
    plain, ours = (
        auto.from_config(copy.deepcopy(config), attn_implementation=each).eval().to(where)
        for each in ("eager", "ptxgen")
    )
    ours.load_state_dict(plain.state_dict())
    return plain, ours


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


@pytest.mark.parametrize("heads", [2, 3])
@pytest.mark.parametrize("mask", [LEFT, PADDINGS["none"], [[1]]])
def test_a_model_that_edits_the_mask_is_refused(mask, heads, where):
    """With three heads, what we pass for a causal mask would even broadcast."""
    _, ours = both("doge", where, num_attention_heads=heads, num_key_value_heads=heads)
    with pytest.raises(UsageError, match="edits its attention mask"):
        ours(**batch(mask, where))
    with pytest.raises(UsageError, match="edits its attention mask"):
        ours.generate(**batch(LEFT, where), max_new_tokens=1, cache_implementation="static")


def test_layers_that_are_compiled_one_by_one(where):
    inputs, (plain, ours) = batch(LEFT, where), both("llama", where, num_hidden_layers=1)
    ours.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_close(*(model(**inputs, use_cache=False).logits[:, -1] for model in (ours, plain)))
