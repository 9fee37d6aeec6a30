"""What the methods of an opaque object have read, where they are registered as `USE_REAL`.

Dynamo runs such a method and compiles in the answer, but guards only what the class's `guard_fn` gives, if it
has one. A guard must not call the method again, since it may change the object. So it is watched as it runs.
"""

from typing import Any

from torch._dynamo.variables import script_object
from torch._library import opaque_object

from tripguard._dynamo import process_groups

from ..framework import Patches, assumed, manifest, traces_strictly
from . import untraced_code


def install(patches: Patches) -> None:
    patches.around(manifest.OPAQUE_METHOD, _call_method)


def _call_method(original: Any, variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    owner = _symbolic_object(variable) if traces_strictly(tx) else None
    is_real = opaque_object.get_member_type(type(owner), name) is opaque_object.MemberType.USE_REAL
    if owner is None or not is_real or name == "__setattr__":
        return original(variable, tx, name, args, kwargs)
    watch = untraced_code.current_watch()
    for given in (variable, *args, *kwargs.values()):
        if (value := _symbolic_object(given.realize())) is not None:
            watch.methods.start_at(value)
            assumed().opaque_objects.add((given.source, id(value)))
            _note_declared(watch.declared, value)
    watch.methods.attribute(owner, name)
    with watch.methods.watching(is_in_a_node=True):
        return original(variable, tx, name, args, kwargs)


def _symbolic_object(variable: Any) -> object:
    """The real object, if a guard can reach it. Opaque objects of the other sort are guarded by value."""
    is_opaque = isinstance(variable, script_object.CustomClassObjectVariable)
    if not (is_opaque and variable.source and variable.is_python_constant()):
        return None
    value = variable.as_python_constant()
    if process_groups.is_group(value) or process_groups.is_mesh(value):  # `groups.py` has those
        return None
    return value if opaque_object.is_opaque_symbolic_type(type(value)) else None


def _note_declared(declared: Any, value: object) -> None:
    """By a `guard_fn`, the class says which changes matter among the values that this function reads."""
    info = opaque_object.get_opaque_obj_info(type(value))
    if info and info.guard_fn and id(value) not in declared.known:
        declared.start_at(value)
        with declared.watching(is_in_a_node=True):
            info.guard_fn(value)
