"""W4A16 for up to 16 rows of x, at the speed of memory: tiles of 16 rows of weights, streamed as in the GEMV.

The other main loops take tiles of 64 or 128 rows, which leaves multiprocessors idle, and they wait for each
step's sums. Here each warp owns two groups of a *window* of columns and holds their x in registers, while a
*panel* of tiles goes by. It adds to its own sums in shared memory, and those are added up at a panel's end.
"""
