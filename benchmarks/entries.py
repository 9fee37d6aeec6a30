"""What each further entry of a function adds to a call, with 8 and with 64 entries called in turn.

A round calls each of 64 entries once. So the first round of a turn finds every entry evicted by the other
process, and the last one shows the steady state.
"""

import os
import statistics

from engines import Worker
from overhead import Subject

TURNS = 41
ROUNDS_A_TURN = 8


def main() -> None:
    # The cores of a virtual machine can differ in speed by more than the effect that is measured.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    workers = [Worker(Subject, name, "tripguard") for name in ("eight_entries", "sixty_four_entries")]
    turns = [
        [[worker.ask("round", "hot") for _ in range(ROUNDS_A_TURN)] for worker in workers]
        for _ in range(TURNS)
    ]
    for title, index in (("first round", 0), ("last round", -1)):
        pairs = [(few[index], many[index]) for few, many in turns]
        few, many = (statistics.median(times) for times in zip(*pairs, strict=True))
        each = statistics.median(second - first for first, second in pairs) / (64 - 8)
        print(f"{title:12} 8 entries {few:.1f} us   64 entries {many:.1f} us   {each:.3f} us an added entry")
    for worker in workers:
        worker.close()


if __name__ == "__main__":
    main()
