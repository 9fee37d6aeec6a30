"""Attaches each feature whose rows match, and keeps the reason for each that stays off."""

from collections.abc import Callable
from typing import Any

from tripguard._dynamo.hooks.features import FEATURES
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.hooks.survey import Survey


class Attachment:
    def __init__(self) -> None:
        self.survey = Survey.take()
        self._reasons = {key: "; ".join(found) for key in FEATURES if (found := self.survey.obstacles(key))}
        self.verdict: Any = None
        """For a build that is no official release: its `verdicts.Verdict`, if the engine got that far."""
        self._attached: list[Patches] = []
        self._confirmed: set[str] = set()

    def is_in_stock(self, feature: str) -> bool:
        since = FEATURES[feature].in_stock_since
        return since is not None and since <= self.survey.release

    def applies(self, feature: str) -> bool:
        """False if this release has no need or no place for the feature."""
        return not self.is_in_stock(feature) and FEATURES[feature].is_written_for(self.survey.release)

    def cause(self, feature: str) -> str | None:
        """The feature that keeps this one off, which may be this one itself. None if it is on."""
        if not self.applies(feature):
            return None
        needed = next(filter(None, map(self.cause, FEATURES[feature].needs)), None)
        return needed or (feature if feature in self._reasons else None)

    def is_on(self, feature: str) -> bool:
        return self.cause(feature) is None and self.applies(feature)

    def why_off(self, feature: str) -> str | None:
        cause = self.cause(feature)
        return cause and (self._reasons[cause] if cause == feature else f"it needs {FEATURES[cause].title}")

    def confirm(self, feature: str) -> bool:
        """Compare a feature's late rows too, and say whether it is still on."""
        if self.is_on(feature) and feature not in self._confirmed:
            if found := self.survey.late_obstacles(feature):
                self.turn_off(feature, "; ".join(found))
            self._confirmed.add(feature)
        return self.is_on(feature)

    def turn_off(self, feature: str, reason: str) -> None:
        self._reasons[feature] = reason

    def attach(self, feature: str, install: Callable[[Patches], object]) -> None:
        """Call `install` to patch PyTorch for a feature. If it is off, or that fails, nothing changes."""
        if not self.is_on(feature):
            return
        self._attached.append(patches := Patches(feature))
        try:
            install(patches)
        except Exception as error:  # PyTorch lacks something that we only import or call
            patches.undo()
            self.turn_off(feature, f"{type(error).__name__}: {error}")

    def detach(self) -> None:
        while self._attached:
            self._attached.pop().undo()
