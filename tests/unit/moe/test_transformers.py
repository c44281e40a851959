"""Whole layers against transformers' own, on the same random weights. They are skipped without it."""

import pytest

from ptxgen import compare, ops
from ptxgen.checking import BF16_LIMIT, F16_LIMIT

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

HIDDEN, FFN, EXPERTS = 64, 32, 8


def qwen3():
    sizes = {"moe_intermediate_size": FFN, "num_experts": EXPERTS, "num_experts_per_tok": 3}
    config = transformers.Qwen3MoeConfig(hidden_size=HIDDEN, norm_topk_prob=True, **sizes)

    def ours(layer, x):
        fused, routing = layer.experts.gate_up_proj, ops.linear_route(x, layer.gate.weight, 3)
        return ops.moe(x, *routing, fused[:, :FFN], fused[:, FFN:], layer.experts.down_proj)

    return transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock, config, ours


def gpt_oss():
    sizes = {"intermediate_size": FFN, "num_local_experts": EXPERTS, "num_experts_per_tok": 4}

    def ours(layer, x):
        """transformers keeps these experts as `[experts, k, n]`, unlike the checkpoint."""
        experts, routing = (
            layer.experts,
            ops.linear_route(x, layer.router.weight, 4, w_bias=layer.router.bias),
        )
        fused, down = (w.mT.contiguous() for w in (experts.gate_up_proj, experts.down_proj))
        biases = experts.gate_up_proj_bias[:, ::2], experts.gate_up_proj_bias[:, 1::2], experts.down_proj_bias
        return ops.moe(x, *routing, fused[:, ::2], fused[:, 1::2], down, "clamped_swiglu", *biases)

    config = transformers.GptOssConfig(hidden_size=HIDDEN, **sizes)
    return transformers.models.gpt_oss.modeling_gpt_oss.GptOssMLP, config, ours


def deepseek_v3():
    sizes = {"moe_intermediate_size": FFN, "n_routed_experts": EXPERTS, "num_experts_per_tok": 3}
    config = transformers.DeepseekV3Config(hidden_size=HIDDEN, n_group=4, topk_group=2, **sizes)

    def ours(layer, x):
        gate, shared, fused = layer.gate, layer.shared_experts, layer.experts.gate_up_proj
        settings = {"bias": gate.e_score_correction_bias, "groups": 4, "top_groups": 2, "scale": 2.5}
        routing = ops.linear_route(x, gate.weight, 3, scoring="sigmoid", **settings)
        hidden = ops.swiglu(ops.linear(x, shared.gate_proj.weight), ops.linear(x, shared.up_proj.weight))
        residual = ops.linear(hidden, shared.down_proj.weight)
        return ops.moe(
            x, *routing, fused[:, :FFN], fused[:, FFN:], layer.experts.down_proj, residual=residual
        )

    return transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3MoE, config, ours


def make(model, dtype, device):
    """The layer in `dtype`, ours, and transformers' own in f32 on the same rounded weights."""
    kind, config, ours = model()
    config._experts_implementation = "eager"
    torch.manual_seed(0)
    exact, layer = (kind(config).requires_grad_(False).eval() for _ in range(2))
    for name, tensor in exact.state_dict().items():
        tensor.copy_(
            (torch.rand_like(tensor) / 4 if "correction" in name else torch.randn_like(tensor) / 2).to(dtype)
        )
    layer.load_state_dict(exact.state_dict())
    layer.to(device, dtype)

    def check(y, x):
        theirs = exact(x.cpu().float()[None])
        theirs = (theirs[0] if isinstance(theirs, tuple) else theirs)[0]
        limit = {torch.float32: 1e-4, torch.float16: F16_LIMIT, torch.bfloat16: BF16_LIMIT}[dtype]
        assert compare(y.cpu().float().numpy(), theirs.double().numpy(), limit)

    return lambda x: ours(layer, x), check


each_model = pytest.mark.parametrize("model", [qwen3, gpt_oss, deepseek_v3])


@each_model
@pytest.mark.parametrize("tokens, dtype", [(1, "float32"), (4, "bfloat16"), (20, "float16"), (9, "float32")])
def test_a_layer_equals_transformers(model, tokens, dtype, device):
    where, dtype = "cpu" if device == "sim" else "cuda", getattr(torch, dtype)
    ours, check = make(model, dtype, where)
    x = torch.randn(tokens, HIDDEN).to(where, dtype)
    check(ours(x), x)


@pytest.mark.gpu
@each_model
@pytest.mark.parametrize("tokens", [1, 7, 300])
def test_a_replayed_layer_follows_new_routing_and_repeats_its_bits(model, tokens):
    ours, check = make(model, torch.float16, "cuda")
    x, graph = torch.randn(tokens, HIDDEN, dtype=torch.float16, device="cuda"), torch.cuda.CUDAGraph()
    ours(x)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        y = ours(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        check(y, x)
        assert torch.equal(y, ours(x))
