"""An NVIDIA GPU as a `Device`. It works in the primary context, which torch, CuPy and JAX share."""

import ctypes
import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ptxgen.device import TENSOR_MAP_BYTES, Device, Launch, TensorMap
from ptxgen.dtypes import Array, DType
from ptxgen.errors import DeviceError, UsageError
from ptxgen.runtime import driver
from ptxgen.runtime.module import Parameter, cuda_needed, parse_entries
from ptxgen.targets import PORTABLE_CLUSTER_CTAS, STATIC_SHARED_BYTES
from ptxgen.utils.logs import quote_lines

_LOG_BYTES = 16384
_COMPILE_FAILURES = {200, 209, 218, 222}
_FLOAT_MAP_TYPES = {"f16": "FLOAT16", "bf16": "BFLOAT16", "f32": "FLOAT32", "f64": "FLOAT64"}
_SIGNED_MAP_TYPES = {"s32": "INT32", "s64": "INT64"}


class Gpu(Device):
    """Get one from `resolve_device`, which keeps a single object for each GPU."""

    def __init__(self, ordinal: int) -> None:
        count = driver.call("cuDeviceGetCount")
        if not 0 <= ordinal < count:
            raise driver.NoGpuError(f"there is no cuda:{ordinal}; the driver sees {count} GPU(s).")
        self.ordinal = ordinal
        self._handle = driver.call("cuDeviceGet", ordinal)
        self.name = driver.call("cuDeviceGetName", 256, self._handle).split(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.capability = (major, minor)
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.driver_version = driver.version()

    def __repr__(self) -> str:
        return f"cuda:{self.ordinal}"

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.call("cuDeviceGetAttribute", attribute, self._handle))

    @cached_property
    def context(self) -> Any:
        return driver.call("cuDevicePrimaryCtxRetain", self._handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make our context current, and restore the previous one after, since it sets torch's device."""
        previous = driver.call("cuCtxGetCurrent")
        if int(previous) != int(self.context):
            driver.call("cuCtxSetCurrent", self.context)
        try:
            yield
        finally:
            if int(previous) not in (0, int(self.context)):
                driver.api().cuCtxSetCurrent(previous)

    def call(self, name: str, *arguments: Any) -> Any:
        with self.current():
            return driver.call(name, *arguments)

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        """Allow calls, such as allocating, that would otherwise spoil a graph capture under way."""
        relaxed = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.current():
            previous = driver.call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                driver.api().cuThreadExchangeStreamCaptureMode(previous)

    def release(self, name: str, handle: Any) -> None:
        """Free a driver object. The garbage collector may call this at any moment, even in a capture."""
        with self.outside_capture():
            driver.call(name, handle)

    def synchronize(self) -> None:
        """Wait for the work of every stream."""
        self.call("cuCtxSynchronize")

    def allocate(self, nbytes: int, label: str = "", *, constant: bool = False) -> int:
        with self.outside_capture():
            status, address = driver.api().cuMemAlloc(max(nbytes, 1))
        if status:
            raise driver.failure(f"allocating {nbytes:,} bytes for {label or 'an array'}", status)
        return int(address)

    def free(self, address: int) -> None:
        self.release("cuMemFree", address)

    def upload(self, address: int, data: Array, stream: int = 0) -> None:
        self._copy_and_wait("cuMemcpyHtoDAsync", address, data.ctypes.data, data, stream)

    def download(self, address: int, out: Array, stream: int = 0) -> None:
        self._copy_and_wait("cuMemcpyDtoHAsync", out.ctypes.data, address, out, stream)

    def _copy_and_wait(self, name: str, to: int, source: int, host: Array, stream: int) -> None:
        if not host.flags.c_contiguous:
            raise UsageError("only a contiguous array can be copied; use `numpy.ascontiguousarray`.")
        with self.current():
            if stream and driver.call("cuStreamIsCapturing", stream):
                raise UsageError(
                    "host arrays cannot be copied while a CUDA graph is being captured. "
                    "Move them with `to_device` before the capture, and read results after a replay."
                )
            if host.nbytes:
                driver.call(name, to, source, host.nbytes, stream)
            driver.call("cuStreamSynchronize", stream)

    @cached_property
    def _side_stream(self) -> Any:
        return self.call("cuStreamCreate", int(driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING))

    def zero(self, address: int, nbytes: int) -> None:
        """Clear fresh memory now, on a stream of its own, so that no graph records it."""
        with self.outside_capture():
            driver.call("cuMemsetD8Async", address, 0, nbytes, self._side_stream)
            driver.call("cuStreamSynchronize", self._side_stream)

    def load(self, ptx: str, origins: Mapping[int, str] | None = None) -> dict[str, "Function"]:
        if (needed := cuda_needed(ptx)) > self.driver_version:
            raise DeviceError(driver.too_old("this PTX", needed, self.driver_version))
        image = ctypes.create_string_buffer(ptx.encode())
        with self.outside_capture():
            status, handle = driver.api().cuModuleLoadData(ctypes.addressof(image))
            if status in _COMPILE_FAILURES:
                log = quote_lines(_compiler_log(image), ptx)
                raise DeviceError(
                    f"the driver cannot compile this PTX for the {self.name} ({status.name}):\n{log}"
                )
            if status:
                raise driver.failure("loading a module", status)
            module = _LoadedModule(self, handle)
            return {
                entry: Function(
                    module, driver.call("cuModuleGetFunction", handle, entry.encode()), entry, declared
                )
                for entry, declared in parse_entries(ptx).items()
            }

    def launch(self, function: "Function", launch: Launch, parameters: bytes, stream: int = 0) -> None:
        Launcher(self, function, launch, len(parameters))(parameters, stream)

    def resident_clusters(self, function: "Function", launch: Launch) -> int:
        if launch.cluster:
            one_cluster = replace(launch, grid=launch.cluster, dependent=False, cooperative=False)
            config = self.configure(function, one_cluster)
            return int(self.call("cuOccupancyMaxActiveClusters", function.handle, config))
        self.configure(function, launch)
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        ctas = self.call(query, function.handle, math.prod(launch.block), launch.shared_bytes)
        return int(ctas) * self.multiprocessors

    def configure(self, function: "Function", launch: Launch) -> Any:
        """The driver's description of a launch, with the function's limits raised to allow it."""
        self._raise_limits(function, launch)
        config = driver.api().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
        config.sharedMemBytes = launch.shared_bytes
        attributes = []

        def value_of(name: str) -> Any:
            attributes.append(driver.api().CUlaunchAttribute())
            attributes[-1].id = getattr(driver.api().CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
            return attributes[-1].value

        if launch.cluster:
            cluster = value_of("CLUSTER_DIMENSION").clusterDim
            cluster.x, cluster.y, cluster.z = launch.cluster
        if launch.cooperative:
            value_of("COOPERATIVE").cooperative = 1
        elif launch.dependent and self.capability >= (9, 0):
            value_of("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def _raise_limits(self, function: "Function", launch: Launch) -> None:
        names = driver.api().CUfunction_attribute

        def put(name: str, value: int) -> None:
            driver.call(
                "cuFuncSetAttribute", function.handle, getattr(names, f"CU_FUNC_ATTRIBUTE_{name}"), value
            )

        with self.outside_capture():
            static = driver.call(
                "cuFuncGetAttribute", names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function.handle
            )
            if (shared := static + launch.shared_bytes) > self.shared_bytes:
                raise UsageError(
                    f"{function.entry} needs {shared} bytes of shared memory, but the {self.name} "
                    f"gives a CTA {self.shared_bytes}. Build it for this GPU's target."
                )
            if shared > STATIC_SHARED_BYTES:
                put("MAX_DYNAMIC_SHARED_SIZE_BYTES", self.shared_bytes - static)
                # The driver's default carveout may leave too little shared memory for the next kernel's CTA.
                put("PREFERRED_SHARED_MEMORY_CARVEOUT", 100)
            if launch.cluster and self.capability < (9, 0):
                raise UsageError(f"clusters need compute capability 9.0, which the {self.name} lacks.")
            if launch.cluster and math.prod(launch.cluster) > PORTABLE_CLUSTER_CTAS:
                put("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)

    def encode(self, tensor_map: TensorMap) -> bytes:
        api, (element, swizzle) = driver.api(), map_names(tensor_map.dtype, tensor_map.swizzle)
        encoded = self.call(
            "cuTensorMapEncodeTiled",
            getattr(api.CUtensorMapDataType, element),
            len(tensor_map.dims),
            tensor_map.address,
            [api.cuuint64_t(dim) for dim in tensor_map.dims],
            [api.cuuint64_t(stride) for stride in tensor_map.strides or (0,)],  # never a null pointer
            [api.cuuint32_t(extent) for extent in tensor_map.box],
            [api.cuuint32_t(1) for _ in tensor_map.dims],
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(api.CUtensorMapSwizzle, swizzle),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)


def map_names(dtype: DType, swizzle: int) -> tuple[str, str]:
    """The driver's names for a tensor map's element type and swizzle."""
    element = (_FLOAT_MAP_TYPES | _SIGNED_MAP_TYPES).get(dtype.name, f"UINT{dtype.bits}")
    return (
        f"CU_TENSOR_MAP_DATA_TYPE_{element}",
        f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}",
    )


def _compiler_log(image: ctypes.Array[ctypes.c_char]) -> str:
    """Compile once more, this time asking why it fails."""
    api, log = driver.api(), bytearray(_LOG_BYTES)
    options = [api.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, api.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    api.cuModuleLoadDataEx(ctypes.addressof(image), len(options), options, [log, len(log)])
    return log.split(b"\0")[0].decode(errors="replace")


class _LoadedModule:
    def __init__(self, gpu: Gpu, handle: Any) -> None:
        driver.release_with(self, gpu.release, "cuModuleUnload", handle)


@dataclass(frozen=True, eq=False)
class Function:
    module: _LoadedModule
    handle: Any
    entry: str
    parameters: tuple[Parameter, ...]


class Launcher:
    """One launch, described to the driver once, so that repeating it costs little more than the call."""

    def __init__(self, gpu: Gpu, function: Function, launch: Launch, parameter_bytes: int) -> None:
        needed = max((parameter.offset + parameter.size for parameter in function.parameters), default=0)
        if parameter_bytes < needed:
            raise UsageError(f"{function.entry} takes {needed} bytes of parameters, not {parameter_bytes}.")
        self._gpu, self._function, self._launch = gpu, function, launch
        self._api, self._context = driver.api(), int(gpu.context)
        self._config, self._stream = gpu.configure(function, launch), 0
        # A pointer to each parameter, not the block as a whole: where the driver places one that is
        # aligned to more than 16 bytes, such as a tensor map, differs from GPU to GPU.
        storage = (ctypes.c_char * parameter_bytes)()
        pointers = [ctypes.addressof(storage) + parameter.offset for parameter in function.parameters]
        self._block = memoryview(storage).cast("B") if pointers else None
        self._pointers = (ctypes.c_void_p * len(pointers))(*pointers)
        self._pointers_address = ctypes.addressof(self._pointers) if pointers else 0
        self._lock = threading.Lock()

    def __call__(self, parameters: bytes, stream: int) -> None:
        if driver.forked or int(self._api.cuCtxGetCurrent()[1] or 0) != self._context:
            with self._gpu.current():
                return self(parameters, stream)
        with self._lock:  # the driver reads the block and the config after letting other threads run
            if self._block is not None:
                self._block[:] = parameters
            if stream != self._stream:
                self._config.hStream = self._stream = stream
            (status,) = self._api.cuLaunchKernelEx(
                self._config, self._function.handle, self._pointers_address, 0
            )
        if status:
            grid, block = self._launch.grid, self._launch.block
            raise driver.failure(
                f"launching {self._function.entry} with grid {grid} and block {block}", status
            )
