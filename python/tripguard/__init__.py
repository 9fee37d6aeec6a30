"""Tripguard: a C++ guard engine for torch.compile that checks more and costs less."""

from tripguard._core import VerificationError
from tripguard._dynamo.strict import Waiver, relax
from tripguard._reports.history import explain, no_recompiles
from tripguard._reports.records import Change, Explanation, Line, Recompile, RecompileError
from tripguard._stats import Stats, stats
from tripguard._switch import disable, enable
from tripguard._warnings import TripguardWarning

__version__ = "0.1.0"

__all__ = [
    "Change",
    "Explanation",
    "Line",
    "Recompile",
    "RecompileError",
    "Stats",
    "TripguardWarning",
    "VerificationError",
    "Waiver",
    "disable",
    "enable",
    "explain",
    "no_recompiles",
    "relax",
    "stats",
]
