"""Changes to PyTorch, each made through a row of the manifest, that can be taken back."""

import functools
import traceback
from collections.abc import Callable, Iterable
from inspect import isfunction
from pathlib import Path
from typing import Any

from tripguard._dynamo.hooks import survey
from tripguard._dynamo.hooks.features import FEATURES
from tripguard._dynamo.hooks.rows import RELEASES, Hook, member
from tripguard._warnings import warn_once

Function = Callable[..., Any]

PASS: Any = object()
"""What a handler given to `Patches.instead` returns to let PyTorch's own function run."""

failed_features: set[str] = set()
"""The features whose own code has raised an error in this process."""

_ABSENT = object()
_PACKAGE = str(Path(__file__).parents[2])


def name_of(hook: Hook) -> str | None:
    """What the place is called in the installed PyTorch, or None if the row does not apply to it."""
    # To tell the release of an unknown PyTorch, all of Dynamo has to be imported.
    form = hook.form(RELEASES[0] if hook.is_same_in_all() else survey.release())
    return form.name if form else None


def target_of(hook: Hook) -> Any:
    """What is at the place now, or None if there is nothing."""
    try:
        return member(hook.owner(), name) if (name := name_of(hook)) else None
    except (ImportError, AttributeError, LookupError):
        return None


def first_line(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)  # what a backend raised
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]


def report_failure(feature: str, error: BaseException) -> None:
    """Warn of an error in Tripguard's own code, which must not fail the compile that it was watching."""
    failed_features.add(feature)
    kind, title, *_ = FEATURES[feature]
    ours = [it for it in traceback.extract_tb(error.__traceback__) if it.filename.startswith(_PACKAGE)]
    where = f", at {Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else ""
    warn_once(
        f"Tripguard failed while PyTorch was compiling, so for that code this {kind} has stepped aside: "
        f"{title} ({first_line(error)}{where}). Please report it.",
        cause=f"failure of {feature}",
    )


def _is_dynamo(error: BaseException, kind: str) -> bool:
    """Whether the error is of this class in `torch._dynamo.exc`. Dynamo steers its tracing with those."""
    return any(it.__name__ == kind and it.__module__ == "torch._dynamo.exc" for it in type(error).__mro__)


class Patches:
    """One feature's changes. A row that does not apply to the installed release is passed over."""

    def __init__(self, feature: str) -> None:
        self.feature = feature
        self._undo: list[Callable[[], object]] = []

    def set(self, hook: Hook, value: object) -> None:
        if name := self._claim(hook):
            self._put(hook.owner(), name, value)

    def set_default(self, hook: Hook, value: object) -> None:
        """Change a config entry in every thread. An assignment to the config would reach only this one."""
        if self._claim(hook):
            self._put(target_of(hook), "default", value)

    def extend(self, hook: Hook, items: list[object]) -> None:
        """Add to a list in place. What others add meanwhile stays when this is undone."""
        if self._claim(hook):
            (listed := target_of(hook)).extend(items)
            for item in items:
                self.on_undo(functools.partial(listed.remove, item))

    def wrap(self, hook: Hook, wrapper: Callable[[Any], Any]) -> None:
        """Replace a function or method by `wrapper(original)`, which gets its name and signature."""
        if name := self._claim(hook):
            made = wrapper(original := member(hook.owner(), name))
            made = functools.wraps(original)(made) if isfunction(made) else made
            is_static = type(getattr(hook.owner(), "__dict__", {}).get(name)) is staticmethod
            self._put(hook.owner(), name, staticmethod(made) if is_static else made)

    def around(self, hook: Hook, call: Function) -> None:
        """Replace a function or method by `call(original, *arguments)`. Its errors reach the user."""
        self.wrap(hook, lambda original: lambda *args, **kwargs: call(original, *args, **kwargs))

    def before(self, hooks: Hook | Iterable[Hook], observe: Function) -> None:
        """Show `observe` the arguments of each call."""

        def wrapper(original: Function) -> Function:
            def observed(*args: Any, **kwargs: Any) -> Any:
                try:
                    observe(*args, **kwargs)
                except Exception as error:
                    return self._despite(error, functools.partial(original, *args, **kwargs))
                return original(*args, **kwargs)

            return observed

        for hook in [hooks] if isinstance(hooks, Hook) else hooks:
            self.wrap(hook, wrapper)

    def after(self, hook: Hook, observe: Function) -> None:
        """Show `observe` the result, then the arguments, of each call that returns."""

        def wrapper(original: Function) -> Function:
            def observed(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                try:
                    observe(result, *args, **kwargs)
                except Exception as error:
                    return self._despite(error, lambda: result)
                return result

            return observed

        self.wrap(hook, wrapper)

    def instead(self, hook: Hook, handle: Function) -> None:
        """Let `handle(original, *arguments)` answer each call, or break the graph, unless it gives `PASS`."""

        def handled(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            try:
                result = handle(original, *args, **kwargs)
            except Exception as error:
                if _is_dynamo(error, "TorchDynamoException"):
                    raise
                return self._despite(error, functools.partial(original, *args, **kwargs))
            return original(*args, **kwargs) if result is PASS else result

        self.around(hook, handled)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _despite(self, error: Exception, proceed: Callable[[], Any]) -> Any:
        """Go on as stock would after an observer's error, and report it unless stock raises the same type."""
        if _is_dynamo(error, "RestartAnalysis"):
            raise error
        is_ours = True
        try:
            return proceed()
        except type(error):
            is_ours = False
            raise
        finally:
            if is_ours:
                report_failure(self.feature, error)

    def _claim(self, hook: Hook) -> str | None:
        assert hook.patched and self.feature in hook.needed_by, (
            f"a bug in Tripguard: the row {hook.title(RELEASES[-1])} does not list {self.feature!r}"
        )
        return name_of(hook)

    def _put(self, owner: Any, name: str, value: object) -> None:
        if isinstance(owner, dict):
            self.on_undo(functools.partial(owner.__setitem__, name, owner[name]))
            owner[name] = value
            return
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.on_undo(lambda: delattr(owner, name) if before is _ABSENT else setattr(owner, name, before))
