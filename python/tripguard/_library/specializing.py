"""The decorator that builds one specialisation of a function for each set of guards."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, final, overload

from tripguard._library.builds import Builds
from tripguard._library.cache import Cache
from tripguard._library.changes import Difference
from tripguard._library.guards import Guards

P = ParamSpec("P")
R = TypeVar("R")

Builder = Callable[Concatenate[Guards, P], Callable[..., R]]


class _Misses:
    """The slow path: the native dispatcher calls this when no entry fits."""

    def __init__(self, builder: Any, cache: Cache[Any]) -> None:
        self._builder = builder
        self._cache = cache
        self._builds = Builds()

    def bind(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> inspect.BoundArguments:
        try:
            bound = _signature(self._builder).bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(f"{self._builder.__qualname__}(): {error}") from None
        bound.apply_defaults()
        return bound

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        bound, code = self.bind(arguments, keywords), self._builder.__code__
        slots = {name: code.co_varnames.index(name) for name in bound.arguments}
        guards = Guards(bound.arguments, self._builder.__globals__)._start(slots)
        with self._builds.turn(guards._needs.builder.root, bound.arguments):
            made = self._cache.get(bound.arguments)  # another thread may have built it since the miss
            if made is None:
                made = self._builder(guards, *bound.args, **bound.kwargs)
                if not callable(made):
                    name, kind = self._builder.__qualname__, type(made).__qualname__
                    raise TypeError(f"{name} must return the specialised function, not {kind}")
                self._cache.add(guards, made)
        return made(*bound.args, **bound.kwargs)


def _signature(builder: Any) -> inspect.Signature:
    """The builder's signature without `guards`. Like the native path, it ignores `__wrapped__`."""
    bare = types.FunctionType(builder.__code__, {}, None, builder.__defaults__, builder.__closure__)
    bare.__kwdefaults__ = builder.__kwdefaults__
    whole = inspect.signature(bare)
    return whole.replace(parameters=list(whole.parameters.values())[1:])


# A `partial` forwards a call without a Python frame, and has a `__dict__`.
@final
class Specialized(functools.partial[Any], Generic[P, R]):
    """The result of `specialize`. Call it with the builder's arguments, apart from the guards."""

    cache: Cache[Callable[..., R]]
    _misses: _Misses

    if TYPE_CHECKING:

        def __call__(self, /, *arguments: P.args, **keywords: P.kwargs) -> R: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<specialized {vars(self)['__qualname__']}, {len(self.cache)} of {self.cache.limit} entries>"

    def __reduce__(self) -> Any:
        return vars(self)["__qualname__"]  # by name, as a function is

    def why_miss(self, /, *arguments: P.args, **keywords: P.kwargs) -> list[list[Difference]]:
        """For each specialisation, the most recently used first, how this call fails its guards."""
        return self.cache.why_miss(self._misses.bind(arguments, keywords).arguments)


@overload
def specialize(builder: Builder[P, R], /, *, limit: int = 8) -> Specialized[P, R]: ...
@overload
def specialize(*, limit: int = 8) -> Callable[[Builder[P, R]], Specialized[P, R]]: ...
def specialize(builder: Any = None, /, *, limit: int = 8) -> Any:
    """Decorate `builder(guards, *arguments)`, which adds guards and returns a function of the arguments.

    A call runs the function whose guards hold, and the builder first if there is none. Threads that miss
    together share one build, if its guards hold for them all.
    """
    cache: Cache[Any] = Cache(limit)
    if builder is None:
        return functools.partial(specialize, limit=limit)
    if type(builder) is not types.FunctionType:
        raise TypeError(f"specialize takes a Python function, not {type(builder).__qualname__}")
    if builder.__code__.co_argcount == 0:
        raise TypeError(f"the first parameter of {builder.__qualname__} must take the guards, by position")
    misses = _Misses(builder, cache)
    made: Specialized[Any, Any] = Specialized(cache._dispatcher(builder, misses))
    functools.update_wrapper(made, builder)
    vars(made).update(cache=cache, _misses=misses, __signature__=_signature(builder))
    return made
