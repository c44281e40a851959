"""Functions on arrays that choose their own kernel. `docs/ops.md` describes them."""

__all__: list[str] = []
