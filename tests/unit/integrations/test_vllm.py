"""Whole models through vLLM's loaders and layers, on one rank and on two, in the simulator."""

import json
import os
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

import pytest

if not (util.find_spec("vllm") and util.find_spec("vllm_gguf_plugin")):
    pytest.skip("the vllm extra is not installed", allow_module_level=True)

import gguf
import torch

from benchmarks.vllm_models import write_q4_k_m
from ptxgen import UsageError
from tests.unit.integrations import vllm_references as references
from tests.unit.integrations.vllm_references import ACT_ORDER, AWQ, LLAMA, MOE

pytestmark = pytest.mark.slow
IS_NEWEST = metadata.version("vllm").startswith("0.36.")
needs_their_layers = pytest.mark.skipif(IS_NEWEST, reason="the GGUF plugin's own layers fail to load there")

ROOT = Path(__file__).parents[3]
PROMPTS = [[3, 99, 70]]
OURS = {"quantization": "ptxgen"}
GPTQ = ACT_ORDER | {"desc_act": False}
SHUFFLED = GPTQ if IS_NEWEST else ACT_ORDER  # that release refuses act-order
DYNAMIC = {r".*\.mlp\.": {"bits": 8, "group_size": 128}, r".*\.o_proj": {"bits": 2}}
GEMMA_3 = {"tie_word_embeddings": True, "query_pre_attn_scalar": 64, "layer_types": ["full_attention"]}
SHARED_EXPERT = {"num_experts": 2, "num_experts_per_tok": 2, "norm_topk_prob": True}
SHARED_EXPERT |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}


def family(model_type, architecture):
    return LLAMA | {"model_type": model_type, "architectures": [architecture], "pad_token_id": 0}


# Each has a config, a quantisation and the rest of its job. The second is a checkpoint's config, the GGUF
# formats of the embedding and of the layers, or None for Q4_K_M.
ONE_RANK = {
    "llama": (LLAMA, None, {"compile": True}),
    "tied moe": (MOE | {"tie_word_embeddings": True}, None, {}),
    "qwen2": (family("qwen2", "Qwen2ForCausalLM"), ("q8_0", "q5_k"), {}),
    "gemma 3": (
        family("gemma3_text", "Gemma3ForCausalLM") | GEMMA_3,
        ("q6_k", "q6_k"),
        {"options": {"dtype": "float32"}},
    ),
    "llama in floats": (LLAMA | {"tie_word_embeddings": True}, ("f16", "bf16"), {}),
    "shared expert": (family("qwen2_moe", "Qwen2MoeForCausalLM") | SHARED_EXPERT, ("q8_0", "q4_0"), {}),
    "gptq with biases": (LLAMA | {"attention_bias": True, "mlp_bias": True}, GPTQ, {"options": OURS}),
    "act-order": (LLAMA, SHUFFLED, {"options": OURS}),
    "gptq of 2, 3 and 8 bits": (LLAMA, GPTQ | {"bits": 3, "dynamic": DYNAMIC}, {"options": OURS}),
    "awq moe": (MOE, AWQ, {"options": OURS}),
}
TWO_RANKS = {
    "a cut through blocks, and one KV head": (LLAMA | {"num_key_value_heads": 1}, None, {}),
    "experts of three blocks": (MOE | {"moe_intermediate_size": 768}, None, {}),
    "expert parallel": (MOE, None, {"options": {"enable_expert_parallel": True}}),
    "act-order with biases": (LLAMA | {"attention_bias": True}, SHUFFLED, {"options": OURS}),
    "gptq moe": (MOE, GPTQ, {"options": OURS}),
    "fused in the checkpoint": (family("phi3", "Phi3ForCausalLM"), AWQ, {"options": OURS}),
}


def serve(folder, cases, ranks, others=()):
    """What the first rank found for each case, with its path and transformers' logits."""
    jobs, expected = dict(others), {}
    for i, (name, (config, quantization, job)) in enumerate(cases.items()):
        if isinstance(quantization, tuple):
            model = references.convert(path := folder / str(i) / "model.gguf", config, *quantization)
        elif quantization:
            model = references.write_checkpoint(path := folder / str(i), config, quantization)
        else:
            model = references.from_gguf(path := write_q4_k_m(folder / str(i), config, repeat=False))
        jobs[name] = {"model": str(path), "prompts": PROMPTS, **job}
        expected[name] = {"path": path, "expected": [references.logits_of(model, ids) for ids in PROMPTS]}
    (folder / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, "-m", "tests.unit.integrations.vllm_host", folder]
    settings = os.environ | {"VLLM_CACHE_ROOT": str(folder)}
    processes = [
        subprocess.Popen([*command, str(rank), str(ranks)], cwd=ROOT, env=settings) for rank in range(ranks)
    ]
    try:
        assert all(process.wait(600) == 0 for process in processes)
    finally:
        for process in processes:
            process.kill()
    return {name: found | expected.get(name, {}) for name, found in torch.load(folder / "0.pt").items()}


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    llama, wrong = (write_q4_k_m(folder / name, LLAMA) for name in ("llama", "wrong"))
    wrong.with_name("config.json").write_text(json.dumps(LLAMA | {"intermediate_size": 512}))
    gelu = write_q4_k_m(folder / "gelu", MOE)
    cut = write_q4_k_m(folder / "cut", LLAMA)
    cut.write_bytes(cut.read_bytes()[:-100])
    others = {
        "truncated": {"model": str(cut)},
        "wrong config": {"model": str(wrong)},
        "lora": {"model": str(llama), "options": {"enable_lora": True}},
        "unknown activation": {"model": str(gelu), "activations": {}},
    }
    return serve(folder, ONE_RANK, 1, others)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    return serve(folder, TWO_RANKS, 2, {"one block": {"model": str(write_q4_k_m(folder / "moe", MOE))}})


