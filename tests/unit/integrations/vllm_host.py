"""vLLM's own configs, loaders, layers and models on the CPU, with our kernels in the simulator.

Only what needs vLLM's CUDA kernels has a stand-in: attention and the router. Each rank is a process,
which reads a list of jobs from a JSON file and saves what each gave.
"""

import json
import logging
import os
import sys
import traceback
from pathlib import Path

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "VLLM_PLUGINS": "gguf"}

import torch
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum


class HostPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key, dist_backend = "CPU", "gloo"

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def device_count(cls):
        return 4


vllm.platforms.current_platform = HostPlatform()

from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.attention import Attention  # noqa: E402
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402

import ptxgen.integrations.vllm  # noqa: E402
from ptxgen.integrations.vllm import experts, support  # noqa: E402
from ptxgen.registry.ops import dispatch  # noqa: E402


def attend(self, q, k, v):
    q, k, v = (x.unflatten(-1, (-1, self.head_size)).transpose(0, 1) for x in (q, k, v))
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return y.transpose(0, 1).flatten(1)


def route(self, hidden_states, router_logits, **_):
    weights, ids = router_logits.float().softmax(-1).topk(self.top_k)
    return weights / weights.sum(-1, keepdim=True), ids.int()


def run(job, rank, ranks, folder):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vllm.ptxgen").handlers = [handler]
    support.ACTIVATIONS = job.get("activations", experts.ACTIVATIONS)
    options = {"dtype": "float16", "max_model_len": 4, "max_num_batched_tokens": 4, "max_num_seqs": 1}
    options |= {"skip_tokenizer_init": True, "enforce_eager": True, "tensor_parallel_size": ranks}
    config = EngineArgs(job["model"], **options | job.get("options", {})).create_engine_config()
    with set_current_vllm_config(config), torch.inference_mode():
        distributed.init_distributed_environment(ranks, rank, f"file://{folder}/store", rank, "gloo")
        distributed.initialize_model_parallel(ranks, backend="gloo")
        try:
            model = get_model(vllm_config=config)
            built, logits = dispatch._load.cache_info().misses, []
            forward = (
                torch.compile(model, fullgraph=True, backend="aot_eager") if job.get("compile") else model
            )
            for ids in map(torch.tensor, job.get("prompts", [])):
                with set_forward_context(None, config, num_tokens=len(ids)):
                    logits.append(model.compute_logits(forward(ids, torch.arange(len(ids)))))
        except Exception:
            return {"error": traceback.format_exc(), "lines": lines}
        finally:
            distributed.destroy_model_parallel()
    methods = {name: m.quant_method for name, m in model.named_modules() if hasattr(m, "ptxgen_handle")}
    return {
        "logits": logits,
        "lines": lines,
        "built": dispatch._load.cache_info().misses - built,
        "nbytes": {name: method.nbytes for name, method in methods.items()},
        "fused": [name for name, module in model.named_modules() if type(module) is torch.nn.Identity],
    }


if __name__ == "__main__":
    Attention.forward, FusedMoERouter.select_experts = attend, route
    registry._run_in_subprocess = lambda inspect: inspect()  # which would import vLLM once more
    support._against_device = lambda device: None
    ptxgen.integrations.vllm.register()
    folder, rank, ranks = Path(sys.argv[1]), *map(int, sys.argv[2:])
    jobs = json.loads((folder / "jobs.json").read_text())
    torch.save({name: run(job, rank, ranks, folder) for name, job in jobs.items()}, folder / f"{rank}.pt")
