"""The peers of `ops.moe`: the two grouped products alone, with no sort, no activation and no weighted sum."""

import json
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.sweep.cases import Entrant
from benchmarks.sweep.experts import Experts, MoeInputs
from benchmarks.sweep.matmul_peers import humming_layer
from benchmarks.sweep.products import picked, require_close
from ptxgen.registry.quantize.weight import layer_in


def products(p: MoeInputs) -> Entrant:
    return (_humming if layer_in(p.down.w.scheme) else _torch)(p)


def _torch(p: MoeInputs) -> Entrant:
    (x, ids), hidden = p.pairs, p.hidden().bfloat16()
    ids, order = ids.sort(stable=True)
    x, hidden, ends = x[order], hidden[order], ids.bincount(minlength=len(p.down.rows)).cumsum(0).int()

    def both(x: torch.Tensor, hidden: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> Any:
        return [torch._grouped_mm(a, w.transpose(1, 2), offs=ends) for a, w in ((x, gate_up), (hidden, down))]

    def check(results: Any) -> None:
        require_close(results[0], p.gate_up.times(x, ids), p.limit)
        require_close(results[1], p.down.times(hidden, ids), p.limit)

    return p.entrant(both, check, x=x, hidden=hidden, gate_up=p.gate_up.w.w, down=p.down.w.w)


def _humming(p: MoeInputs) -> Entrant:
    hidden = p.hidden().bfloat16()
    first, first_values, first_buffers = _humming_product(p, p.gate_up, p.ids.shape[1])
    second, second_values, second_buffers = _humming_product(p, p.down, 1)

    def both(x: torch.Tensor, hidden: torch.Tensor, **named: torch.Tensor) -> Any:
        own = [{name[1:]: tensor for name, tensor in named.items() if name[0] == side} for side in "01"]
        return first(x, **own[0]), second(hidden, **own[1])

    def check(results: Any) -> None:
        require_close(results[0], p.gate_up.times(*p.pairs, first_values), p.limit)
        require_close(results[1], p.down.times(hidden, p.pairs[1], second_values), p.limit)

    buffers = {
        f"{i}{name}": t for i, each in enumerate((first_buffers, second_buffers)) for name, t in each.items()
    }
    return p.entrant(both, check, x=p.x, hidden=hidden, **buffers)


def _humming_product(p: MoeInputs, w: Experts, top_k: int) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
    """In its indexed form, which vLLM uses: the function, the values of its weights, and its buffers."""
    from humming.forward import humming_forward
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    ours, (experts, n) = layer_in(w.w.scheme), w.rows.shape
    layer = humming_layer(ours, n, w.distinct, num_experts=experts)
    schema = layer.weight_schema
    few = schema.quant_tensor(w.distinct, schema, p.x.dtype)
    values = schema.dequant_tensors(few)
    for name, parameter in layer.named_parameters():
        rows = w.rows[:, :: ours.block] // ours.block if name == "weight_scale" else w.rows
        parameter.data = picked(few[name], rows) if few[name].ndim == 2 else few[name].repeat(experts)
    layer.transform()
    config, locks = layer.humming_config, layer.locks
    tuning = get_heuristics_config(config, shape_m=p.ids.numel(), gemm_type="indexed")
    _, _, *tables = generate_moe_tensors(p.ids, experts, "indexed", tuning["block_shape"][0])
    settings = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True))
    settings |= {"compute_config": json.dumps({"gemm_type": "indexed"}), "tuning_config": json.dumps(tuning)}

    def product(x: torch.Tensor, **buffers: torch.Tensor) -> torch.Tensor:
        return humming_forward(config, x, locks=locks, top_k=top_k, **settings, **buffers)

    return product, values, {name: parameter.data for name, parameter in layer.named_parameters()}