def assert_served(found):
    assert "error" not in found, found["error"]
    for got, expected in zip(found["logits"], found["expected"], strict=True):
        assert (got - expected).norm() < 3e-3 * expected.norm()
    assert found["built"] == 0
    assert len(found["lines"]) == 1 and " runs " in found["lines"][0]


@pytest.mark.parametrize("case", ONE_RANK)
def test_one_rank_gives_transformers_logits_and_builds_nothing_for_a_request(one_rank, case):
    if IS_NEWEST and case == "shared expert":
        pytest.skip("its experts are left to the GGUF plugin there, whose own layers fail to load")
    assert_served(one_rank[case])


@pytest.mark.parametrize("case", TWO_RANKS)
def test_two_ranks_do_too(two_ranks, case):
    assert_served(two_ranks[case])


def test_one_line_says_what_runs(one_rank):
    assert "runs 1 embedding, 2 linear layers, 1 MoE layer, 1 head:" in one_rank["tied moe"]["lines"][0]


def test_weights_in_different_formats_take_what_they_do_in_the_file(one_rank):
    found = one_rank["llama"]
    stored = [
        t
        for t in gguf.GGUFReader(found["path"]).tensors
        if t.name.split(".")[-2] in ("attn_q", "attn_k", "attn_v")
    ]
    assert len({tensor.tensor_type for tensor in stored}) == 2
    assert found["nbytes"]["model.layers.0.self_attn.qkv_proj"] == sum(tensor.n_bytes for tensor in stored)


def test_a_tied_head_shares_the_embedding(one_rank):
    assert one_rank["tied moe"]["nbytes"]["lm_head"] == 0


@pytest.mark.skipif(IS_NEWEST, reason="that release runs transformers' own Llama")
def test_swiglu_is_fused_where_gate_and_up_are_alike(one_rank):
    assert one_rank["llama"]["fused"] == ["model.layers.0.mlp.act_fn"]
    assert one_rank["act-order"]["fused"] == []


def test_a_config_that_does_not_fit_the_file_is_refused(one_rank):
    assert (
        "mlp.gate_up_proj: the model's config asks for weights [(512, 256)"
        in one_rank["wrong config"]["error"]
    )


def test_a_truncated_file_is_named(one_rank):
    assert "model.gguf is truncated or damaged" in one_rank["truncated"]["error"]


@pytest.mark.parametrize(
    "saved, kind",
    [
        ({"bits": "4", "group_size": 64.0, "desc_act": False, "sym": True}, "GptqConfig"),
        ({"w_bit": 4, "q_group_size": "64", "zero_point": True, "version": "GEMM"}, "AwqConfig"),
    ],
)
def test_configs_as_older_tools_saved_them(saved, kind):
    from ptxgen.integrations.vllm.checkpoints import CheckpointConfig

    config = CheckpointConfig.from_config(saved)
    assert (type(config).__name__, config.weight_bits, config.group_size) == (kind, 4, 64)
    with pytest.raises(UsageError, match="group_size must be a whole number, not None"):
        CheckpointConfig.from_config(saved | {"group_size": None})


def test_experts_too_narrow_for_the_ranks_are_refused(two_ranks):
    assert "Add --enable-expert-parallel" in two_ranks["one block"]["error"]


@needs_their_layers
def test_a_model_that_we_do_not_support_is_left_to_vllm_with_one_warning(one_rank):
    assert one_rank["lora"]["lines"] == ["ptxgen leaves this model to vLLM: it does not support LoRA."]
    assert one_rank["lora"]["nbytes"] == {}


@needs_their_layers
def test_so_is_a_layer(one_rank):
    found = one_rank["unknown activation"]
    assert found["lines"][:-1] == [
        "ptxgen leaves some layers to vLLM: it does not support experts with silu."
    ]
    assert "runs 1 embedding, 2 linear layers, 1 head:" in found["lines"][-1]
