"""Loading and launching PTX, on a GPU or in the simulator. Importing this never touches the driver.

Users take these names from `ptxgen`.
"""

from ptxgen.runtime.arrays import DeviceArray, empty, to_device
from ptxgen.runtime.devices import native_target, resolve_device
from ptxgen.runtime.gpu import Gpu
from ptxgen.runtime.program import Program
from ptxgen.runtime.raw import TensorMapOf, launch
from ptxgen.runtime.streams import Event, Graph, Stream, capture

__all__ = [
    "DeviceArray",
    "Event",
    "Gpu",
    "Graph",
    "Program",
    "Stream",
    "TensorMapOf",
    "capture",
    "empty",
    "launch",
    "native_target",
    "resolve_device",
    "to_device",
]
