"""Scratch memory, held so that launches that may overlap never share it."""

import threading
from typing import Any

import numpy as np

from ptxgen.device import Device
from ptxgen.runtime.arrays import Memory
from ptxgen.runtime.gpu import Gpu
from ptxgen.runtime.lifetimes import Capture
from ptxgen.runtime.manifest import Workspace
from ptxgen.runtime.streams import PER_THREAD_STREAM


class Workspaces:
    """One kernel's workspaces: a set for each stream, and for each stream of each captured graph."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        """Held over a call's launches, so that two threads on one stream cannot interleave theirs."""
        self._eager: dict[Any, Memory] = {}

    def address(
        self, workspace: Workspace, nbytes: int, device: Device, stream: int, capture: Capture | None
    ) -> int:
        thread = threading.get_ident() if stream == PER_THREAD_STREAM else 0
        pool = capture.workspaces if capture else self._eager
        key = (self.lock, workspace.name, device, stream, thread)
        memory = pool.get(key)
        if memory is None or memory.nbytes < nbytes:
            memory = pool[key] = _allocate(workspace, nbytes, device)
            if capture:  # launches recorded so far go on using the smaller one
                capture.keep(memory)
        return memory.address


def _allocate(workspace: Workspace, nbytes: int, device: Device) -> Memory:
    memory = Memory(device, nbytes, workspace.name)
    if workspace.zeroed and nbytes:
        if isinstance(device, Gpu):
            device.zero(memory.address, nbytes)
        else:
            device.upload(memory.address, np.zeros(nbytes, np.uint8))
    return memory
