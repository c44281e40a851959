"""Finds the functions that an entry can reach, and puts their instructions in one list with its own."""

from collections import defaultdict
from dataclasses import replace

from ptxgen.sim.syntax import Instruction, Module, Name, Routine, Variable, Vector

MAX_RECURSION = 100
"""How many calls of one function may be under way in a thread."""

# Each function gets these two registers. No PTX name has a space in it.
DEPTH = "call depth"
"""How many calls of the function are under way, if it is recursive."""
CALL_SITE = "call site"
"""The position of the innermost call in the function's `call_sites`."""


class CallGraph:
    """Callees come before their callers. The scheduler runs the earliest instruction first, so threads that
    call a function finish it before those that skipped the call go on, and the two meet again."""

    def __init__(self, module: Module, entry: Routine) -> None:
        self.entry = entry
        self._module = module
        self._address_taken: list[Routine] | None = None
        callees = self._explore()
        self.recursive = [routine for routine in callees if routine in _reachable(routine, callees)]
        self.starts: dict[Routine, int] = {}
        self.instructions: list[tuple[Routine, Instruction]] = []
        self.call_sites: dict[Routine, list[int]] = defaultdict(list)
        """For each function, the positions in `instructions` of the calls that may reach it."""
        for routine in callees:
            self.starts[routine] = len(self.instructions)
            last = routine.instructions[-1:] or [Instruction("", (), None, routine.line, routine.scope)]
            end = replace(last[0], opcode="exit" if routine is entry else "ret", operands=(), guard=None)
            for instruction in [*routine.instructions, end]:
                for callee in self.callees(instruction):
                    self.call_sites[callee].append(len(self.instructions))
                self.instructions.append((routine, instruction))
            if routine is not entry:
                routine.scope.registers |= {DEPTH: "u32", CALL_SITE: "u32"}

    @property
    def variables(self) -> list[Variable]:
        """Of the module's own, only those that are named count, since they take up shared memory."""
        names = set().union(*(routine.names() for routine in self.starts)) if self._module.variables else ()
        used = [variable for variable in self._module.variables if variable.name in names]
        return used + [variable for routine in reversed(self.starts) for variable in routine.variables]

    def callees(self, instruction: Instruction) -> list[Routine]:
        """The functions of the module that an instruction may call."""
        if not instruction.is_call:
            return []
        results, name, arguments = instruction.operands
        assert isinstance(results, Vector) and isinstance(name, Name) and isinstance(arguments, Vector)
        if name.text in self._module.functions:
            return [self._module.functions[name.text]]
        if not any(scope.register_type(name.text) for scope in instruction.scope.chain()):
            return []
        return [
            function
            for function in self._functions_with_addresses()
            if (len(function.results), len(function.parameters)) == (len(results.items), len(arguments.items))
        ]

    def _functions_with_addresses(self) -> list[Routine]:
        """Anywhere in the module, since another entry may have stored the pointer."""
        if self._address_taken is None:
            module = self._module
            routines = [*module.entries.values(), *module.functions.values()]
            names = set().union(*(routine.names() for routine in routines))
            for variable in module.variables + [each for routine in routines for each in routine.variables]:
                names.update(value.text for _, value in variable.values if isinstance(value, Name))
            taken = (function for name, function in module.functions.items() if name in names)
            self._address_taken = list(dict.fromkeys(taken))
        return self._address_taken

    def _explore(self) -> dict[Routine, list[Routine]]:
        """The callees of each routine that the entry reaches, in post-order."""
        seen: dict[Routine, list[Routine]] = {}
        order: dict[Routine, list[Routine]] = {}
        stack = [self.entry]
        while stack:
            routine = stack[-1]
            if routine.problem:
                raise routine.problem
            if routine not in seen:
                seen[routine] = [callee for each in routine.instructions for callee in self.callees(each)]
            if unseen := [callee for callee in seen[routine] if callee not in seen]:
                stack.append(unseen[0])
            else:
                order[routine] = seen[stack.pop()]
        return order


def _reachable(routine: Routine, callees: dict[Routine, list[Routine]]) -> set[Routine]:
    found, pending = set[Routine](), [routine]
    while pending:
        new = set(callees[pending.pop()]) - found
        found |= new
        pending += new
    return found
