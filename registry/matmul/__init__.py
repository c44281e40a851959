"""Every matrix product: y[m, n] = epilogue(x[m, k] · w[n, k]ᵀ). `docs/reference/matmul.md` is its manual.

A product is one choice on each of four axes: a weight operand (`operands/`), a main loop (`mainloops/`), a
row layout (`rows.py`) and an epilogue (`ptxgen.epilogue`). `problem.py` holds that choice, `build.py` puts
it together, and `variants/` gives it the names and parameters that users see.
"""
