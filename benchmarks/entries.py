"""What each further entry of a function adds to a call, with 8 and with 64 entries called in turn."""

import statistics

from engines import Worker
from overhead import Subject

ROUNDS = 41


def main() -> None:
    workers = [Worker(Subject, name, "tripguard") for name in ("eight_entries", "sixty_four_entries")]
    rounds = [[worker.ask("round", "hot") for worker in workers] for _ in range(ROUNDS)]
    few, many = (statistics.median(times) for times in zip(*rounds, strict=True))
    each = statistics.median(second - first for first, second in rounds) / (64 - 8)
    print(
        f"8 entries {few:.1f} us   64 entries {many:.1f} us   {each:.3f} us for each added entry", flush=True
    )
    for worker in workers:
        worker.close()


if __name__ == "__main__":
    main()
