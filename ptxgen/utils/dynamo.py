"""Making a build or a launch a graph break for `torch.compile`, without importing torch.

Dynamo, its front end, would otherwise trace into the builder and the launcher, which it cannot follow.
`torch.compiler.disable` is the cure, but it needs torch and slows every call, so it is applied only to calls
that Dynamo is watching.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

DYNAMO = "torch._dynamo"

_Function = TypeVar("_Function", bound=Callable[..., Any])


def graph_break(function: _Function) -> _Function:
    """Under `torch.compile` the function runs eagerly, and so does all that it calls."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if DYNAMO in sys.modules and (eagerly := if_watched(call)):
            return eagerly(*arguments, **keywords)
        return function(*arguments, **keywords)

    return cast(_Function, never_inlined(call))


def never_inlined(function: _Function) -> _Function:
    """Dynamo ends its graph at a call to a function with this mark, which `torch.compiler.disable` sets.

    A function for which a wrapper costs too much takes this mark, and begins as `graph_break`'s wrapper does.
    """
    vars(function)["_torchdynamo_disable"] = True
    return function


@never_inlined
def if_watched(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """The function with Dynamo turned off, or None if it is off already."""
    # Swapping is the one way to read this thread's frame hook that every release of torch 2 has.
    swap = _hook_swapper()
    swap(hook := swap(None))
    if hook is None:
        return None
    # Dynamo would compile the function's first lines again for each shape of its arguments.
    sys.modules[f"{DYNAMO}.eval_frame"].skip_code(function.__code__)
    return _disabled(function)


@functools.cache
def _hook_swapper() -> Any:
    return sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame


@functools.cache
def _disabled(function: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], sys.modules["torch"].compiler.disable(function))
