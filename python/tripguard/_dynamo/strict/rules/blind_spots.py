"""What a trace relies on, and no guard can mend, since Dynamo or the backend gets it wrong even afresh.

This rule adds no guard. It has `tripguard audit` name the function as unaudited, and keeps such code from
being saved, shared, or compiled past stock's recompile limit.
"""

from typing import Any

from torch._dynamo.source import AttrSource, GenericAttrSource
from torch._dynamo.variables import NewGlobalVariable

from tripguard._dynamo.untraced.steps import is_namespace
from tripguard._objects.lookups import instance_dict

from ..framework import Patches, assumed, manifest

_FROM_A_FAKE = ("_version", "retains_grad", "output_nr", "_backward_hooks", "_post_accumulate_grad_hooks")


def install(patches: Patches) -> None:
    patches.before(manifest.TENSOR_GETATTR, _attribute_read)
    patches.before(manifest.GRAPH_FINISHED, _graph_finished)


def _attribute_read(variable: Any, tx: Any, name: str) -> None:
    if name in _FROM_A_FAKE and variable.source is not None:
        assumed().unseen.add(f"it reads a tensor's {name}, which Dynamo takes from a stand-in")


def _graph_finished(output: Any, *_: Any, **__: Any) -> None:
    if _has_two_views_of_a_dict(output.side_effects):
        assumed().unseen.add("it uses one dict both as a dict and as attributes or globals, and changes it")


def _is_reached_as_attributes(source: Any) -> bool:
    """Dynamo does know that `x.__dict__` holds the attributes of `x`."""
    return type(source) in (AttrSource, GenericAttrSource) and source.member == "__dict__"


def _has_two_views_of_a_dict(effects: Any) -> bool:
    """Whether a store through one view would be missed by a read through the other."""
    met = [(it, effects.id_to_variable.get(id(it))) for it in effects.keepalive]
    met = [(it, variable) for it, variable in met if variable is not None and variable.source]
    dicts = [pair for pair in met if type(pair[0]) is dict and not _is_reached_as_attributes(pair[1].source)]
    appended, assigned = assumed().searched_for, effects.store_attr_mutations
    changed = [it for it, its in dicts if effects.is_modified(its) or (its.source, dict) in appended]
    # Either the dict changes or its owner does, and then any use of the other one counts.
    owners = [it for it, variable in met if changed or variable in assigned]
    views = {id(instance_dict(it)): effects.id_to_variable[id(it)] in assigned for it in owners}
    assigns_globals = any(type(it) is NewGlobalVariable for it in assigned)
    if any(views.get(id(it)) or (assigns_globals and is_namespace(it)) for it, _ in dicts):
        return True
    return any(id(it) in views or is_namespace(it) for it in changed)
