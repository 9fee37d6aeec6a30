"""Pickles PyTorch's own data, such as a compiled graph, and sets aside what `Writer` must find."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tripguard._dynamo.saving.archives import Blob
from tripguard._dynamo.saving.errors import NotSaveable


class Pickled(NamedTuple):
    data: bytes
    set_aside: list[object]

    def load(self) -> Any:
        unpickler = _Unpickler(io.BytesIO(self.data))
        unpickler.set_aside = self.set_aside
        return unpickler.load()

    def as_parts(self, name: str) -> dict[str, bytes]:
        """For adding to an entry's file. Raises NotSaveable unless only blobs have been set aside."""
        blobs = [it for it in self.set_aside if type(it) is Blob]
        if len(blobs) < len(self.set_aside):
            raise NotSaveable("its graph refers to objects of this process's")
        names = [it.name for it in blobs]
        return {name: Blob(pickle.dumps((self.data, names))), **dict(zip(names, blobs, strict=True))}

    @classmethod
    def of_parts(cls, parts: Mapping[str, bytes], name: str) -> "Pickled":
        data, names = pickle.loads(parts[name])
        return cls(data, [parts[it] for it in names])


class _Unpickler(pickle.Unpickler):
    set_aside: list[object]

    def persistent_load(self, index: int) -> object:
        return self.set_aside[index]


class _Pickler(pickle.Pickler):
    is_set_aside: Callable[[Any], bool]
    set_aside: list[object]

    def persistent_id(self, value: object) -> int | None:
        if not self.is_set_aside(value):
            return None
        self.set_aside.append(Blob(value) if type(value) is bytes else value)
        return len(self.set_aside) - 1


def pickled(value: object, is_set_aside: Callable[[Any], bool]) -> Pickled:
    pickler = _Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.is_set_aside, pickler.set_aside = is_set_aside, []
    try:
        pickler.dump(value)
    except Exception as error:
        raise NotSaveable(f"its graph cannot be pickled ({error!s:.200})") from error
    return Pickled(stream.getvalue(), pickler.set_aside)
