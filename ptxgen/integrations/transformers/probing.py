"""Running a copy of a module, to find what it computes.

transformers has a copy of each norm and each kind of layer for every model, and some differ by one line.
So a name proves nothing. A copy of the module runs on the CPU with small random weights, and must give the
numbers of a form that our kernels have. One that fails in any way is not recognised.
"""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

Form = TypeVar("Form")

MAGNITUDES = (1e-4, 1e-2, 1.0, 1e1, 1e3, 1e5)
"""The magnitudes of the probing inputs. An eps shows at the smallest, and a clamp at the largest."""
_TOLERANCE = 2e-5
"""Above f32's rounding, and below the difference between GELU and its tanh form."""
PROBE_HIDDEN_SIZE = 4


def probe(recognise: Callable[[Any], Form | None]) -> Callable[[Any], Form | None]:
    @functools.wraps(recognise)
    def guarded(module: torch.nn.Module) -> Form | None:
        with (
            torch.no_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng([]),
            _no_advice_on_kernels(),
        ):
            torch.default_generator.manual_seed(0)
            with contextlib.suppress(Exception):  # it is the model's code, on inputs that it may not expect
                return None if any(map(is_patched, module.modules())) else recognise(module)
        return None

    return guarded


@contextlib.contextmanager
def _no_advice_on_kernels() -> Iterator[None]:
    """transformers would log that its slow code is running, which is true only of the probe."""
    logger: Any = logging.getLogger("transformers.integrations.hub_kernels")
    logger.warning_once = lambda *_, **__: None
    try:
        yield
    finally:
        vars(logger).pop("warning_once", None)


def is_patched(module: torch.nn.Module) -> bool:
    """Whether this instance has a `forward` of its own, other than a hub kernel or accelerate's hook."""
    own = vars(module)
    forward = own.get("_old_forward" if "_hf_hook" in own else "forward")
    is_unchanged = forward is None or getattr(forward, "__func__", None) is type(module).forward
    return not (is_unchanged or "_kernel_repo" in own)


def with_weights(module: torch.nn.Module, **parameters: torch.Tensor) -> Any:
    """A shallow copy on the CPU that runs its class's `forward`, for inference."""
    twin = copy.copy(module)
    vars(twin).pop("forward", None)
    vars(twin).update(
        parameters,
        training=False,
        _buffers={name: buffer.cpu() for name, buffer in module.named_buffers(recurse=False)},
        _modules={name: with_weights(child) for name, child in module.named_children()},
    )
    return twin


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float32)


def agree(got: torch.Tensor, expected: torch.Tensor) -> bool:
    alike = got.shape == expected.shape and got.dtype == expected.dtype
    return bool(alike and (got - expected).double().norm() <= _TOLERANCE * expected.double().norm())
