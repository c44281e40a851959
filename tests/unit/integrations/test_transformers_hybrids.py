"""Models with linear attention, beside transformers' own modules."""

import copy
import logging

import pytest

from ptxgen import UsageError
from tests.unit.integrations import transformers_models
from tests.unit.integrations.transformers_models import (
    DEVICE_MAPS,
    LEFT,
    ONE_LAYER,
    ROUNDED,
    SHORT,
    assert_close,
    assert_generates_alike,
    assert_same_logits,
    batch,
    decoded,
    kinds,
    ours,
    plain,
    torch,
    transformers,
)

where = transformers_models.where
pytestmark = pytest.mark.filterwarnings("error:some modules of type", "error:rows of")

QWEN, NEXT = "qwen3_5_text", "qwen3_next"


def hybrid(name, where="cpu", **options):
    """The decay is slow, since transformers' first weights would forget a wrong state within a token."""
    model = plain(name, where, **options)
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):
            parameter.data = torch.randn_like(parameter) - 3
    return model


def accelerated(floats, weights=None):
    return ours.accelerate(copy.deepcopy(floats), weights)


def mixers(floats):
    """Our first layer of linear attention, and transformers'."""
    pair = [each.model.layers[0].linear_attn for each in (accelerated(floats), floats)]
    assert type(pair[0]).__name__ == "FusedGatedDeltaNet"
    return pair


def new_cache(model):
    return transformers.DynamicCache(config=model.config)


