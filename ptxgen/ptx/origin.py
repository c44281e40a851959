"""Finding the line of Python that a kernel's author wrote, for errors and the simulator's findings."""

import contextlib
import os
import sys
from types import FrameType

from ptxgen.errors import EmitError

_BUILDER = (os.path.dirname(__file__) + os.sep, contextlib.__file__)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TOOLKIT = (*_BUILDER, f"{_PACKAGE}blocks{os.sep}")


def author_frame(skipping: tuple[str, ...] = _BUILDER) -> FrameType:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(skipping):
        frame = frame.f_back
    return frame


def caller(skipping: tuple[str, ...] = _BUILDER) -> str:
    frame = author_frame(skipping)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def origin() -> str:
    """The kernel's own line and, if a building block emitted the instruction for it, that block's line."""
    own, nearest = caller((*_TOOLKIT, f"{_PACKAGE}epilogue{os.sep}")), caller()
    return own if own == nearest else f"{own} via {nearest.removeprefix(_PACKAGE)}"


def mistake(message: str, kind: type[EmitError] = EmitError) -> EmitError:
    """An error that points past the builder and its building blocks, at the kernel that used them."""
    return kind(f"{caller(_TOOLKIT)}: {message}")
