"""Measuring on a GPU: the tuner, the file of its winners, and the read ceiling."""
