"""Weight formats. Each is one class; any module in this folder that defines one joins `FORMATS`."""

import pkgutil
from importlib import import_module

from ptxgen.formats import plain  # noqa: F401 (imported first, so that lists of formats start with f32)
from ptxgen.formats.base import FORMATS, Group, QuantizedFormat, WeightFormat

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

__all__ = ["FORMATS", "Group", "QuantizedFormat", "WeightFormat"]
