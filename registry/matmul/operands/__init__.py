"""The weight operands. `base.py` says what one must provide; `packed.py` is the usual way to provide it."""
