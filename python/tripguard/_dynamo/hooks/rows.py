"""What a row of the manifest is, and how it is compared with the installed PyTorch."""

import hashlib
import importlib
import inspect
import linecache
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

from tripguard._objects.lookups import ABSENT

RELEASES = range(10, 17)
"""The PyTorch releases that Tripguard has been ported to, each as the N of 2.N."""

_STARS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def member(owner: Any, name: str) -> Any:
    """An attribute, or an item if the owner is a dict.

    `outer.inner` is the code of a nested function, and `*` is the whole of a module.
    """
    if name == "*":
        return owner
    first, _, inner = name.partition(".")
    found = owner.get(name, ABSENT) if isinstance(owner, dict) else getattr(owner, first, ABSENT)
    if inner and found is not ABSENT:
        constants = getattr(getattr(inspect.unwrap(found), "__code__", None), "co_consts", ())
        found = next((it for it in constants if getattr(it, "co_name", None) == inner), ABSENT)
    if found is ABSENT:
        raise LookupError("is gone")
    return found


def _documented_parameters(function: Any) -> list[str]:
    """pybind11 has the signature in the first line of the docstring."""
    names = re.findall(r"(\w+): ", (function.__doc__ or "").partition("\n")[0])
    return ["_" if re.fullmatch(r"arg\d+", name) else name for name in names]


def parameters(function: Any) -> list[str]:
    """The names of a function's parameters. One that pybind11 leaves unnamed is `_`."""
    is_plain = type(function) is types.FunctionType and not vars(function)
    if is_plain and not function.__code__.co_flags & _STARS:
        code = function.__code__  # the usual case, for which `inspect` is slow
        return list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    if isinstance(function, types.BuiltinFunctionType) and not getattr(function, "__text_signature__", None):
        return _documented_parameters(function)
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return _documented_parameters(function)
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [stars.get(it.kind, "") + it.name for it in listed]  # type: ignore[call-overload]


def source(function: Any) -> str:
    """The text of a function, code object or module without comment lines and blank lines, or else ""."""
    if isinstance(function, types.ModuleType):
        return "\n".join(it.rstrip() for it in linecache.getlines(function.__file__ or "") if _is_code(it))
    # A function that `contextmanager` has made does nothing but run the one that it wraps.
    if getattr(function, "__code__", None) and function.__code__.co_filename.endswith("contextlib.py"):
        function = function.__wrapped__
    if not isinstance(code := getattr(function, "__code__", function), types.CodeType):
        return ""
    # `inspect.getsource` would take most of the time that `enable()` does.
    lines, start = linecache.getlines(code.co_filename), code.co_firstlineno - 1
    if start >= len(lines):
        return ""
    deeper = " " * (len(lines[start]) - len(lines[start].lstrip()) + 1)
    end = max(it or 0 for _, _, it in code.co_lines())
    while end < len(lines) and (lines[end].startswith(deeper) or not _is_code(lines[end])):
        end += 1
    return "\n".join(line.rstrip() for line in lines[start:end] if _is_code(line))


def _is_code(line: str) -> bool:
    return line.lstrip()[:1] not in ("", "#")


def digest(function: Any) -> str:
    return hashlib.sha256(source(function).encode()).hexdigest()[:12]


class Name:
    """We rely on the name alone."""

    def __init__(self, name: str) -> None:
        self.name = name

    def check(self, owner: Any, *, trusting: bool) -> None:
        """Raises LookupError, saying what differs. `trusting` is true on a release in `RELEASES`."""
        member(owner, self.name)


class Signature(Name):
    """We rely on a function's parameters. A last one of `...` stands for any others."""

    def __init__(self, name: str, expected: tuple[str, ...]) -> None:
        self.name, self.expected = name, expected

    @classmethod
    def parse(cls, text: str) -> "Signature":
        name, _, listed = text.removesuffix(")").partition("(")
        return cls(name, tuple(filter(None, listed.split(", "))))

    def check(self, owner: Any, *, trusting: bool) -> None:
        actual, expected = parameters(member(owner, self.name)), list(self.expected)
        if expected[-1:] == ["..."]:
            expected[-1:] = actual[len(expected) - 1 :]
        # On a known release, `*args, **kwargs` means that another library has wrapped the function.
        is_wrapped = trusting and [it.count("*") for it in actual[-2:]] == [1, 2]
        if actual != expected and not is_wrapped:
            raise LookupError(f"takes ({', '.join(actual)}), not ({', '.join(self.expected)})")


