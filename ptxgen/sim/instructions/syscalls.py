"""The functions that the driver gives every kernel: those behind `printf`, `assert`, `malloc` and `free`."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ptxgen.dtypes import Array
from ptxgen.errors import SimulatorError
from ptxgen.sim.context import Access
from ptxgen.sim.layout import round_up
from ptxgen.sim.machine import Machine
from ptxgen.sim.threads import Threads

_READ = Access("generic", reads=True)
_CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d*)(?:\.(\*|\d*))?(hh|h|ll|l|z|j|t)?([diuoxXcspfFeEgGaA%])")
_INTEGER_BYTES = {"hh": 1, "h": 2, None: 4}
_MAX_WIDTH = 4096
_HEAP_BYTES = 8 << 20
"""The default size of the driver's heap for `malloc`."""
_MALLOC = "memory from malloc"


def _strings(m: Machine, ids: Array, addresses: Array) -> list[str]:
    """The C string at each thread's address. Reading past its buffer is a finding."""
    texts = [bytearray(b"" if address else b"(null)") for address in addresses.tolist()]
    going, offset = np.flatnonzero(addresses), 0
    while going.size:
        characters = m.memory.load(_READ, ids[going], addresses[going] + offset, 1)
        going, offset = going[characters != 0], offset + 1
        for position, character in zip(going.tolist(), characters[characters != 0].tolist(), strict=True):
            texts[position].append(character)
    return [text.decode(errors="replace") for text in texts]


class _Arguments:
    """The buffer that `vprintf` takes: values one after another, each at its natural alignment."""

    def __init__(self, m: Machine, ids: Array, addresses: Array) -> None:
        self.m, self.ids, self.addresses = m, ids, addresses
        self.offset = self.count = 0

    def take(self, dtype: str) -> Array:
        size = np.dtype(dtype).itemsize
        start = round_up(self.offset, size)
        self.offset, self.count = start + size, self.count + 1
        return self.m.memory.load(_READ, self.ids, self.addresses + start, size).view(dtype)

    def number(self, text: str | None) -> list[int]:
        """A width or a precision for each thread, with -1 for a precision that is not given."""
        if text == "*":
            return [max(-_MAX_WIDTH, min(each, _MAX_WIDTH)) for each in self.take("i4").tolist()]
        return [-1 if text is None else min(int(text[:9] or 0), _MAX_WIDTH)] * len(self.ids)

    def values(self, length: str | None, conversion: str) -> list[int | float | str]:
        if conversion == "s":
            return list(_strings(self.m, self.ids, self.take("i8")))
        if conversion in "fFeEgGaA":
            return list(self.take("f8").tolist())
        if conversion == "c":
            return [chr(code & 0xFF) for code in self.take("u4").tolist()]
        size = 8 if conversion == "p" else _INTEGER_BYTES.get(length, 8)
        return list(
            self.take(f"u{max(size, 4)}").astype(f"{'i' if conversion in 'di' else 'u'}{size}").tolist()
        )


def _convert(flags: str, width: int, precision: int, conversion: str, value: int | float | str) -> str:
    """Format one value as C's `printf` does. Python's `%` differs from it only in the cases below."""
    if conversion in "aA" and isinstance(value, float):
        text = re.sub(r"\.?0*p", "p", value.hex()) if value else value.hex().replace(".0", "")
        value, conversion, precision = text.upper() if conversion == "A" else text, "s", -1
    elif conversion == "p":
        value, conversion = f"{value:#x}" if value else "(nil)", "s"
    elif conversion == "o" and "#" in flags:
        flags, precision = flags.replace("#", ""), max(precision, len(f"{value:o}") + bool(value))
    elif conversion in "xX" and not value:
        flags = flags.replace("#", "")
    if conversion in "uoxX":
        flags = flags.replace("+", "").replace(" ", "")
    dotted = f".{precision}" if precision >= 0 else ""
    return f"%{flags}*{dotted}{conversion}" % (width, value)


def _format(template: str, arguments: _Arguments) -> list[str]:
    """The output of each of the threads that share a format string."""
    outputs, position = [""] * len(arguments.ids), 0
    for found in _CONVERSION.finditer(template):
        flags, width, precision, length, conversion = found.groups()
        fields = ["%"] * len(outputs)
        if conversion != "%":
            columns = (
                arguments.number(width),
                arguments.number(precision),
                arguments.values(length, conversion),
            )
            fields = [_convert(flags, w, p, conversion, value) for w, p, value in zip(*columns, strict=True)]
        plain, position = template[position : found.start()], found.end()
        outputs = [output + plain + field for output, field in zip(outputs, fields, strict=True)]
    return [output + template[position:] for output in outputs]


def _vprintf(m: Machine, t: Threads, formats: Array, buffers: Array) -> Array:
    """Threads that print together do so in the order of their CTAs, and of their indices within each."""
    templates = np.array(_strings(m, t.ids, formats), object)
    outputs, counts = np.full(t.count, "", object), np.full(t.count, -1)
    for template in set(templates[formats != 0]):
        sharing = np.flatnonzero((templates == template) & (formats != 0))
        arguments = _Arguments(m, t.ids[sharing], buffers[sharing])
        outputs[sharing] = _format(template, arguments)
        counts[sharing] = arguments.count
    sys.stdout.write("".join(outputs[np.argsort(m.batch.cta[t.index], kind="stable")]))
    return counts


def _assert_fail(
    m: Machine, t: Threads, text: Array, file: Array, line: Array, function: Array, _: Array
) -> None:
    condition, path, name = _strings(m, t.ids[:1].repeat(3), np.array([text[0], file[0], function[0]]))
    raise m.finding("trap", f"the assertion `{condition}` failed in {name}, at {path}:{line[0]}.", t.ids[0])


def _malloc(m: Machine, t: Threads, sizes: Array) -> Array:
    """Each allocation is a buffer of its own, so that an overrun or a use after `free` is found."""
    heap, addresses = m.environment.heap, np.zeros(t.count, np.int64)
    used = sum(buffer.nbytes for buffer in heap.buffers.values() if buffer.label == _MALLOC)
    for position, size in enumerate(sizes.tolist()):
        if 0 <= size <= _HEAP_BYTES - used:
            addresses[position], used = heap.allocate(size, _MALLOC).address, used + size
    return addresses


def _free(m: Machine, t: Threads, addresses: Array) -> None:
    for thread, address in zip(t.ids.tolist(), addresses.tolist(), strict=True):
        try:
            if address:
                m.environment.heap.free(address, _MALLOC)
        except SimulatorError:
            raise m.finding(
                "invalid", f"{address:#x} is not from malloc, or is free already.", thread
            ) from None


@dataclass(frozen=True)
class Syscall:
    run: Callable[..., Array | None]
    """Takes the machine, the threads and an int64 array for each argument."""
    arguments: list[int]
    """The size of each argument, in bytes."""
    results: list[int]


SYSCALLS = {
    "vprintf": Syscall(_vprintf, [8, 8], [4]),
    "__assertfail": Syscall(_assert_fail, [8, 8, 4, 8, 8], []),
    "malloc": Syscall(_malloc, [8], [8]),
    "free": Syscall(_free, [8], []),
}
