"""Finding the line of Python that a kernel's author wrote, for errors and the simulator's findings."""

import contextlib
import os
import sys
from collections.abc import Hashable
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType

from ptxgen.errors import EmitError, UnsupportedError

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


class CallSites:
    """Tells apart the chains of calls that emit, from the function that made the builder inwards."""

    def __init__(self) -> None:
        self._outermost = author_frame(_TOOLKIT).f_code
        self._seen: dict[tuple[int, ...], tuple[str, Hashable]] = {}
        self._numbers: dict[Hashable, int] = {}
        self._calls: dict[tuple[int, int], Hashable] = {}
        self._alive: list[CodeType] = []
        """Code objects are slow to hash, so keys hold their `id`s, which this keeps from being reused."""

    def here(self) -> tuple[str, Hashable]:
        """The caller's `origin`, and a number for its chain of calls."""
        frame: FrameType | None = sys._getframe(1)
        codes, offsets = [], []
        while frame:
            codes.append(code := frame.f_code)
            offsets.append(frame.f_lasti)
            frame = None if code is self._outermost else frame.f_back
        key = (*map(id, codes), *offsets)
        if key not in self._seen:
            chain = tuple(map(self._call, codes, offsets))
            self._seen[key] = origin(), self._numbers.setdefault(chain, len(self._numbers))
        return self._seen[key]

    def _call(self, code: CodeType, offset: int) -> Hashable:
        key = id(code), offset
        if key not in self._calls:
            self._alive.append(code)
            self._calls[key] = id(code), _span(code, offset)
        return self._calls[key]


@lru_cache(maxsize=8192)
def _span(code: CodeType, offset: int) -> Hashable:
    """A call's position in the source. Its bytecode offset would not do: that moves as Python specialises."""
    return next(islice(code.co_positions(), offset // 2, None), None)


def mistake(message: str, kind: type[EmitError] = EmitError) -> EmitError:
    """An error that points past the builder and its building blocks, at the kernel that used them."""
    where = caller(_TOOLKIT)
    # If one of our own kernels needs a later target, its line is of no use to whoever asked for it.
    is_ours = issubclass(kind, UnsupportedError) and where.startswith(_PACKAGE)
    return kind(message if is_ours else f"{where}: {message}")
