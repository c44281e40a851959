"""PTX and its manifest: a kernel that can be called."""

import struct
import sys
from collections.abc import Mapping
from typing import Any, cast

from ptxgen.errors import UsageError
from ptxgen.runtime.calls import Bound, Staged
from ptxgen.runtime.devices import DeviceLike
from ptxgen.runtime.frameworks import BY_TYPE, framework_of
from ptxgen.runtime.manifest import Manifest
from ptxgen.runtime.manifest_reader import parse_manifest
from ptxgen.runtime.module import Module
from ptxgen.runtime.plan import CallPlan, inspect
from ptxgen.runtime.workspaces import Workspaces
from ptxgen.utils.dynamo import DYNAMO, graph_break, if_watched, never_inlined
from ptxgen.utils.names import look_up

_MAX_PLANS = 512


class Program:
    """Launches PTX as its manifest says, knowing nothing else about it.

    `origins` maps PTX line numbers to the Python lines that emitted them, for the simulator's findings.
    """

    def __init__(
        self, ptx: str, manifest: Mapping[str, Any], origins: Mapping[int, str] | None = None
    ) -> None:
        self.declared = parse_manifest(manifest)
        self._module = Module(ptx, origins)
        _check_agreement(self._module, self.declared)
        self._names = (self.declared.buffers, self.declared.scalars, self.declared.shaping)
        self._result = self.declared.result_picker()
        self._workspaces = Workspaces()
        self._plans: dict[tuple[Any, ...], CallPlan] = {}

    @never_inlined
    def __call__(self, /, device: DeviceLike = "auto", stream: Any = None, **arguments: Any) -> Any:
        """Launch with buffers and scalars by name. Returns the one output, or a named tuple of them."""
        if DYNAMO in sys.modules and (eagerly := if_watched(Program.__call__)):
            return eagerly(self, device, stream, **arguments)
        return self._bind(device, stream, arguments).launch()

    @graph_break
    def bind(self, /, device: DeviceLike = "auto", stream: Any = None, **arguments: Any) -> Bound:
        """Check the arguments and make the missing outputs now; calling the result only launches."""
        return self._bind(device, stream, arguments).watch_tensors()

    def stage(self, device: DeviceLike, arguments: Mapping[str, Any], guard: int = 0) -> Staged:
        """`bind` for checking and timing, which look at the device's copies of the host's arrays."""
        return cast(Staged, self._bind(device, None, arguments, guard))

    def _bind(
        self, device: DeviceLike, stream: Any, arguments: Mapping[str, Any], guard: int | None = None
    ) -> Bound:
        """Every call comes through here, so it only finds the plan for its signature, or has one made."""
        buffers, scalars, shaping = self._names
        key: list[Any] = [device]
        arrays, values = {}, {}
        for name, value in arguments.items():
            if name in buffers:
                if value is None:
                    continue
                framework = BY_TYPE.get(type(value)) or framework_of(value) or inspect(name, value)[0]
                try:
                    signature, values[name] = framework.peek(value)
                except Exception:
                    inspect(name, value)  # says what is wrong with it
                    raise
                arrays[name] = value
            elif name in scalars:
                values[name] = scalars[name].check(value)
                signature = (values[name],) if name in shaping else ()
            else:
                return self._bind(device, stream, self.respell(arguments), guard)
            key += name, signature
        plan = self._plans.get(tuple(key))
        if plan is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            given = {name: value for name, value in values.items() if name in scalars}
            plan = self._plans[tuple(key)] = CallPlan(self._module, self.declared, device, arrays, given)
        if plan.on_host or guard is not None:
            return Staged(plan, self._workspaces, arrays, values, stream, self._result, guard=guard or 0)
        return Bound(plan, self._workspaces, arrays, values, stream, self._result)

    def respell(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments under their declared names. An unknown one is refused."""
        names = {name: name for name in (*self.declared.buffers, *self.declared.scalars)}
        respelt = {}
        for given, value in arguments.items():
            name = names.get(given) or look_up(f"{self.declared.kernel} argument", given, names)
            if name in respelt:
                raise UsageError(f"{name} is given twice, once as {given}.")
            respelt[name] = value
        return respelt


def _check_agreement(module: Module, manifest: Manifest) -> None:
    offsets = [
        (argument.offset or 0, struct.calcsize(f"<{argument.code}")) for argument in manifest.arguments
    ]
    for step in manifest.steps:
        declared = [(parameter.offset, parameter.size) for parameter in module.parameters(step.entry)]
        if declared != offsets or any(offset + size > manifest.parameter_bytes for offset, size in offsets):
            raise UsageError(
                f"the manifest's arguments are not the parameters of {step.entry}: their offsets and "
                f"sizes are {offsets} in {manifest.parameter_bytes} bytes, but the PTX has {declared}. "
                "Emit the two together."
            )
