"""All the checking and working out that calls with the same types, shapes and strides have in common."""

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ptxgen.device import TENSOR_MAP_BYTES, Device, Launch, TensorMap
from ptxgen.errors import UsageError
from ptxgen.expr import RESIDENT_CLUSTERS, Size, leaves
from ptxgen.runtime import frameworks, streams
from ptxgen.runtime.devices import DeviceLike, device_name, resolve_device
from ptxgen.runtime.frameworks import Framework
from ptxgen.runtime.gpu import Gpu, Launcher
from ptxgen.runtime.layout import Layout, dense_strides, same_elements, share_bytes
from ptxgen.runtime.limits import check_launch, check_tensor_map
from ptxgen.runtime.manifest import Constant, Manifest, Step, Tiling, Workspace
from ptxgen.runtime.module import Module
from ptxgen.runtime.shapes import Shapes, evaluate
from ptxgen.utils.dynamo import graph_break

_REMEMBERED = 1024


@graph_break
def inspect(name: str, array: object) -> tuple[Framework, Layout]:
    framework = frameworks.framework_of(array)
    if framework is None:
        raise UsageError(
            f"{name} must be an array (numpy, torch, CuPy or DLPack), not {type(array).__name__}."
        )
    try:
        framework.peek(array)
        return framework, framework.layout(array)
    except UsageError as error:
        raise UsageError(f"{name} {error}.") from None
    except (RuntimeError, BufferError, TypeError, ValueError, KeyError, AttributeError) as error:
        raise UsageError(f"{name} cannot be read as a plain strided array: {error}") from error


