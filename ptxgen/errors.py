"""Every error that ptxgen raises on purpose. Each message names the cause and, if there is one, the cure."""


class PtxgenError(Exception):
    """The base of all ptxgen's errors."""


class UsageError(PtxgenError, ValueError):
    """A request that cannot be met as asked: a name, a parameter, an array or a file is wrong."""


class EmitError(PtxgenError):
    """A mistake in a kernel's builder, found while emitting."""


class UnsupportedError(EmitError, UsageError):
    """The kernel needs an instruction or a resource that the target lacks."""


class DeviceError(PtxgenError):
    """The driver or the GPU is missing, or refused or failed a request."""


class SimulatorError(PtxgenError):
    """The simulator cannot run this PTX, or found a fault in it."""
