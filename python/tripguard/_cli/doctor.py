"""`tripguard doctor`: the versions, and whether each protection, report and shortcut is on."""

import argparse
import os
import platform
import sys
import warnings
from typing import Any

import tripguard
from tripguard._dynamo.hooks.features import FEATURES


def register(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="say what is on and off with this PyTorch and Python")
    parser.set_defaults(run=_run)


def _enable() -> tuple[Any, str]:
    """What `enable()` attached to PyTorch, or None and the reason."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tripguard.TripguardWarning)
        try:
            tripguard.enable(cuda_graphs=True)
        except (ImportError, OSError) as error:
            return None, str(error)
    plugin = sys.modules.get("tripguard._plugin")
    said = [str(it.message) for it in caught if it.category is tripguard.TripguardWarning]
    disabled = f"TRIPGUARD_DISABLE is set to {os.environ.get('TRIPGUARD_DISABLE')!r}"
    return plugin and plugin.attachment(), next(iter(said), disabled)


def _why_not_offered(key: str, survey: Any) -> str | None:
    """Such a feature is no fault of the installation, so it leaves the exit code alone."""
    feature = FEATURES[key]
    if feature.since > survey.release:
        return f"it needs PyTorch 2.{feature.since}"
    if not feature.is_written_for(survey.release):
        return f"it is not written for PyTorch 2.{survey.release}"
    return "it needs a known release" if key == "captured_graphs" and not survey.is_ported else None


def _state(key: str, attachment: Any) -> str:
    feature = FEATURES[key]
    if why := _why_not_offered(key, attachment.survey):
        return f"n/a  {feature.title} ({why})"
    if why := attachment.why_off(key):
        return f"off  {feature.title}: {why}"
    return f"on   {feature.title}{' (PyTorch guards this itself)' if attachment.is_in_stock(key) else ''}"


def _run(_options: argparse.Namespace) -> int:
    attachment, reason = _enable()
    version = getattr(sys.modules.get("torch"), "__version__", "not loaded")
    if attachment and not attachment.survey.is_ported:
        version = f"{version} (unknown to Tripguard, and most like 2.{attachment.survey.release})"
    print(f"Tripguard  {tripguard.__version__}")
    print(
        f"Python     {platform.python_version()} ({platform.python_implementation()}, {platform.machine()})"
    )
    print(f"PyTorch    {version}")
    if not attachment:
        print(f"\nEverything is off: {reason}")
        return 1

    if verdict := attachment.verdict:
        outcome = "the engine has not passed" if verdict.problem else "the engine has passed"
        print(f"Build      no official release; {outcome} its test against this build's own guards")
        print(
            f"Verdict    {f'kept in {verdict.file}' if verdict.file else 'not kept: each start tests again'}"
        )

    offered = [it for it in FEATURES if not _why_not_offered(it, attachment.survey)]
    off = [it for it in offered if not attachment.confirm(it) and attachment.why_off(it)]
    for kind in ("protection", "report", "shortcut"):
        print(f"\n{kind.capitalize()}s")
        for key, feature in FEATURES.items():
            if feature.kind == kind:
                print(f"  {_state(key, attachment)}")
    everything = (
        "Everything" if len(offered) == len(FEATURES) else "Everything that is offered for this PyTorch"
    )
    print(f"\n{len(off)} of {len(FEATURES)} are off." if off else f"\n{everything} is on.")
    return 1 if off else 0
