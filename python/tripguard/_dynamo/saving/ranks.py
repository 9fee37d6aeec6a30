"""Ranks share an entry, unless its compile has read what differs between them.

The rank comes from a process group or from a device mesh, so both are watched. A variable that holds the
rank, in the program or in the environment, has a guard like any other.
"""

import contextlib
import contextvars
import dataclasses
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from tripguard._dynamo.hooks import manifest, survey
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.process_groups import RANK_TAG
from tripguard._dynamo.saving import descriptions
from tripguard._dynamo.saving.errors import Rejected
from tripguard._dynamo.saving.events import log
from tripguard._dynamo.saving.writing import Call

# They pass the question on, for whoever has called them.
_GO_BETWEENS = (
    "torch.distributed.distributed_c10d",
    "torch.distributed.device_mesh",
    "tripguard._dynamo.hooks",
)
# They ask only for a log or a file's name, or for a guard that asks again in each process.
_ONLOOKERS = (
    *("torch._logging", "torch._dynamo.pgo", "torch._inductor.debug"),
    *("tripguard._cli", "tripguard._dynamo.saving", "tripguard._dynamo.strict"),
)
# These call operators, and never a mesh.
_CALL_OPERATORS = {
    *("torch._dynamo.utils", "torch.fx.interpreter", "torch.fx.experimental.proxy_tensor"),
    *("torch.autograd.graph", "torch._ops", "torch._tensor", "torch.nn.functional", "torch.utils._stats"),
}
_KEPT_BY_A_MESH = {"_coordinate_on_dim", "_rank"}
_PACKAGES = ("torch.distributed", "torch._C._distributed_c10d", "torch._ops._c10d", "torch._ops.c10d")


@dataclasses.dataclass
class Reads:
    """What one compile has learned of its place in the job."""

    rank: bool = False
    group: bool = False
    """Anything else of the process group, such as its size."""
    device: bool = False
    """Whether the graph holds on to a GPU, though `compile_on_one_rank` is set."""


current = contextvars.ContextVar[Reads | None]("ranks", default=None)


@contextlib.contextmanager
def watching(reads: Reads) -> Iterator[None]:
    token = current.set(reads)
    try:
        yield
    finally:
        current.reset(token)


def is_initialized() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def own() -> int | None:
    return dist.get_rank() if is_initialized() else None


def are_many() -> bool:
    return is_initialized() and dist.get_world_size() > 1


def collectives_so_far() -> int:
    """How many this process has started, in any group. Another thread may ask."""
    count = 0
    for group in list(dist.distributed_c10d._world.pg_map) if is_initialized() else ():
        try:
            count += 1 + group._get_sequence_number_for_group()  # making a group is a collective too
        except RuntimeError:  # this backend does not count
            count += 1
    return count


def may_change_device() -> bool:
    """Whether graphs and guards speak of the current GPU, and not of its number."""
    return survey.release() >= 16 and bool(torch.compiler.config.compile_on_one_rank)


def is_the_current_gpu(device: Any) -> bool:
    gpu = torch.accelerator.current_accelerator(check_available=True)
    return bool(gpu and device == torch.device(gpu.type, torch.accelerator.current_device_index()))


def place_of(device: torch.device) -> object:
    """What must be the same of a tensor's device in each rank that shares an entry."""
    return device.type if may_change_device() and is_the_current_gpu(device) else device


def names_a_gpu(values: Iterable[object]) -> bool:
    devices: Any = (it.device if isinstance(it, torch.Tensor) else it for it in values)
    return any(type(it) is torch.device and it.index is not None for it in devices)


def _asker() -> str:
    """The module of the code that wants the rank."""
    frame: Any = sys._getframe(2)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_GO_BETWEENS):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _asking(original: Any, owner: Any, *arguments: Any) -> Any:
    """Under `compile_on_one_rank` a mesh answers with a symbol, which each rank works out at run time."""
    answer, reads = original(owner, *arguments), current.get()
    if reads and not reads.rank and not isinstance(answer, torch.SymInt):
        asker = _asker()
        # DTensor's dispatcher, in C++, asks for the whole coordinate only to see that there is one.
        is_the_dispatcher = original.__name__ == "get_coordinate" and asker in _CALL_OPERATORS
        if not is_the_dispatcher and not asker.startswith(_ONLOOKERS):
            log.debug("this compile reads the rank, in %s", asker)
            reads.rank = True
    return answer


