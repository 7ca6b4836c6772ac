"""Libraries that are imported on first use, because `--help` and most file reading do not need them."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["tf", "tifffile"]


class _LazyModule:
    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def __getattr__(self, attribute_name: str) -> object:
        return getattr(importlib.import_module(self._module_name), attribute_name)


if TYPE_CHECKING:
    import tensorflow as tf
    import tifffile
else:
    tf = _LazyModule("tensorflow")
    tifffile = _LazyModule("tifffile")
