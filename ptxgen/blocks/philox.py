"""Random bits as a function of a key and a counter: Philox 4x32-10 (Salmon and others, 2011)."""

from collections.abc import Sequence

from ptxgen.dtypes import u32, u64
from ptxgen.ptx import Value, unpack

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_XOR_OF_THREE = 0x96


class Philox:
    def __init__(self, key: Value) -> None:
        """`key` is a u64."""
        halves = unpack(key, u32)
        self._keys = [
            [half + round_index * step % 2**32 for half, step in zip(halves, _KEY_STEPS, strict=True)]
            for round_index in range(_ROUNDS)
        ]

    def __call__(self, counter: Sequence[Value]) -> Sequence[Value]:
        """Four random u32s for a counter of four."""
        code = counter[0].code
        for keys in self._keys:
            (low0, high0), (low1, high1) = (
                unpack(code.asm("mul.wide.u32", word, multiplier, returns=u64), u32)
                for word, multiplier in zip(counter[::2], _MULTIPLIERS, strict=True)
            )
            mixed0 = code.asm("lop3.b32", high1, counter[1], keys[0], _XOR_OF_THREE, returns=u32)
            mixed1 = code.asm("lop3.b32", high0, counter[3], keys[1], _XOR_OF_THREE, returns=u32)
            counter = mixed0, low1, mixed1, low0
        return counter