def _sizing_a_shard(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The size of a shard does not tell the rank if the first rank's is as large as the last one's."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    if current.get() is None or len(args) != 5:
        return original(*args, **kwargs)
    shape, mesh_shape, _, placements, skips_offset = args
    is_plain = all(type(it) is int for it in shape) and all(
        type(it) in (Shard, Replicate, Partial) for it in placements
    )
    if skips_offset and is_plain:
        ends = [0] * len(mesh_shape), [it - 1 for it in mesh_shape]
        first, last = (original(shape, mesh_shape, it, placements, True) for it in ends)
        if first == last:
            return first
    return original(*args)


def tagged(rank: int | None) -> Any:
    """Keeps apart what each rank compiles in PyTorch's caches, since their keys lack the rank.

    A rank that loads a shared entry takes the tag of the rank that has compiled it.
    """
    tag = {} if rank is None else {"cache_key_tag": f"{torch.compiler.config.cache_key_tag}{RANK_TAG}{rank}"}
    return torch.compiler.config.patch(tag)


def without_the_tag(original: Any, *arguments: Any) -> Any:
    """For a key that has all that it depends on, as that of a kernel's tuning does."""
    with torch.compiler.config.patch(
        cache_key_tag=torch.compiler.config.cache_key_tag.partition(RANK_TAG)[0]
    ):
        return original(*arguments)


def _hashing_an_input(original: Any, pickler: Any, fake: Any) -> Any:
    """PyTorch's keys have all of a mesh, with this rank's place in it. The tag stands in for that."""
    if RANK_TAG in torch.compiler.config.cache_key_tag and type(fake.real_obj) is dist.DeviceMesh:
        return str, (descriptions.describe(fake.real_obj),)
    return original(pickler, fake)


def is_of_the_package(value: Any) -> bool:
    """Whether this is a part of `torch.distributed`, or an instance of a class from there."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        names = [vars(value).get("__name__")]
    elif kind in (
        types.FunctionType,
        types.BuiltinFunctionType,
        torch._ops.OpOverload,
        torch._ops.OpOverloadPacket,
    ):
        names = [value.__module__]
    elif kind is types.MethodType:
        return is_of_the_package(value.__func__) or is_of_the_package(value.__self__)
    else:
        names = [it.__module__ for it in type.mro(value if issubclass(kind, type) else kind)]
    return any(str(it).startswith(_PACKAGES) for it in names)


def note(reads: Reads, met: Iterable[object], codes: Iterable[types.CodeType]) -> None:
    """Add what follows from the objects that a trace has met, and from the program's code that it has run."""
    reads.group = reads.group or any(map(is_of_the_package, met))
    if reads.group:  # Dynamo takes these attributes from a mesh without calling anything
        reads.rank = reads.rank or any(_KEPT_BY_A_MESH.intersection(it.co_names) for it in codes)


def is_in(pickled: bytes) -> bool:
    """Whether a device mesh has been pickled by value."""
    return b"_coordinate_on_dim" in pickled


def _group() -> str:
    return f"{dist.get_world_size()} ranks on {dist.get_backend()}" if is_initialized() else "none"


def _device() -> int:
    return int(torch.accelerator.current_device_index())


def _same(what: str, ask: Any, expected: object) -> None:
    if (now := ask()) != expected:
        raise Rejected(f"{what}: {expected} -> {now}")


def checks(reads: Reads) -> Iterator[Call]:
    if reads.rank or reads.group:
        yield Call(_same, "the process group", _group, _group())
    if reads.rank:
        yield Call(_same, "the rank", own, own())
    if reads.device and torch.accelerator.is_available():
        yield Call(_same, "the current device", _device, _device())


def install(patches: Patches) -> None:
    for hook in manifest.RANK_ASKED:
        patches.around(hook, _asking)
    patches.around(manifest.OBJECT_HASHED, _hashing_an_input)
    patches.around(manifest.SHARD_SIZED, _sizing_a_shard)
