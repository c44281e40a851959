"""Quantised layers: their description, their packed buffers, and reading them from checkpoints."""
