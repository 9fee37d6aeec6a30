"""Which Pythons the engine runs on. The build runs this file too, so it imports nothing of Tripguard's."""

import sys

NEWEST = (3, 15)


def obstacle() -> str | None:
    """Why the engine cannot be built for this Python, or None."""
    if sys.implementation.name != "cpython":
        return f"Tripguard needs CPython, and this is {sys.implementation.name}"
    if sys.platform.startswith("win"):
        return "Tripguard does not run on Windows"
    if "t" in sys.abiflags:
        return "Tripguard needs the GIL, and this is a free-threaded build of Python"
    if sys.version_info[:2] > NEWEST:
        running, newest = ("{}.{}".format(*version) for version in (sys.version_info, NEWEST))
        return f"Tripguard does not know Python {running} (it knows up to {newest})"
    return None


if __name__ == "__main__":
    print(obstacle() or "")
