"""From transformers' masks to the options of `ops.attention`.

transformers describes a mask by a function that models compose freely. So the mask is worked out once for all
layers, and options are accepted only if they give the same mask back.
"""

from typing import Any, NamedTuple

import torch
from transformers import MODEL_MAPPING
from transformers.masking_utils import sdpa_mask

from ptxgen import UsageError

_MASK_EDITS = {
    "getitem", "setitem", "add", "radd", "iadd", "sub", "rsub", "mul", "rmul", "eq", "ne", "lt", "le", "gt",
    "ge", "invert", "and", "or", "bool", "float", "where", "masked_fill", "cat", "pad", "repeat",
    "repeat_interleave", "expand", "view", "reshape", "squeeze",
}  # fmt: skip
"""The tensor methods that models apply to masks, named without underscores."""


class VisibleKeys(NamedTuple):
    """The keys from `start` up to `end` of each sequence, and the rules that hide some from a query."""

    start: torch.Tensor
    end: torch.Tensor
    """Under a causal mask, the last query has the position of the key before `end`."""
    causal: bool = False
    window: int = 0
    chunk: int = 0

    @staticmethod
    def unpadded(batch: int, queries: int, keys: int, causal: bool, device: Any) -> "VisibleKeys":
        """As in torch's attention with no mask, a causal prompt starts at the first key."""
        causal = causal and queries > 1
        start = torch.zeros(batch, dtype=torch.int32, device=device)
        return VisibleKeys(start, start + (queries if causal else keys), causal)

    def as_mask(self, queries: int, keys: int) -> torch.Tensor:
        start, end = self.start[:, None, None], self.end[:, None, None]
        key = torch.arange(keys, device=start.device)
        position = end + torch.arange(-queries, 0, device=start.device)[:, None]
        sees = (key >= start) & (key <= position if self.causal else key < end)
        if self.window:
            sees &= key > position - self.window
        if self.chunk:
            sees &= (key - start) // self.chunk == (position - start) // self.chunk
        return sees.expand(-1, queries, -1)

    def packed(self) -> torch.Tensor:
        """Pack this into a tensor of four axes, since no other mask reaches the layers unchanged.

        The options that are compiled into a kernel go in its shape, where they can be read with no wait for
        the GPU, and under `torch.compile`.
        """
        columns = torch.stack([self.start, self.end, self.end][: 2 + self.causal], 1).int()
        return columns[:, :, None, None].expand(-1, -1, 1 + self.window, 1 + self.chunk)

    @staticmethod
    def of(mask: torch.Tensor) -> "VisibleKeys":
        """Read the mask that a layer is given: the result of `packed`, or a mask of the caller's own."""
        mask = _unsealed(mask)
        if mask.ndim == 4 and mask.dtype == torch.int32 and mask.shape[1] in (2, 3):
            _, columns, window, chunk = mask.shape
            return VisibleKeys(mask[:, 0, 0, 0], mask[:, 1, 0, 0], columns == 3, window - 1, chunk - 1)
        if mask.ndim != 4 or mask.shape[1] != 1:
            raise _refusal(f"a mask of shape {tuple(mask.shape)}")
        if mask.dtype == torch.bool:
            return _recognised(mask[:, 0])
        if not mask.is_floating_point() or ((mask != 0) & (mask > torch.finfo(mask.dtype).min)).any():
            raise _refusal("a mask that adds a bias to the scores")
        return _recognised(mask[:, 0] == 0)


class _SealedMask(torch.Tensor):  # type: ignore[misc]
    """The result of `packed`, which may be copied and moved, but not computed with as if it were a mask."""

    contents: torch.Tensor
    """The same as a plain tensor. Only that enters a compiled graph, which may not take a subclass."""

    @staticmethod
    def of(mask: torch.Tensor) -> torch.Tensor:
        sealed = mask.as_subclass(_SealedMask)
        sealed.contents = mask
        return sealed

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        if name in _MASK_EDITS:
            raise UsageError(
                'this model edits its attention mask, so it cannot take attn_implementation="ptxgen".'
            )
        if name in ("contiguous", "to", "clone") and isinstance(args[0], cls):
            return cls.of(function(*map(_unsealed, args), **kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def _unsealed(value: Any) -> Any:
    return value.contents if isinstance(value, _SealedMask) else value


def create_mask(**described: Any) -> torch.Tensor:
    """The mask is never None, since a layer that does not call our attention would then mask nothing.

    A prompt's mask is sealed. A model that edits masks is refused there, so the steps after it need no seal.
    """
    mask = _packed_mask(**described)
    is_prompt = described["q_length"] > 1 or described["kv_length"] == 1
    return _SealedMask.of(mask) if is_prompt and not torch.compiler.is_compiling() else mask


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _packed_mask(**described: Any) -> torch.Tensor:
    _require_interface(type(described.get("config")))
    if (mask := sdpa_mask(**described)) is None:
        causal = described.get("allow_is_causal_skip", True)
        sizes = described["batch_size"], described["q_length"], described["kv_length"]
        return VisibleKeys.unpadded(*sizes, causal, described.get("device")).packed()
    is_padded = described.get("attention_mask") is not None
    return _recognised(mask[:, 0], described.get("local_size") or 0, is_padded).packed()


def _require_interface(config: type) -> None:
    """transformers accepts our name for any model, even one whose layers do their own arithmetic."""
    model = MODEL_MAPPING.get(config, None)
    if not getattr(model, "_can_set_attn_implementation", lambda: True)():
        raise UsageError(
            f'{model.__name__} has attention of its own, so it cannot take attn_implementation="ptxgen".'
        )


def _recognised(mask: torch.Tensor, local_size: int = 0, is_padded: bool = False) -> VisibleKeys:
    """With `is_padded`, queries after a sequence's last visible key are padding, and may see anything."""
    batch, queries, keys = mask.shape
    key, seen = torch.arange(keys, device=mask.device), mask.any(1)
    start, end = key.where(seen, keys).amin(1), (key + 1).where(seen, 0).amax(1)
    if torch.equal((span := VisibleKeys(start, end)).as_mask(queries, keys), mask):
        return span
    # Padding hides keys but moves no query, so the query that sees furthest ahead shows where they all are.
    last_seen = keys - mask.any(0).flip(1).byte().argmax(1)
    ends = last_seen + torch.arange(queries - 1, -1, -1, device=mask.device)
    diagonal_end = ends.where(mask.any(2).any(0), 0).amax()
    for window, chunk in dict.fromkeys([(local_size, 0), (0, local_size), (0, 0)]):
        causal = VisibleKeys(start, diagonal_end.expand(batch), True, window, chunk)
        found = causal.as_mask(queries, keys)
        if is_padded:
            found = found & (key < end[:, None, None])
        if diagonal_end <= keys and torch.equal(found, mask):
            return causal
    raise _refusal("this mask, which may have padding between tokens, packed sequences or blocks of images")


def _refusal(what: str) -> UsageError:
    return UsageError(
        f'attn_implementation="ptxgen" cannot express {what}. It takes full, causal, sliding and chunked '
        'masks with padding at either end. Pad on the left to generate, or use "sdpa".'
    )
