"""SentencePiece's BPE, which has a score for each piece in place of a list of merges."""

import heapq
from numbers import Real

from ptxgen.llm.gguf_file import Metadata
from ptxgen.llm.text.errors import unspellable

_SPACE = "\u2581"


class SentencePiece:
    adds_bos = True

    def __init__(self, metadata: Metadata, ids: dict[str, int]) -> None:
        self._ids = ids
        self._scores = metadata.read_per_token("tokenizer.ggml.scores", Real, 0.0)
        self.adds_space: bool = metadata.read("tokenizer.ggml.add_space_prefix", bool, True)

    def encode(self, text: str) -> list[int]:
        """The ids of a text that has no special tokens. An unknown character falls back to byte tokens."""
        ids = []
        for piece in self._merge(list((" " * self.adds_space + text).replace(" ", _SPACE))):
            spelling = [piece] if piece in self._ids else [f"<0x{byte:02X}>" for byte in piece.encode()]
            if any(token not in self._ids for token in spelling):
                raise unspellable(piece.replace(_SPACE, " "))
            ids += [self._ids[token] for token in spelling]
        return ids

    def to_bytes(self, token: str) -> bytes:
        return token.replace(_SPACE, " ").encode()

    def _merge(self, pieces: list[str]) -> list[str]:
        """Join the neighbours that make the best-scoring piece, the leftmost of equals, until none can join.

        A piece stays at the index of its first character, and leaves empty strings at the others.
        """
        previous = list(range(-1, len(pieces)))
        queue: list[tuple[float, int, int, int]] = []

        def offer(left: int) -> None:
            if left >= 0 and (right := left + len(pieces[left])) < len(pieces):
                joined = pieces[left] + pieces[right]
                if joined in self._ids:
                    heapq.heappush(queue, (-self._scores[self._ids[joined]], left, right, left + len(joined)))

        for index in range(len(pieces)):
            offer(index)
        while queue:
            _, left, right, end = heapq.heappop(queue)
            if left + len(pieces[left]) != right or right + len(pieces[right]) != end:
                continue  # stale entry: one of the pair was merged after it was queued
            pieces[left], pieces[right] = pieces[left] + pieces[right], ""
            previous[end] = left
            offer(previous[left])
            offer(left)
        return [piece for piece in pieces if piece]
