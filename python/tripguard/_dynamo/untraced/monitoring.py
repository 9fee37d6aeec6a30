"""Has `sys.monitoring` report the instructions of chosen code. On CPython 3.11 the engine traces frames."""

import sys
import types
from typing import Any

from tripguard import _core

_MONITORING: Any = getattr(sys, "monitoring", None)
DISABLE = _MONITORING and _MONITORING.DISABLE


class _Monitor:
    """Watches may nest. They share one tool, or each instruction would be reported once for each."""

    def __init__(self) -> None:
        self._codes: dict[int, types.CodeType] = {}
        """By address, since code from two files may be equal."""
        self._tool: int | None = None
        self._depth = 0

    def add(self, code: types.CodeType) -> bool:
        """False if other tools have taken every place."""
        if _MONITORING is None or id(code) in self._codes:
            return True
        if self._tool is None:
            # The other numbers are set aside for debuggers, coverage tools, profilers and optimisers.
            self._tool = next((it for it in (4, 3, 5) if _MONITORING.get_tool(it) is None), None)
            if self._tool is None:
                return False
            _MONITORING.use_tool_id(self._tool, "Tripguard")
            _MONITORING.register_callback(self._tool, _MONITORING.events.INSTRUCTION, _core.on_instruction)
        self._codes[id(code)] = code
        _MONITORING.set_local_events(self._tool, code, _MONITORING.events.INSTRUCTION)
        return True

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth or self._tool is None:
            return
        while self._codes:
            _MONITORING.set_local_events(self._tool, self._codes.popitem()[1], 0)
        _MONITORING.register_callback(self._tool, _MONITORING.events.INSTRUCTION, None)
        _MONITORING.free_tool_id(self._tool)
        self._tool = None


monitor = _Monitor()
