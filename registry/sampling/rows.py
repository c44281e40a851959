"""Arrays beside a sampling kernel's rows that have a row of their own for each."""

from typing import Any

from ptxgen.registry.common.row_options import Buffers


def side_layout(buffers: Buffers, name: str, length: int, multiple_of: int = 1) -> dict[str, Any]:
    """The shape and strides of such an array. It is strided if the kernel's own rows are."""
    layout = buffers.rows.layout(name, (length,), multiple_of)
    if buffers.p.strided and not buffers.p.row_axes:
        layout["strides"] = buffers.b.size(f"{name}_stride", multiple_of=multiple_of), 1
    return layout
