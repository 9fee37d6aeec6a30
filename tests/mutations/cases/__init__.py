"""The cases, by topic. Importing this package registers them all."""

import importlib
import pkgutil

from ..registry import CASES

for topic in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{topic.name}")

__all__ = ["CASES"]
