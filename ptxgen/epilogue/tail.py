"""What a kernel holds of its epilogue, and starts each thread's work from."""

from typing import Any

from ptxgen.epilogue.declarations import Declarations
from ptxgen.epilogue.patch import Patch, Run
from ptxgen.ptx import Index


class Tail(Declarations):
    """An epilogue bound to one kernel's arguments. Get one from `Epilogue.declare`."""

    def patch(self, row: Index, column: Index, **options: Any) -> Patch:
        """The fragment of the accumulator that this thread holds, by its first row and column."""
        return Patch(self, row, column, **options)

    def run(self, row: Index, column: Index, **options: Any) -> Run:
        """A patch of one run. This issues its loads."""
        return self.patch(row, column, **options).run()
