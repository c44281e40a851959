"""A module's variables in global and constant memory, which all its entries share."""

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.sim.findings import Finding
from ptxgen.sim.heap import WINDOW_BITS, Heap, HeapBuffer
from ptxgen.sim.syntax import TYPE_BYTES, Identifier, Immediate, ParsedModule, Variable
from ptxgen.sim.values import constant_bits

# An address in constant space must fit in 32 bits. Each variable gets a range of 2^`_CONSTANT_BITS` addresses
# and starts in the middle of it, so that an out-of-bounds address still identifies the variable.
_CONSTANT_BITS = 20
_CONSTANT_START = 1 << (_CONSTANT_BITS - 1)
_MAX_CONSTANTS = 1 << (31 - _CONSTANT_BITS)
_FIRST_FUNCTION = 0x1000


class ModuleVariables:
    def __init__(self, module: ParsedModule, heap: Heap) -> None:
        routines = dict.fromkeys([*module.functions.values(), *module.entries.values()])
        self.addresses: dict[Variable, int] = {}
        """Each variable's address in its own state space."""
        numbers = {routine: _FIRST_FUNCTION + 16 * index for index, routine in enumerate(routines)}
        self.functions = {name: numbers[each] for name, each in (module.entries | module.functions).items()}
        """The address of each function and entry. No memory lies there."""
        self._problems: dict[Variable, Finding] = {}
        self._by_name = {variable.name: variable for variable in module.variables}
        self._buffers: dict[Variable, HeapBuffer] = {}
        constants: list[int] = []
        for variable in module.variables + [each for routine in routines for each in routine.variables]:
            if variable.space not in ("global", "const") or variable.problem:
                continue
            # `constant` allows reads before `griddepcontrol.wait`. `GridChain` still checks them for writers.
            buffer = self._buffers[variable] = heap.allocate(
                variable.nbytes, variable.name, constant=True, writable=variable.space == "global"
            )
            self.addresses[variable] = buffer.address
            if variable.space == "const":
                self.addresses[variable] = (len(constants) << _CONSTANT_BITS) + _CONSTANT_START
                constants.append(buffer.address)
                if variable.nbytes > _CONSTANT_START or len(constants) > _MAX_CONSTANTS:
                    problem = f"the limit is {_MAX_CONSTANTS} .const variables of {_CONSTANT_START} bytes."
                    self._problems[variable] = Finding("unsupported", problem, variable.line)
        self._constants = np.array([*constants, _CONSTANT_START], np.int64)
        """The generic address of each .const variable. An unmapped one follows, for addresses beyond them."""
        for variable, buffer in self._buffers.items():
            try:
                self._initialize(variable, buffer)
            except Finding as finding:
                finding.line, self._problems[variable] = variable.line, finding

    def require(self, variable: Variable) -> None:
        """Raise the error in a variable's declaration, if it had one, now that an entry uses it."""
        if problem := variable.problem or self._problems.get(variable):
            raise problem

    def constant_to_generic(self, addresses: Array) -> Array:
        starts = self._constants.take(addresses >> _CONSTANT_BITS, mode="clip")
        return np.asarray(starts + (addresses & (1 << _CONSTANT_BITS) - 1) - _CONSTANT_START)

    def generic_to_constant(self, addresses: Array) -> Array:
        numbers = np.searchsorted(self._constants[:-1] >> WINDOW_BITS, addresses >> WINDOW_BITS)
        offsets = addresses - self._constants[numbers]
        return np.asarray((numbers << _CONSTANT_BITS) + _CONSTANT_START + offsets)

    def _initialize(self, variable: Variable, buffer: HeapBuffer) -> None:
        buffer.data[:] = 0
        elements = buffer.data.view(f"u{TYPE_BYTES[variable.type]}")
        for index, value in variable.values:
            number = value if isinstance(value, Immediate) else Immediate(self._address_of(value))
            elements[index] = constant_bits(number, variable.type)[0]

    def _address_of(self, name: Identifier) -> int:
        if name.text in self.functions:
            return self.functions[name.text]
        variable = self._by_name.get(name.text)
        if variable is None or variable not in self._buffers:
            raise Finding("unsupported", f"the simulator has no address for {name.text}.")
        return (self._buffers[variable].address if name.generic else self.addresses[variable]) + name.offset
