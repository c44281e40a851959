"""Small random transformers models, and batches for them. Importing this skips a test file without them."""

import copy
import sys

import pytest

# With flash-linear-attention at hand, transformers' own results on a GPU would not have f32's precision.
sys.modules["fla"] = None
torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers", minversion="5.27")

import ptxgen.integrations.transformers as ours  # noqa: E402, F401
from ptxgen.integrations.transformers.modules import QuantizedEmbedding, QuantizedExperts  # noqa: E402
from ptxgen.pytorch import QuantizedLinear  # noqa: E402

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
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
SHARED_EXPERT = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
MODELS = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "qwen3_next": DELTA_NET | SHARED_EXPERT,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "llama": {},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 32},
    "gpt_oss": EXPERTS | WINDOWS,
    "gemma2": WINDOWS | {"attn_logit_softcapping": 0.5},
    "gemma3_text": WINDOWS,
    "llama4_text": EXPERTS
    | {"attention_chunk_size": 4, "intermediate_size_mlp": 32, "no_rope_layers": [1, 0]},
}
LEFT = [[1] * 9, [0] * 3 + [1] * 6, [0] * 8 + [1]]
SHORT = [[1] * 4, [0] * 2 + [1] * 2]
PADDINGS = {"none": [[1] * 9] * 3, "left": LEFT, "right": [row[::-1] for row in LEFT]}


FOUR = ["llama", "qwen3_moe", "gpt_oss", "gemma3_text"]
ONE_LAYER = {"num_hidden_layers": 1}
DEVICE_MAPS = {"cpu": None, "cuda": "cuda"}
"""Any map needs the accelerate package, which the CPU can do without."""
ROUNDED = 1e-2
"""Beside quantised weights, the kernels round f32 activations to 16 bits."""


@pytest.fixture
def where(device, monkeypatch):
    """torch's name for the device."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # on a GPU, `from_pretrained` would download some
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield "cuda" if device == "cuda" else "cpu"


def config_of(name, **options):
    settings = SIZES | MODELS.get(name, {}) | options
    if "layer_types" in settings:
        settings["layer_types"] = settings["layer_types"][: settings["num_hidden_layers"]]
    return transformers.AutoConfig.for_model(name, **settings)


def plain(name, where="cpu", **options):
    """With transformers' plainest code. It starts norms and biases at 1 or 0, which would hide mistakes."""
    plainest = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config_of(name, **options), **plainest).eval()
    for key, parameter in model.named_parameters():
        if parameter.ndim == 1 or key.endswith("bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.to(where)


@torch.no_grad()
def decoded(model, floats):
    """A copy of the plain model `floats`, with the weights that the packed layers of `model` stand for."""
    result = copy.deepcopy(floats)

    def matrix(module):
        return torch.from_numpy(module.as_weight().dequantize())

    for name, module in result.named_modules():
        packed = model.get_submodule(name) if not name.endswith("act_fn") else None
        if isinstance(packed, QuantizedLinear | QuantizedEmbedding):
            values = matrix(getattr(packed, "table", packed))
            module.weight.copy_(values.T if isinstance(module, transformers.Conv1D) else values)
        elif isinstance(packed, QuantizedExperts):
            first, down = matrix(packed.gate), matrix(packed.down)
            if packed.up is not None:
                first = torch.stack([first, matrix(packed.up)], 1 if module.is_concatenated else 2).flatten(
                    1, 2
                )
            for key, values in (
                ("gate_up_proj" if module.has_gate else "up_proj", first),
                ("down_proj", down),
            ):
                getattr(module, key).copy_(values.mT if module.is_transposed else values)
    return result


def kinds(model):
    return {type(module).__name__ for module in model.modules()}


def batch(mask, where):
    """It is drawn on the CPU, so that every device gets the same tokens."""
    mask = torch.tensor(mask)
    return {
        "input_ids": (torch.randint(1, 50, mask.shape) * mask).to(where),
        "attention_mask": mask.to(where),
    }


def assert_close(got, expected, limit=1e-4):
    assert (got.float() - expected.float()).norm() < limit * expected.float().norm()


def assert_same_logits(model, reference, limit=1e-4, mask=SHORT):
    inputs = batch(mask, model.device)
    got, expected = (each(**inputs).logits[inputs["attention_mask"] == 1] for each in (model, reference))
    assert_close(got, expected, limit)


def assert_generates_alike(model, reference, limit=1e-4, mask=LEFT, steps=3, **options):
    """The reference is given the same tokens, so that a near tie cannot send the two different ways."""
    inputs = batch(mask, model.device)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True} | options
    got = model.generate(**inputs, max_new_tokens=steps, **options)
    whole = torch.nn.functional.pad(inputs["attention_mask"], (0, steps - 1), value=1)
    positions = (whole.cumsum(1) - 1).clamp(min=0)
    expected = reference(got.sequences[:, :-1], attention_mask=whole, position_ids=positions).logits[
        :, -steps:
    ]
    assert_close(torch.stack(got.logits, 1), expected, limit)
