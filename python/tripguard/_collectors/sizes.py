"""Tells apart the reasons for which a size is compiled in, since `dynamic=True` removes only one of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch._dynamo.source import TensorProperty, TensorPropertySource

from tripguard._collectors import lines
from tripguard._dynamo.lowering.draft import Note
from tripguard._reports.records import Line

Fixed = Mapping[tuple[str, int], Line | None]
"""By Dynamo's name for a tensor and a dimension, the line that needed that size's exact value."""


def fixed_by_the_code(shape_env: Any) -> Fixed:
    """The sizes that a trace began with as symbols, and ended with as numbers."""
    fixed = {}
    places: dict[object, object] = {}
    for guard in shape_env.guards:
        if guard.expr.is_Equality:
            places.setdefault(guard.expr.rhs, guard.sloc)
    for symbol, sources in shape_env.var_to_sources.items():
        if (size := shape_env.replacements.get(symbol)) is None:
            continue
        if (size := size.xreplace(shape_env.replacements)).is_number:
            place = places.get(size) or shape_env.replacements_slocs.get(symbol)
            line = lines.relied_on(Note([f"# {place}"], None, False))
            for it in sources:
                if isinstance(it, TensorPropertySource) and it.prop is TensorProperty.SIZE:
                    fixed[it.base.name, it.idx or 0] = line
    return fixed


def cause(
    old: Sequence[int | None], new: Sequence[int], is_weight: bool, note: Note, fixed: Fixed
) -> tuple[str, Line | None]:
    """The kind of a change of shape, and the line that fixed the size, if one did. None in `old` is any."""
    if len(old) != len(new):
        return "rank", None
    if is_weight:
        return "weight_size", None
    changed = [index for index, size in enumerate(old) if size not in (None, new[index])]
    text = note.verbose_parts[0] if note.verbose_parts else ""
    own = {index: line for (name, index), line in fixed.items() if text.startswith(f"check_tensor({name},")}
    if changed and all(index in own for index in changed):
        return "fixed_size", own[changed[0]]
    crosses = any(was != now and (was in (0, 1) or now in (0, 1)) for was, now in zip(old, new, strict=True))
    return "size_0_or_1" if crosses else "size", None
