"""Passing query tiles from the warp that draws them to the CTA's other warps."""

from collections.abc import Iterable, Iterator
from dataclasses import fields

from ptxgen.blocks.pipeline import Ring
from ptxgen.blocks.vectors import load_words, store_words
from ptxgen.dtypes import s32, u32
from ptxgen.ptx import Builder, Value, shuffle
from ptxgen.registry.attention.prefill_tiles import QueryTile

_DEPTH = 2
_NAMES = [field.name for field in fields(QueryTile)]
_SIGNED = ("diagonal", "first_new_key")


class Mailbox:
    def __init__(self, b: Builder, readers: int) -> None:
        """A letter's last word says whether it holds a tile. One that does not ends the readers' loops."""
        self.b, self._ring = b, Ring.declare(b, "mailbox", _DEPTH, consumers=readers)
        self._letters = b.shared("letters", u32, (_DEPTH, len(_NAMES) + 1))

    def send(self, works: Iterable[QueryTile]) -> Iterator[QueryTile]:
        """A whole warp calls this, and gets each tile back once it is on its way."""
        b, slot = self.b, self._ring.slot()

        def post(words: list[Value]) -> None:
            slot.wait_empty()
            with b.when(b.lane == 0):
                store_words(self._letters[slot.stage], words)
                slot.full.arrive()
            slot.advance()

        for work in works:
            words = [b.value(getattr(work, name), s32 if name in _SIGNED else u32) for name in _NAMES]
            post([*words, b.value(1)])
            yield work
        post([b.value(0)] * (len(_NAMES) + 1))

    def receive(self) -> Iterator[QueryTile]:
        """A run-time loop over the tiles that were sent. The whole warp must take part."""
        b, slot = self.b, self._ring.slot()
        with b.loop("tiles") as leave:
            slot.wait_full()
            # Shuffles tell ptxas that the lanes agree. It then keeps the main loop's counters and
            # descriptors in uniform registers, where `wgmma` takes them from.
            letter = load_words(self._letters[slot.stage], len(_NAMES) + 1)
            *words, has_tile = (shuffle(word, 0) for word in letter)
            leave(has_tile == 0)
            b.sync_warp()
            slot.empty.arrive(where=b.lane == 0)
            slot.advance()
            yield QueryTile(
                *(w.view(s32) if name in _SIGNED else w for name, w in zip(_NAMES, words, strict=True))
            )
