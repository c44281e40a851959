"""A diff of two PTX texts that shows what changed, and not the renumbering that follows from it.

The old text is rewritten in the new one's names, and the two are then compared exactly. The renaming is one
to one, so a poor guess at it can make the diff longer but can never hide a change.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher

from ptxgen.checking.ptx_text import Name, TextLine, read_lines

_MAX_EXACT_PAIRS = 4_000_000
"""Past this many pairs of lines, the matcher may pass over lines that are very common, to stay quick."""

_Pair = tuple[int, int]


def diff(old: str, new: str, name: str = "snapshot") -> str:
    """A unified diff from `old`, which it calls `name`, to `new`. It is empty if the texts are the same.

    Registers and labels are shown under their new names. One that the new text lacks has a `'` after its name
    if that name now means another. Declarations of registers and indentation are not compared.
    """
    old, new = (text.removeprefix("\ufeff").replace("\r\n", "\n") for text in (old, new))
    if old == new:
        return ""
    before, after = read_lines(old), read_lines(new)
    renamed = _renaming(before, after)
    pairs = _aligned(
        [(line.form, *map(renamed.get, line.names)) for line in before],
        [(line.form, *line.names) for line in after],
    )
    if len(pairs) == len(before) == len(after):
        return (
            f"{name}: the texts differ only in the names of registers, labels or arrays, or in white space."
        )

    spellings = {each: each.spelling for line in after for each in line.names}
    taken = set(spellings.values())
    old_spellings = {
        each: renamed[each].spelling if each in renamed else each.spelling + "'" * (each.spelling in taken)
        for line in before
        for each in line.names
    }
    shown = [f"--- {name}", "+++ emitted now"]
    for hunk in _hunks(_edits(pairs, len(before), len(after))):
        olds = [before[i] for sign, i, _ in hunk if sign != "+"]
        news = [after[j] for sign, _, j in hunk if sign != "-"]
        shown.append(f"@@ -{_span(olds)} +{_span(news)} @@ {_section(after, hunk[0][2])}".rstrip())
        for sign, i, j in hunk:
            line = before[i] if sign == "-" else after[j]
            shown.append(sign + line.indent + line.spelt(old_spellings if sign == "-" else spellings))
    return "\n".join(shown)


def _renaming(before: Sequence[TextLine], after: Sequence[TextLine]) -> dict[Name, Name]:
    """Lines that match vote on which new name each old one became."""
    renamed: dict[Name, Name] = {}
    for cautious in (True, True, False):
        known = {name: name for name in renamed.values()}
        olds, news = _keys(before, renamed), _keys(after, known)
        pairs = _aligned(olds, news)
        if cautious:
            # A line added to a run of like ones fits anywhere in it, so the run has no vote until the lines
            # around it have named its registers. Read backwards, such a run pairs up differently.
            mirrored = {(len(olds) - 1 - i, len(news) - 1 - j) for i, j in _aligned(olds[::-1], news[::-1])}
            pairs = [pair for pair in pairs if pair in mirrored]
        votes = Counter(vote for i, j in pairs for vote in zip(before[i].names, after[j].names, strict=True))
        for (old, new), _ in votes.most_common():
            if old not in renamed and new not in known:
                renamed[old] = known[new] = new
    return renamed


def _keys(lines: Sequence[TextLine], known: Mapping[Name, Name]) -> list[Hashable]:
    return [(line.form, *(known.get(name, name.kind) for name in line.names)) for line in lines]


def _aligned(olds: Sequence[Hashable], news: Sequence[Hashable]) -> list[_Pair]:
    """The positions of the items that match, in order."""
    head = _common(olds, news)
    tail = _common(olds[head:][::-1], news[head:][::-1])
    codes: dict[Hashable, int] = {}
    a, b = ([codes.setdefault(x, len(codes)) for x in side[head : len(side) - tail]] for side in (olds, news))
    blocks = SequenceMatcher(None, a, b, autojunk=len(a) * len(b) > _MAX_EXACT_PAIRS).get_matching_blocks()
    runs = [(0, 0, head), *((head + i, head + j, size) for i, j, size in blocks)]
    runs.append((len(olds) - tail, len(news) - tail, tail))
    return [(i + step, j + step) for i, j, size in runs for step in range(size)]


def _common(a: Sequence[Hashable], b: Sequence[Hashable]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _edits(pairs: Sequence[_Pair], olds: int, news: int) -> list[tuple[str, int, int]]:
    """Each line of a whole diff: its sign, and where it stands in each text."""
    edits: list[tuple[str, int, int]] = []
    i = j = 0
    for next_i, next_j in [*pairs, (olds, news)]:
        edits += [("-", gone, j) for gone in range(i, next_i)]
        edits += [("+", next_i, added) for added in range(j, next_j)]
        edits.append((" ", next_i, next_j))
        i, j = next_i + 1, next_j + 1
    return edits[:-1]


def _hunks(edits: Sequence[tuple[str, int, int]]) -> Iterator[list[tuple[str, int, int]]]:
    """The changes, with one line on either side."""
    hunk: list[tuple[str, int, int]] = []
    for position, edit in enumerate(edits):
        if any(sign != " " for sign, _, _ in edits[max(position - 1, 0) : position + 2]):
            hunk.append(edit)
        elif hunk:
            yield hunk
            hunk = []
    if hunk:
        yield hunk


def _span(lines: Sequence[TextLine]) -> str:
    return f"{lines[0].number if lines else 0},{len(lines)}"


def _section(lines: Sequence[TextLine], position: int) -> str:
    """The comment that heads this part of the kernel."""
    return next((line.form[:80] for line in reversed(lines[:position]) if line.form.startswith("//")), "")
