"""Our kernels beside their peers. Run one family with `python -m benchmarks.<family>`."""
