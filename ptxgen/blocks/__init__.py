"""Tile-level building blocks, from which the kernels are put together."""
