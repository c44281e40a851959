"""The main benchmark: seeded cases from real models' shapes, each beside its fastest peer.

To add a family, describe it with a `SweepFamily` as `matmul.py` does, and list it in `__main__.FAMILIES`.
"""