@pytest.mark.parametrize("name", [QWEN, "qwen3_5_moe_text", NEXT])
def test_hybrids_give_transformers_own_logits(name, where):
    model = accelerated(floats := hybrid(name, where))
    swapped = {kind for kind in kinds(model) if "Norm" in kind or "Delta" in kind}
    assert swapped == {"FusedRmsNorm", "FusedGatedRmsNorm", "FusedGatedDeltaNet"}
    assert_generates_alike(model, floats, mask=LEFT[1:])
    assert list(model.state_dict()) == list(floats.state_dict())
    torch.testing.assert_close(model.state_dict(), floats.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("has_bias", [False, True])
def test_lfm2_gives_transformers_own_logits(has_bias, where):
    model = accelerated(floats := plain("lfm2", where, conv_bias=has_bias))
    assert "FusedShortConv" in kinds(model) and list(model.state_dict()) == list(floats.state_dict())
    assert_generates_alike(model, floats, mask=SHORT, steps=4)


def test_padding_changes_nothing(where):
    model, inputs = accelerated(hybrid(QWEN, where, **ONE_LAYER)), batch([[0, 0, 1, 1, 1, 0]], where)
    inputs["input_ids"] += 1 - inputs["attention_mask"]  # token 0's embedding is zeros already
    alone = model(inputs["input_ids"][:, 2:5], use_cache=False).logits
    assert_close(model(**inputs, use_cache=False).logits[:, 2:5], alone)


@pytest.mark.parametrize("name", [QWEN, "lfm2"])
def test_beam_search(name, where):
    model, inputs = accelerated(floats := hybrid(name, where)), batch(SHORT[1:], where)
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 4, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    got, expected = (each.generate(**inputs, **options) for each in (model, floats))
    assert (expected.beam_indices[:, 1:-1] != expected.beam_indices[:, 2:]).any()
    assert torch.equal(got.sequences, expected.sequences)
    assert_close(torch.stack(got.scores), torch.stack(expected.scores))


def test_speculative_decoding(where, monkeypatch):
    """The prompt holds every token, so that each step finds a draft, and has to take some of it back."""
    model, taken_back = accelerated(floats := hybrid(QWEN, where, vocab_size=4)), []
    crop = transformers.Cache.crop
    monkeypatch.setattr(transformers.Cache, "crop", lambda self, n: taken_back.append(n) or crop(self, n))
    ids = torch.tensor([[1, 2, 3, 0, 2, 1, 3]], device=where)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    got, expected = (
        model.generate(ids, prompt_lookup_num_tokens=2, **options),
        floats.generate(ids, **options),
    )
    assert any(taken_back) and torch.equal(got.sequences, expected.sequences)
    assert_close(torch.stack(got.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("taken_back", [0, 1, 3])
@pytest.mark.parametrize("prompt", [1, 4])
def test_a_cache_that_records_can_be_cropped(prompt, taken_back, where):
    layer, theirs = mixers(floats := hybrid(QWEN, where, **ONE_LAYER))
    x, cache, end = torch.randn(2, 9, 32, device=where), new_cache(floats), prompt + 3 - taken_back
    cache.layers[0].activate_past_recording(3)
    layer(x[:, :prompt], cache)
    layer(x[:, prompt : prompt + 3], cache)
    cache.crop(-taken_back)
    assert_close(layer(x[:, end : end + 1], cache), theirs(x)[:, end : end + 1])


@pytest.mark.parametrize("turns", ["oooo", "toot", "otto"])
def test_either_side_goes_on_from_the_others_cache(turns, where):
    """Each letter says who takes the next tokens: ours or theirs."""
    layers = dict(zip("ot", mixers(floats := hybrid(NEXT, where, **ONE_LAYER)), strict=True))
    x, cache = torch.randn(2, 7, 32, device=where), new_cache(floats)
    for _ in range(2):
        parts = zip(turns, x.split([2, 1, 3, 1], 1), strict=True)
        assert_close(torch.cat([layers[turn](part, cache) for turn, part in parts], 1), layers["t"](x))
        assert cache.layers[0].get_seq_length() == 7
        cache.reset()


def test_a_step_of_decode_is_one_op(where):
    layer, _ = mixers(floats := hybrid(QWEN, where, **ONE_LAYER))
    x, cache, seen = torch.randn(1, 1, 32, device=where), new_cache(floats), []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.extend([op.name()] * (op.namespace == "ptxgen"))
            return op(*args, **kwargs or {})

    with Watch():
        layer(x, cache), layer(x, cache)
    prefill = ["causal_conv1d", "gated_delta_rule", "gated_rms_norm"]
    assert seen == [f"ptxgen::{name}" for name in (*prefill, "gated_delta_rule")]


def sigmoid_gate(layer):
    layer.norm.activation = "sigmoid"


def conv_bias(layer):
    layer.conv1d.bias = torch.nn.Parameter(torch.randn_like(layer.conv1d.weight[:, 0, 0]))


def hooked_norm(layer):
    layer.norm.register_forward_hook(lambda module, x, y: 2 * y)


ONE_HEAD = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (sigmoid_gate, {}),
        (conv_bias, {"linear_conv_kernel_dim": 2}),
        (hooked_norm, {"rms_norm_eps": 1e-2}),
        (None, ONE_HEAD | {"linear_key_head_dim": 8, "linear_value_head_dim": 264}),
    ],
)
def test_other_layers_that_our_kernels_take(change, options, where):
    floats = hybrid(QWEN, where, **ONE_LAYER, **options)
    if change:
        change(floats.model.layers[0].linear_attn)
    (layer, theirs), x, cache = mixers(floats), torch.randn(1, 4, 32, device=where), new_cache(floats)
    assert_close(torch.cat([layer(part, cache_params=cache) for part in x.split(3, 1)], 1), theirs(x))


@pytest.mark.parametrize("name", [QWEN, NEXT])
def test_bf16_takes_the_chunked_kernel_and_keeps_its_state_in_f32(name, where):
    """On a GPU the heads are a real model's, and the prompt is several chunks."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if where == "cuda" else {}
    floats = hybrid(name, where, **ONE_LAYER, **sizes, initializer_range=0.1).bfloat16()
    layer, cache, length = mixers(floats)[0], new_cache(floats), 150 if where == "cuda" else 6
    x = torch.randn(2, length + 1, 32, device=where).bfloat16()
    mask = (torch.arange(length + 1) >= torch.tensor([[0], [length // 2]])).to(where)
    got = torch.cat([layer(x[:, :-1], cache, mask[:, :-1]), layer(x[:, -1:], cache)], 1)
    assert got.dtype == torch.bfloat16 and cache.get_recurrent_state(0).dtype == torch.float32
    expected = floats.float().model.layers[0].linear_attn(x.float(), None, mask)
    assert_close(got, expected, 0.03)
    assert_close(got[:, -1], expected[:, -1], 0.03)


@pytest.mark.parametrize("name", [QWEN, NEXT, "lfm2"])
def test_generate_compiles_a_hybrids_steps_whole(name, where):
    model = accelerated(floats := hybrid(name, where))
    options = {} if where == "cuda" else {"backend": "aot_eager", "mode": None}
    compiling = transformers.CompileConfig(fullgraph=True, **options)
    compiling._compile_all_devices = True
    static = {"cache_implementation": "static", "compile_config": compiling}
    assert_generates_alike(model, floats, 1e-3, SHORT, 6 if where == "cuda" else 3, **static)
    assert hasattr(model, "_compiled_call")


@pytest.mark.parametrize(
    ("name", "weights"), [("qwen3_5_moe_text", None), (QWEN, "q8_0"), (NEXT, None), ("lfm2", None)]
)
def test_a_saved_hybrid_comes_back_the_same(name, weights, where, tmp_path):
    model = accelerated(floats := hybrid(name, where, initializer_range=0.15))
    ours.accelerate(model, weights).save_pretrained(tmp_path)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=DEVICE_MAPS[where], output_loading_info=True
    )
    assert not any(report.values())
    assert repr(loaded) == repr(model) and kinds(loaded) & {"FusedGatedDeltaNet", "FusedShortConv"}
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_generates_alike(loaded, decoded(model, floats), 2 * ROUNDED if weights else 1e-4, SHORT[1:], 2)


def test_qwen3_5_with_its_vision_tower(where):
    """That is the class that its checkpoints name."""
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    text = transformers_models.config_of(QWEN).to_dict()
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=tower)
    floats = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    model = accelerated(floats.eval().to(where))
    assert "FusedGatedDeltaNet" in kinds(model)
    assert_same_logits(model, floats)


def test_the_probe_takes_a_real_layers_sizes_and_logs_nothing(caplog, monkeypatch):
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    model = plain(NEXT, **ONE_LAYER, **heads, linear_key_head_dim=128, linear_value_head_dim=128).bfloat16()
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    logging.Logger.warning_once.cache_clear()
    assert "FusedGatedDeltaNet" in kinds(ours.accelerate(model))
    assert "falling back" not in caplog.text


def delta_rule_with(change):
    def patch(monkeypatch, layer):
        module = transformers.models.qwen3_5.modeling_qwen3_5
        own = module.torch_recurrent_gated_delta_rule
        monkeypatch.setattr(
            module,
            "torch_recurrent_gated_delta_rule",
            lambda *qkv, **named: own(*qkv, **named | change(named)),
        )

    return patch


def forward_with(change):
    def patch(monkeypatch, layer):
        own = type(layer).forward

        def forward(self, hidden_states, cache=None, attention_mask=None, **kwargs):
            return own(self, *change(hidden_states, cache, attention_mask))

        monkeypatch.setattr(type(layer), "forward", forward)

    return patch


def gate_before_norm(monkeypatch, layer):
    own = type(layer.norm).forward
    monkeypatch.setattr(type(layer.norm), "forward", lambda self, x, gate: own(self, x * gate, gate))


OTHER_DELTA_NETS = {
    "beta up to 2": delta_rule_with(lambda named: {"beta": 2 * named["beta"]}),
    "a floor under the decay": delta_rule_with(lambda named: {"g": named["g"].clamp(min=-5)}),
    "keys of any length": delta_rule_with(lambda named: {"use_qk_l2norm_in_kernel": False}),
    "no mask": forward_with(lambda x, cache, mask: (x, cache, None)),
    "no cache": forward_with(lambda x, cache, mask: (x, None, mask)),
    "another activation": lambda _, layer: setattr(layer, "activation", "gelu"),
    "another parameter": lambda _, layer: setattr(layer, "D", torch.nn.Parameter(torch.zeros(4))),
    "the gate before the norm": gate_before_norm,
}


@pytest.mark.parametrize("maths", OTHER_DELTA_NETS)
def test_a_delta_net_with_other_maths_stays(maths, monkeypatch):
    model = plain(QWEN, **ONE_LAYER)
    OTHER_DELTA_NETS[maths](monkeypatch, layer := model.model.layers[0].linear_attn)
    with pytest.warns(UserWarning, match="Qwen3_5GatedDeltaNet.* compute something"):
        ours.accelerate(model)
    assert model.model.layers[0].linear_attn is layer


def test_a_short_convolution_with_other_maths_stays(monkeypatch):
    model = plain("lfm2")
    forward_with(lambda x, cache, mask: (x.clamp(-1e4, 1e4), cache, mask))(
        monkeypatch, model.model.layers[0].conv
    )
    with pytest.warns(UserWarning, match="Lfm2ShortConv compute something"):
        assert "FusedShortConv" not in kinds(ours.accelerate(model))


@pytest.mark.parametrize("sizes", [{"linear_conv_kernel_dim": 9}, {"linear_key_head_dim": 272}])
def test_a_delta_net_past_our_kernels_limits_stays(sizes, where):
    with pytest.warns(UserWarning, match="Qwen3_5GatedDeltaNet compute something"):
        model = accelerated(floats := hybrid(QWEN, where, **sizes))
    assert_same_logits(model, floats)


MAMBA = {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 16}


@pytest.mark.parametrize(
    ("name", "options", "left"),
    [
        ("bamba", MAMBA, "BambaRMSNormGated"),
        ("olmo_hybrid", transformers_models.DELTA_NET, "OlmoHybridGatedDeltaNet"),
    ],
)
def test_other_hybrids_keep_their_own_recurrence(name, options, left, where):
    with pytest.warns(UserWarning, match=f"of type {left} compute something"):
        model = accelerated(floats := hybrid(name, where, **options))
    assert_generates_alike(model, floats, mask=SHORT, steps=2)


def test_packed_sequences_and_training_are_refused():
    layer, x = mixers(plain(QWEN, **ONE_LAYER))[0], torch.randn(1, 4, 32)
    with pytest.raises(UsageError, match="packed sequences"):
        layer(x, cu_seq_lens_q=torch.tensor([0, 2, 4]))
    with pytest.raises(UsageError, match="no backward pass"):
        layer.train()(x)
