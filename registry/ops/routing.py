"""The router of a mixture of experts."""

from typing import Any

from ptxgen.registry.ops.call import Call
from ptxgen.registry.ops.dispatch import Choice, run
from ptxgen.runtime.devices import DeviceLike


def route(logits: Any, top_k: int, *, normalize: bool = True, device: DeviceLike = "auto") -> Any:
    """Each token's `top_k` best experts, best first: int32 `ids` and f32 `weights`, both `[..., top_k]`.

    The weights are a softmax over the chosen experts' logits or, without `normalize`, over all.
    """
    return run(_route, (top_k, normalize), device, logits=logits)


def _route(call: Call, top_k: int, normalize: bool) -> Choice:
    dtype, logits = call.dtype("logits"), call.rows("logits")
    call.results = dict.fromkeys(("ids", "weights"), (*logits.leading, top_k))
    sizes = {"experts": logits.columns, "top_k": top_k}
    return "TopKRouting", sizes | {"normalize": normalize, "dtype": dtype, "strided": not logits.dense}