class CallPlan:
    """What is left for each call is to make its outputs, check its addresses and pack its parameters.

    An op passes arrays of any rank: `views` says how the kernel sees each, from the same address, and
    `result_shapes` how the caller is to get the outputs that are made.
    """

    def __init__(
        self,
        module: Module,
        manifest: Manifest,
        device: DeviceLike,
        arrays: Mapping[str, Any],
        scalars: Mapping[str, Any],
        *,
        views: Mapping[str, Layout] | None = None,
        result_shapes: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        self.manifest = manifest
        check_complete(manifest, arrays, scalars)
        found = {name: inspect(name, arrays[name]) for name in manifest.buffers if name in arrays}
        if views:
            found = {name: (framework, views[name]) for name, (framework, _) in found.items()}
        given = {name: layout for name, (_, layout) in found.items()}
        self.device = _choose_device(device, given)
        self.gpu = self.device if isinstance(self.device, Gpu) else None
        self._check_target()

        shapes = Shapes(
            manifest, self.device, given, {n: scalars[n] for n in manifest.shaping & scalars.keys()}
        )
        self.layouts = shapes.layouts
        """How each buffer lies on the device."""
        self._plan_arrays(found, result_shapes or {})
        self.exported = {
            name: framework.peek(arrays[name])[0]
            for name, (framework, layout) in found.items()
            if framework is frameworks.DLPACK and 0 not in layout.shape
        }
        """The signature of each array that comes through DLPack, and is exported anew for each launch."""
        self._plan_stream(found, arrays)
        self._plan_addresses(given)
        self._plan_launches(module, shapes.sizes)
        self._plan_parameters(shapes.sizes, scalars)

    def _check_target(self) -> None:
        target, gpu = self.manifest.target, self.gpu
        if target and gpu and not target.runs_on(gpu.capability):
            raise UsageError(
                f"{self.manifest.kernel} was built for {target}, which the {gpu.name} (compute capability "
                f"{gpu.capability[0]}.{gpu.capability[1]}) cannot run. Build it for the target 'native'."
            )

    def _plan_arrays(
        self, found: Mapping[str, tuple[Framework, Layout]], result_shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self.on_host = {name: layout for name, (_, layout) in found.items() if layout.device is None}
        self.borrowed = [name for name, (f, layout) in found.items() if f.borrowed and layout.device]
        self.leader = next(iter(found), "")
        """The array whose framework the missing outputs join."""
        framework, like = found.get(self.leader, (frameworks.NUMPY, None))
        self.lend = framework.lender(self.gpu) if self.gpu and like and like.device else None
        self.makers = {}
        for name in self.manifest.outputs:
            if name not in found:
                layout = self.layouts[name]
                if like is None or like.device is None:
                    strides = dense_strides(layout.shape, layout.dtype.bytes)
                    layout = self.on_host[name] = replace(layout, strides=strides, device=None)
                if (shape := result_shapes.get(name)) is not None:
                    assert layout.dense, f"the kernel would pad the rows of {name}"
                    layout = replace(layout, shape=shape, strides=dense_strides(shape, layout.dtype.bytes))
                self.makers[name] = framework.maker(layout, name)

    def _plan_stream(self, found: Mapping[str, tuple[Framework, Layout]], arrays: Mapping[str, Any]) -> None:
        getters: dict[object, Callable[[], int]] = {}
        for name, (framework, layout) in found.items():
            if self.gpu and layout.device and (getter := framework.stream_getter(arrays[name], self.gpu)):
                getters[name if framework.borrowed else framework] = getter
        self.owners_stream = _agreed_stream(list(getters.values()))

    def _plan_addresses(self, given: Mapping[str, Layout]) -> None:
        buffers = self.manifest.buffers
        filled = {name: layout for name, layout in given.items() if 0 not in layout.shape}
        for name, layout in filled.items():
            if buffers[name].written and not layout.writable and name in self.exported:
                raise unwritable_export(name)
            if buffers[name].written and (not layout.writable or layout.repeats_elements):
                fault = "repeats its elements" if layout.writable else "is read-only"
                raise UsageError(f"{name} is written by the kernel, but {fault}. Pass a copy.")
        self._alignments = [
            (name, self.manifest.alignment(buffers[name])) for name, layout in filled.items() if layout.device
        ]
        # Two arrays can meet only if the distance from the first to the second is between these two.
        self._pairs = [
            (a, b, filled[a].bounds[0] - filled[b].bounds[1], filled[a].bounds[1] - filled[b].bounds[0])
            for a, b in itertools.combinations(filled, 2)
            if (buffers[a].written or buffers[b].written) and filled[a].device is filled[b].device
        ]
        self._given = filled
        self._allowed: set[tuple[str, str, int]] = set()

    def check_addresses(self, addresses: Mapping[str, int]) -> None:
        for name, alignment in self._alignments:
            if addresses[name] % alignment:
                self.check_alignments(addresses)
        for a, b, low, high in self._pairs:
            distance = addresses[b] - addresses[a]
            if low < distance < high and (a, b, distance) not in self._allowed:
                self._check_overlap(a, b, distance)

    def check_alignments(self, addresses: Mapping[str, int]) -> None:
        """Check the alignment of each array in `addresses`."""
        for name, alignment in self._alignments:
            if past := addresses.get(name, 0) % alignment:
                raise UsageError(
                    f"{name} must start at a multiple of {alignment} bytes, but is {past} past one. "
                    "Pass a copy, which will."
                )

    def _check_overlap(self, a: str, b: str, distance: int) -> None:
        buffers, layouts = self.manifest.buffers, (self._given[a], self._given[b])
        may_alias = a in buffers[b].may_alias or b in buffers[a].may_alias
        if not (may_alias and same_elements(*layouts, distance)) and share_bytes(*layouts, distance):
            output, other = (b, a) if buffers[b].written else (a, b)
            cure = f"Pass exactly {other}, or a separate array" if may_alias else "Pass a separate array"
            raise UsageError(f"{output} is written by the kernel, but overlaps {other}. {cure}.")
        if len(self._allowed) < _REMEMBERED:
            self._allowed.add((a, b, distance))

    def _plan_launches(self, module: Module, sizes: Mapping[str, int]) -> None:
        self.functions: list[Any] = []
        self.launchers: list[Callable[[bytes, int], None]] = []
        self.workspaces: list[tuple[Workspace, int]] = []
        outputs = self.manifest.outputs
        if outputs and all(0 in self.layouts[name].shape for name in outputs) and self.manifest.target:
            return

        def value(size: Size, step: Step) -> int:
            if RESIDENT_CLUSTERS not in leaves(size):
                return evaluate(size, sizes)
            count = self.device.resident_clusters(module.function(self.device, step.entry), step.launch)
            if not count:
                raise UsageError(f"not one CTA of {step.entry} fits on the {self.device.name}.")
            return evaluate(size, {**sizes, RESIDENT_CLUSTERS.name: count})

        for step in self.manifest.steps:
            check_launch(step.entry, step.launch)
            x, y, z = (value(size, step) for size in step.grid)
            if 0 not in (x, y, z):
                launch = replace(step.launch, grid=(x, y, z))
                check_launch(step.entry, launch)
                self._add_launch(module.function(self.device, step.entry), launch)
        if self.launchers:
            persistent = self.manifest.steps[self.manifest.persistent_step]
            for workspace in self.manifest.of_kind(Workspace).values():
                self.workspaces.append((workspace, max(0, value(workspace.bytes, persistent))))

    def _add_launch(self, function: Any, launch: Launch) -> None:
        self.functions.append(function)
        if self.gpu:
            self.launchers.append(Launcher(self.gpu, function, launch, self.manifest.parameter_bytes))
        else:
            self.launchers.append(functools.partial(self.device.launch, function, launch))

    def _plan_parameters(self, sizes: Mapping[str, int], scalars: Mapping[str, Any]) -> None:
        manifest = self.manifest
        self.constants: dict[str, Any] = {name: c.data for name, c in manifest.of_kind(Constant).items()}
        """The parameters that are the same in every call."""
        self.constants |= dict.fromkeys(manifest.of_kind(Workspace), 0)
        for name, scalar in manifest.scalars.items():
            if name in manifest.shaping:
                self.constants[name] = sizes[name]
            elif name not in scalars:
                self.constants[name] = scalar.check(scalar.default)
        self.encoders = []
        for name, tiling in manifest.of_kind(Tiling).items():
            self.constants[name] = bytes(TENSOR_MAP_BYTES)
            if self.launchers and (encoder := _encoder(self.device, tiling, sizes)):
                self.encoders.append((name, tiling.buffer, encoder))

        passed, fields, end = [], "<", 0
        for argument in manifest.arguments:
            if argument.offset is not None:
                passed.append(argument.name)
                fields += f"{argument.offset - end}x{argument.code}"
                end = struct.calcsize(fields)
        self.pack = _packer(struct.Struct(f"{fields}{manifest.parameter_bytes - end}x").pack, passed)
        """Makes the parameter block from every argument's value."""

    def stream(self, given: Any) -> int:
        """The stream that was given, or entered with `with`, or else the one that the arrays' owner is on."""
        if given is not None:
            return streams.stream_handle(given, self.device)
        if streams.entered.streams and (entered := streams.entered_stream(self.device)) is not None:
            return entered
        return self.owners_stream()


def unwritable_export(name: str) -> UsageError:
    return UsageError(
        f"{name} is written by the kernel, but is read-only, as JAX's arrays are, or is exported as a copy. "
        "Leave it out to get a new array, or pass one that may change."
    )


def _packer(pack: Callable[..., bytes], names: list[str]) -> Callable[[Mapping[str, Any]], bytes]:
    if len(names) < 2:
        return lambda values: pack(*(values[name] for name in names))
    pick = operator.itemgetter(*names)  # the quickest way, but it gives a tuple only for two names or more
    return lambda values: pack(*pick(values))


def check_complete(manifest: Manifest, arrays: Mapping[str, Any], scalars: Mapping[str, Any]) -> None:
    missing = [name for name, b in manifest.buffers.items() if b.direction != "out" and name not in arrays]
    for name, scalar in manifest.scalars.items():
        if name not in scalars and name not in manifest.shaping and scalar.default is None:
            missing.append(name)
    if missing:
        raise UsageError(f"{manifest.kernel} needs {', '.join(missing)}: pass {missing[0]}= by name.")


def _choose_device(asked: DeviceLike, given: Mapping[str, Layout]) -> Device:
    devices = {layout.device: name for name, layout in given.items() if layout.device}
    if not devices:
        return resolve_device(asked)
    (device, name), *others = devices.items()
    if others:
        other, other_name = others[0]
        raise UsageError(
            f"{name} is on {device_name(device)}, but {other_name} is on another device, "
            f"{device_name(other)}. Move them to one."
        )
    loose = ("auto", device_name(device).partition(":")[0])
    if (isinstance(asked, Device) or device_name(asked) not in loose) and resolve_device(asked) is not device:
        raise UsageError(
            f"{name} is on {device_name(device)}, but the call asks for another device, "
            f"{device_name(asked)}. Move the array, or leave `device` out."
        )
    return device


def _agreed_stream(getters: list[Callable[[], int]]) -> Callable[[], int]:
    def agreed() -> int:
        handles = {getter() for getter in getters}
        if len(handles) > 1:
            raise UsageError("the arrays' owners are on different streams. Order them, and pass stream=.")
        return handles.pop()

    if not getters:
        return int  # the quickest function that gives 0, the default stream
    return getters[0] if len(getters) == 1 else agreed


def _encoder(device: Device, tiling: Tiling, sizes: Mapping[str, int]) -> Callable[[int], bytes] | None:
    """A function that encodes the tensor map for a buffer's address. An empty buffer has no map."""
    dims, strides = (tuple(evaluate(size, sizes) for size in part) for part in (tiling.dims, tiling.strides))
    if 0 in dims:
        return None
    check_tensor_map(tiling, dims, strides)

    @functools.lru_cache(_REMEMBERED)
    def encode(address: int) -> bytes:
        return device.encode(TensorMap(address, tiling.dtype, dims, strides, tiling.box, tiling.swizzle))

    return encode
