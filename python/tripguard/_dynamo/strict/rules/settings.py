"""The settings with which PyTorch trades guards for speed."""

from ..framework import Patches, manifest


def install(patches: Patches) -> None:
    for hook in manifest.SKIPPED_GUARDS:
        patches.set_default(hook, False)
