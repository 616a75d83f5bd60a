"""The median time of a call."""

import statistics
import time
from collections.abc import Callable

from .suite import Options

Call = Callable[[], object]
Clock = Callable[[Call, int], float]  # The seconds that so many back-to-back calls take.

SLOW = 0.15  # Seconds. A call this long gains nothing from a warm-up.


def wall_clock(run: Call, count: int, wait: Call = lambda: None) -> float:
    """`wait` returns once asynchronous work has ended."""
    wait()
    start = time.perf_counter()
    for _ in range(count):
        run()
    wait()
    return time.perf_counter() - start


def settle(step: float = 0.02, limit: float = 1.0) -> None:
    """Return once this process's threads have stopped spinning, or after `limit` seconds."""
    for _ in range(round(limit / step)):
        before = time.process_time()
        time.sleep(step)
        if time.process_time() - before < step / 10:
            return


def median_seconds(run: Call, budget: float, clock: Clock = wall_clock) -> float:
    """Spend about `budget` seconds on batches long enough to hide the cost of the clock."""
    if (first := clock(run, 1)) > SLOW:
        return first
    count, samples = 1, []
    while len(samples) < 3 or sum(samples) < budget:
        samples.append(clock(run, count))
        if samples[-1] < budget / 16:  # Any batch may show this: the first ones pay for waking threads.
            count, samples = count * 2, []
    return statistics.median(samples) / count


def in_turns(calls: dict[str, Call], options: Options, clock: Clock = wall_clock) -> dict[str, float]:
    """The median seconds of calls that share a process."""
    turns = [
        [median_seconds(run, options.budget, clock) for run in calls.values()] for _ in range(options.rounds)
    ]
    return dict(zip(calls, map(statistics.median, zip(*turns, strict=True)), strict=True))
