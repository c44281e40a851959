"""Scratch memory, held so that launches that may overlap never share it.

A zeroed workspace carries counters from one launch to the next, so it belongs to its kernel. Any other holds
nothing between calls, so on a GPU all the kernels of one stream share it, by name.
"""

import threading
import weakref
from typing import Any

import numpy as np

from ptxgen.device import Device
from ptxgen.runtime.arrays import Memory
from ptxgen.runtime.gpu import Gpu
from ptxgen.runtime.lifetimes import Capture
from ptxgen.runtime.manifest import Workspace
from ptxgen.runtime.streams import PER_THREAD_STREAM


class _SharedScratch:
    """It lasts as long as any kernel that has used it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.memory: dict[str, Memory] = {}


_shared: weakref.WeakValueDictionary[Any, _SharedScratch] = weakref.WeakValueDictionary()
_registering = threading.Lock()


class StreamWorkspaces:
    """One kernel's workspaces on one stream, or on one stream of one captured graph."""

    def __init__(self, device: Device, shared: _SharedScratch) -> None:
        self._device, self._shared, self._zeroed = device, shared, dict[str, Memory]()
        self.lock = shared.lock
        """Held over a call's launches, so that two threads on one stream cannot interleave theirs."""

    def address(self, workspace: Workspace, nbytes: int, capture: Capture | None) -> int:
        pool = self._zeroed if workspace.zeroed else self._shared.memory
        memory = pool.get(workspace.name)
        if memory is None or memory.nbytes < nbytes:
            memory = pool[workspace.name] = _allocate(workspace, nbytes, self._device)
            if capture:  # Launches recorded so far go on using the smaller one.
                capture.keep(memory)
        return memory.address


class Workspaces:
    """All of one kernel's."""

    def __init__(self) -> None:
        self._eager: dict[Any, StreamWorkspaces] = {}
        self._identity = object()
        """A graph holds this and not the whole object, so that it keeps no eager workspace alive."""

    def on(self, device: Device, stream: int, capture: Capture | None) -> StreamWorkspaces:
        queue = device, stream, threading.get_ident() if stream == PER_THREAD_STREAM else 0
        pool, key = (capture.workspaces, (self._identity, queue)) if capture else (self._eager, queue)
        if key not in pool:
            # The simulator shares nothing, since another kernel's bytes would hide a read of unwritten ones.
            sharers = (queue, id(capture)) if isinstance(device, Gpu) else object()
            with _registering:
                shared = _shared.setdefault(sharers, _SharedScratch())
                pool.setdefault(key, StreamWorkspaces(device, shared))
        own: StreamWorkspaces = pool[key]
        return own


def _allocate(workspace: Workspace, nbytes: int, device: Device) -> Memory:
    memory = Memory(device, nbytes, workspace.name)
    if workspace.zeroed and nbytes:
        if isinstance(device, Gpu):
            device.zero(memory.address, nbytes)
        else:
            device.upload(memory.address, np.zeros(nbytes, np.uint8))
    return memory
