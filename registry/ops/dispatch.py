"""Running an op. The first call with some shapes chooses a kernel and checks it all; later ones only launch.

def rms_norm(x, weight, eps, *, out=None, device="auto"):
    return run(_choose, (eps,), device, x=x, weight=weight, out=out)

def _choose(call, eps):
    x = call.rows("x")
    call.whole("weight", "gamma", shape=x.trailing)
    call.result("out", "y", x.shape)
    return "RmsNorm", {"hidden_size": x.columns, "epsilon": eps, "dtype": x.dtype}
"""

import functools
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ptxgen.blocks.vectors import VECTOR_BYTES
from ptxgen.errors import UsageError
from ptxgen.registry.catalog import build
from ptxgen.registry.ops.call import Call
from ptxgen.registry.ops.placeholders import Placeholder
from ptxgen.runtime.calls import Bound, Staged
from ptxgen.runtime.devices import DeviceLike
from ptxgen.runtime.frameworks import BY_TYPE, framework_of
from ptxgen.runtime.manifest import Manifest
from ptxgen.runtime.manifest_reader import parse_manifest
from ptxgen.runtime.module import Module
from ptxgen.runtime.plan import CallPlan, inspect
from ptxgen.runtime.workspaces import Workspaces
from ptxgen.targets import Target
from ptxgen.utils import plugins
from ptxgen.utils.dynamo import DYNAMO, if_watched, never_inlined

Choice: TypeAlias = tuple[str, Mapping[str, Hashable]]
"""A variant's name and parameters. They key the kernel cache, so give size classes, not token counts."""

_MAX_KERNELS = 256
_MAX_SIGNATURES = 4096


@never_inlined
def run(
    choose: Callable[..., Choice],
    options: tuple[Hashable, ...],
    device: DeviceLike,
    scalars: Mapping[str, Any] | None = None,
    /,
    **arrays: Any,
) -> Any:
    """Launch an op's kernel, which `choose(call, *options)` picks on the first call with each signature.

    A signature is the options, and the arrays' types, shapes, strides and alignments.
    `scalars` are run-time arguments of the kernel, which may change from call to call for free.
    If any array is a `Placeholder`, the kernel is built and loaded but not launched.
    """
    if DYNAMO in sys.modules and (eagerly := if_watched(run)):
        return eagerly(choose, options, device, scalars, **arrays)
    key: list[Any] = [choose, options, device]
    given, addresses = [], []
    for name, array in arrays.items():
        if array is not None:
            framework = BY_TYPE.get(type(array)) or framework_of(array) or inspect(name, array)[0]
            try:
                signature, address = framework.peek(array)
            except Exception:
                inspect(name, array)  # says what is wrong with it
                raise
            key += name, signature, address % VECTOR_BYTES
            given.append(array)
            addresses.append(address)
    try:
        route = _routes.get(tuple(key))
    except TypeError:
        raise UsageError(
            f"options must be plain numbers or names, not {(*options, device)!r:.120}."
        ) from None
    if route is None:
        present = {name: array for name, array in arrays.items() if array is not None}
        if any(type(array) is Placeholder for array in given):
            return _Route(choose, options, device, scalars or {}, present).dry_run(given)
        if len(_routes) >= _MAX_SIGNATURES:
            _routes.clear()
        route = _routes[tuple(key)] = _Route(choose, options, device, scalars or {}, present)
    return route.launch(given, addresses, scalars)


@dataclass(frozen=True)
class _Loaded:
    module: Module
    manifest: Manifest
    workspaces: Workspaces
    pick_result: Callable[[dict[str, Any]], Any]


@functools.lru_cache(_MAX_KERNELS)
def _load(name: str, parameters: tuple[tuple[str, Hashable], ...], target: Target) -> _Loaded:
    kernel = build(name, target=target, **dict(parameters))
    manifest = parse_manifest(kernel.manifest)
    return _Loaded(Module(kernel.ptx), manifest, Workspaces(), manifest.result_picker())


class _Route:
    """The cached launch for one signature of an op. A view starts where its array does, so none is made."""

    def __init__(
        self,
        choose: Callable[..., Choice],
        options: tuple[Hashable, ...],
        device: DeviceLike,
        scalars: Mapping[str, Any],
        arrays: Mapping[str, Any],
    ) -> None:
        call = Call(arrays, device)
        name, parameters = choose(call, *options)
        self._request = request = name, tuple(parameters.items()), call.target
        self._kernel = kernel = _pinned.get(request) or _load(*request)
        self._result_shapes = call.results
        self._buffers = [call.buffers[name] for name in arrays]
        self._fixed = self._checked(call.scalars)
        self._plan = CallPlan(
            kernel.module,
            kernel.manifest,
            device,
            {call.buffers[name]: array for name, array in arrays.items()},
            self._fixed | self._checked(scalars),
            views={call.buffers[name]: view for name, view in call.views.items()},
            result_shapes=call.results,
        )

    def _checked(self, scalars: Mapping[str, Any]) -> dict[str, Any]:
        declared = self._kernel.manifest.scalars
        return {name: declared[name].check(value) for name, value in scalars.items()}

    def dry_run(self, given: list[Any]) -> Any:
        """Keep the kernel loaded for good, and give placeholders for the outputs that a launch would make."""
        _pinned[self._request], plan = self._kernel, self._plan
        arrays = dict(zip(self._buffers, given, strict=True))
        for name in plan.makers:
            layout = plan.on_host.get(name) or plan.layouts[name]
            arrays[name] = Placeholder.dense(layout, self._result_shapes.get(name, layout.shape))
        return self._kernel.pick_result(arrays)

    def launch(self, given: list[Any], addresses: list[int], scalars: Mapping[str, Any] | None) -> Any:
        kernel, plan, buffers = self._kernel, self._plan, self._buffers
        arrays, values = {}, self._fixed.copy()
        for index, name in enumerate(buffers):  # quicker than `dict(zip(...))` for so few
            arrays[name], values[name] = given[index], addresses[index]
        if scalars:
            values |= self._checked(scalars)
        bind = Staged if plan.on_host else Bound
        return bind(plan, kernel.workspaces, arrays, values, None, kernel.pick_result).launch()


_routes: dict[tuple[Any, ...], _Route] = {}
_pinned: dict[tuple[Any, ...], _Loaded] = {}
"""The kernels that were built ahead, which `_load` could forget before their first launch."""

# These caches know kernels and formats by name, so they are stale once a name is given a new definition.
plugins.on_replace += [_routes.clear, _pinned.clear, _load.cache_clear]
