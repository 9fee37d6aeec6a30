"""Tripguard: a C++ guard engine for torch.compile that checks more and costs less."""

from typing import TYPE_CHECKING

from tripguard._core import VerificationError
from tripguard._dynamo.saving.errors import FrozenError
from tripguard._dynamo.strict import Waiver, relax
from tripguard._reports.callbacks import RecompileHandle, on_recompile
from tripguard._reports.explanations import Explanation, RecompileError
from tripguard._reports.history import explain
from tripguard._reports.records import Change, Line, Recompile
from tripguard._stats import Stats, stats
from tripguard._switch import disable, enable, no_recompiles
from tripguard._warnings import TripguardWarning

if TYPE_CHECKING:
    from tripguard._graphs.public import StaleGraphError, graph_changes
    from tripguard._library.cache import Cache
    from tripguard._library.changes import Difference
    from tripguard._library.guards import Guards
    from tripguard._library.pins import Pin, pin
    from tripguard._library.shapes import ShapeEnv, Symbolic
    from tripguard._library.sources import Origin, Source
    from tripguard._library.specializing import Specialized, specialize
else:
    # The library is loaded on first use, so that it costs nothing to those who only call enable().
    from tripguard._library import load as __getattr__  # noqa: F401

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.2.0"

__all__ = [
    "Cache",
    "Change",
    "Difference",
    "Explanation",
    "FrozenError",
    "Guards",
    "Line",
    "Origin",
    "Pin",
    "Recompile",
    "RecompileError",
    "RecompileHandle",
    "ShapeEnv",
    "Source",
    "Specialized",
    "StaleGraphError",
    "Stats",
    "Symbolic",
    "TripguardWarning",
    "VerificationError",
    "Waiver",
    "disable",
    "enable",
    "explain",
    "graph_changes",
    "no_recompiles",
    "on_recompile",
    "pin",
    "relax",
    "specialize",
    "stats",
]
