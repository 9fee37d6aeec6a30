"""The Python side of the engine. It does not import PyTorch."""

from tripguard import _core
from tripguard._engine import guards, relations, steps  # noqa: F401 (importing them fills the table of kinds)
from tripguard._engine.bytecode import translate

_core.set_translator(translate)
