"""A model's C functions, called from Python."""

import ctypes
import os
from ctypes import c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from tests.c.compiling import load_library
from tests.c.simulated_driver import SimulatedDriver

PARAMETERS = {
    "load": [c_char_p, c_int64, c_char_p],
    "unload": [],
    "reset": [],
    "set_sampling": [c_float, c_int32, c_float, c_int64],
    "prefill": [c_void_p, c_size_t],
    "decode": [c_int32],
    "read_token": [c_void_p],
    "read_logits": [c_void_p],
}


class CError(Exception):
    """Its arguments are the model's `error` and the `CUresult`."""


class PublicMembers(ctypes.Structure):
    _fields_ = (("error", ctypes.c_char * 512), ("context", c_int64), ("position", c_int64))


class CModel:
    """The header in `folder`. It has `Decoder`'s `prefill` and `step`."""

    def __init__(self, folder, device="sim"):
        self.library, self.driver = load_library(folder, Path(__file__).with_name("model_exports.c"), device)
        self.members = PublicMembers.in_dll(self.library, "model")

    def use(self, simulator):
        """Go on with a new simulated driver."""
        self.driver = SimulatedDriver(simulator)
        self.driver.serve(self.library)
        return self

    def variable(self, name, kind=c_int):
        return kind.in_dll(self.library, name)

    def _function(self, name, *parameters):
        return ctypes.CFUNCTYPE(c_int, *parameters)(self.variable(f"c_{name}", c_void_p).value)

    def call(self, name, *arguments):
        result = self._function(name, c_void_p, *PARAMETERS[name])(ctypes.addressof(self.members), *arguments)
        assert not (self.driver and self.driver.errors), self.driver.errors
        if result and name != "unload":
            raise CError(self.members.error.decode(), result)

    def load(self, path, context=16, cubins=None):
        self.call("load", os.fsencode(path), context, cubins and os.fsencode(cubins))
        return self

    def prefill(self, tokens):
        self.call("prefill", (c_int32 * len(tokens))(*tokens), len(tokens))

    def read_token(self):
        self.call("read_token", ctypes.byref(token := c_int32()))
        return token.value

    def read_logits(self):
        logits = np.empty(self.variable("vocabulary", c_int64).value, np.float32)
        self.call("read_logits", logits.ctypes.data)
        return logits

    def step(self, token):
        self.call("decode", token)
        return self.read_logits()

    def is_stop(self, token):
        return bool(self._function("is_stop", c_int32)(token))

    def holds_nothing(self):
        return not self.variable("host_held").value and not (self.driver and self.driver.held)
