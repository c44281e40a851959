"""Structured control flow: branches and loops whose conditions and bounds are known at run time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ptxgen.dtypes import pred, u32
from ptxgen.ptx.carried import Names
from ptxgen.ptx.code import Code, Line, opens_block
from ptxgen.ptx.operands import check_magnitude
from ptxgen.ptx.origin import caller, mistake
from ptxgen.ptx.pointers import Index
from ptxgen.ptx.values import Scope, Value, residue_of


class ControlFlow(Code):
    _last_branch: tuple[str, Line] | None = None
    """The label that ended the latest `when`, and its line, for an `otherwise` to attach to."""

    @contextmanager
    @opens_block
    def when(self, condition: Value | bool | None, name: str = "skip") -> Iterator[None]:
        """Run the body in the threads where `condition` holds. None and True stand for all threads."""
        if condition is None or condition is True:
            with self._scope("branch"):
                yield
            return
        end = self.label(name)
        self._branch(end, self.value(condition, pred), taken_if=False)
        with self._scope("branch"):
            yield
        self._put_label(end)
        self._last_branch = end, self.body.lines[-1]

    @contextmanager
    @opens_block
    def otherwise(self) -> Iterator[None]:
        """Run the body in the threads that skipped the `when` just before it."""
        if self._last_branch is None or self.body.lines[-1] is not self._last_branch[1]:
            raise mistake("`b.otherwise()` must come right after a `b.when` block with a run-time condition.")
        self.body.lines.pop()
        end = self.label("join")
        self.asm("bra", end)
        self._put_label(self._last_branch[0])
        with self._scope("branch"):
            yield
        self._put_label(end)

    @opens_block
    def range(
        self,
        start: Index,
        stop: Index | None = None,
        step: Index = 1,
        *,
        name: str = "loop",
        unroll: bool = False,
    ) -> Iterator[Value]:
        """A loop that stays a loop, counting up. With `unroll`, ptxas may unroll it.

        Python's own `range` is the way to unroll for certain.
        """
        if stop is None:
            start, stop = 0, start
        if isinstance(step, int) and step <= 0:
            raise mistake(f"a loop's step must be positive, not {step}.")
        dtype = next((bound.dtype for bound in (start, stop, step) if isinstance(bound, Value)), u32)
        if not dtype.is_integer:
            raise mistake(f"a loop counts in integers, not in {dtype}.")
        for bound in (start, stop):
            check_magnitude(bound, dtype)
        first, limit, stride = (self.operand(bound, dtype) for bound in (start, stop, step))
        top = self.label(name)
        counter = self.var(dtype, first)
        always_runs = isinstance(first, int) and isinstance(limit, int) and first < limit
        if not always_runs:
            self._branch(f"{top}_end", counter >= limit)
        self._put_label(top)
        with self._loop_scope():
            if not unroll:
                self.write('.pragma "nounroll";')
            residue = residue_of(first).either(residue_of(first) + residue_of(stride))
            yield Value(self, dtype, counter.name, self.scopes[-1], residue)
            counter += stride
            self._branch(top, counter < limit)
        if not always_runs:
            self._put_label(f"{top}_end")

    @contextmanager
    @opens_block
    def loop(self, name: str = "loop") -> Iterator[Callable[[Value], None]]:
        """Repeat the body for ever. It gives a function that leaves the loop where its argument holds."""
        top = self.label(name)
        self._put_label(top)
        with self._loop_scope():
            yield lambda condition: self._branch(f"{top}_end", self.value(condition, pred))
            self.asm("bra", top)
        self._put_label(f"{top}_end")

    def spin_until(self, done: Callable[[], Value]) -> None:
        """Repeat what `done` emits until the predicate that it returns holds."""
        top = self.label("wait")
        self._put_label(top)
        with self._scope("loop"):
            self._branch(top, self.value(done(), pred), taken_if=False)

    def exit(self, where: Value | None = None) -> None:
        """End the threads where `where` holds, or all that get here."""
        self.asm("ret", where=where)

    def check_closed(self) -> None:
        for error in self.unentered.values():
            raise error
        if len(self.scopes) > 1:
            raise _left_open(self.scopes[-1])

    @contextmanager
    def _scope(self, kind: str) -> Iterator[None]:
        scope = Scope(kind, caller())
        self.scopes.append(scope)
        yield
        if self.scopes[-1] is not scope:
            raise _left_open(self.scopes[-1])
        self.scopes.pop()

    @contextmanager
    def _loop_scope(self) -> Iterator[None]:
        names, start = Names(), self._hoist.position if self._hoist else len(self.body.lines)
        with self._scope("loop"):
            yield
        if name := names.carried(self.body.lines[start:]):
            raise mistake(
                f"this loop rebinds `{name}` to a value made from it, which the next iteration never sees. "
                "To carry it, make it a `b.var` and assign with `+=` or `.set`; else use another name."
            )

    def _branch(self, label: str, condition: Value, taken_if: bool = True) -> None:
        self.write(f"@{'' if taken_if else '!'}{self._spell(condition, '')} bra {label};")

    def _put_label(self, label: str) -> None:
        self.write(f"{label}:")


def _left_open(scope: Scope) -> Exception:
    return mistake(
        f"the {scope.kind} at {scope.origin} was left by Python's `break` or `return`; use `b.loop`."
    )