class Digest(Name):
    """The engine does this function's work itself, so we rely on its whole text."""

    def __init__(self, name: str, expected: str) -> None:
        self.name, self.expected = name, expected

    def check(self, owner: Any, *, trusting: bool) -> None:
        if (actual := digest(member(owner, self.name))) != self.expected:
            raise LookupError(f"has other source: its digest is {actual}, not {self.expected}")


class Field(Name):
    """We rely on an attribute that a class's `__init__` gives to each instance."""

    def check(self, owner: Any, *, trusting: bool) -> None:
        code: types.CodeType = inspect.unwrap(owner.__init__).__code__
        if self.name not in code.co_names:
            raise LookupError("is no longer set by __init__")


class Builtin(Name):
    """We give a module a global that hides this builtin, so the module must not have one of its own."""

    def check(self, owner: Any, *, trusting: bool) -> None:
        if self.name in vars(owner):
            raise LookupError("is no longer the builtin")


Forms = Mapping[int, Name | str | None]


class Hook:
    """One row: a place in PyTorch, what we rely on there in each release, and the features that need it.

    Args:
        owner: A module and, after a colon, a path in it. A leading dot stands for `torch._dynamo.`.
        forms: What we rely on from each release until the next that is listed, or None where the place
            does not exist or is not needed. Text is a `Signature`. One form alone holds for every release.
        needed_by: Keys of `features.FEATURES`, with spaces between them.
        patched: False if we only call or reproduce what is there.
        inherited_since: The release from which the class inherits the method. Until then it must have one
            of its own, or else the work that we watch has moved elsewhere.
        is_late: `enable()` passes over this row, since its module is slow to import and few programs need
            it. `Attachment.confirm` compares it before the feature is first used.
    """

    def __init__(
        self,
        owner: str,
        forms: Forms | Name | str,
        needed_by: str,
        *,
        patched: bool = True,
        inherited_since: int | None = None,
        is_late: bool = False,
    ) -> None:
        self.owner_path = "torch._dynamo" + owner if owner.startswith(".") else owner
        self.needed_by = tuple(needed_by.split())
        self.patched = patched
        self.is_late = is_late
        self._inherited_since = inherited_since
        listed = forms if isinstance(forms, Mapping) else {RELEASES[0]: forms}
        self._forms = {
            since: Signature.parse(form) if isinstance(form, str) else form for since, form in listed.items()
        }

    def form(self, release: int) -> Name | None:
        for since in reversed(self._forms):
            if since <= release:
                return self._forms[since]
        return None

    def is_same_in_all(self) -> bool:
        return list(self._forms) == [RELEASES[0]]

    def owner(self) -> Any:
        module, _, path = self.owner_path.partition(":")
        found = sys.modules.get(module) or importlib.import_module(module)
        for name in filter(None, path.split(".")):
            found = getattr(found, name)
        return found

    def title(self, release: int) -> str:
        form = self.form(release) or next(filter(None, reversed(self._forms.values())))
        return f"{re.split('[.:]', self.owner_path)[-1]}.{form.name}"

    def problem(self, release: int, *, trusting: bool) -> str | None:
        """How the installed PyTorch differs here from that release, or None if it does not."""
        if (form := self.form(release)) is None:
            return None
        try:
            owner = self.owner()
        except (ImportError, AttributeError):
            return f"{self.owner_path.replace(':', '.')} is gone"
        try:
            form.check(owner, trusting=trusting)
            is_method = isinstance(form, Signature) and isinstance(owner, type)
            may_inherit = release >= (self._inherited_since or RELEASES.stop)
            if is_method and form.name not in vars(owner) and not may_inherit:
                raise LookupError("is gone")
        except (LookupError, AttributeError) as difference:
            return f"{self.title(release)} {difference}"
        return None
