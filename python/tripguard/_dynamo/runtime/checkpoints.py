"""Has a checkpoint recompute with the entries that its forward pass ran: see `src/dynamo/replay.h`."""

from typing import Any

from tripguard import _core
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches


def _following(hook_class: type, *, is_replay: bool) -> type:
    """Subclass the context manager around a checkpoint's pass, to log the entries run or to replay them."""

    class Hook(hook_class):  # type: ignore[misc]
        def __init__(self, checkpoint: Any, *arguments: Any) -> None:
            super().__init__(checkpoint, *arguments)
            fields = vars(checkpoint() if is_replay else checkpoint)  # a replay gets a weak reference
            self._log = fields.setdefault("_tripguard_log", _core.EntryLog())

        def __enter__(self) -> None:
            super().__enter__()
            self._pass = _core.CheckpointPass(self._log, is_replay)

        def __exit__(self, *exception: object) -> None:
            del self._pass
            super().__exit__(*exception)

    return Hook


def install(patches: Patches) -> None:
    patches.wrap(manifest.CHECKPOINT_FORWARD, lambda stock: _following(stock, is_replay=False))
    patches.wrap(manifest.CHECKPOINT_RECOMPUTED, lambda stock: _following(stock, is_replay=True))
