"""What is measured of a system in one run, and how a query is timed."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")
Row = tuple[str | float, ...]

RATE = "readings/s"
CPU_RATE = "readings/CPU s"
SIZE = "bytes/reading"

MOST_REPEATS = 51
QUERY_SECONDS = 3.0


class Failure(Exception):
    """The comparison would mean nothing, for a reason that needs no traceback."""


@dataclass
class Figures:
    """One line of the report: a system, or one state or table of it."""

    name: str
    note: str
    # By RATE, CPU_RATE, SIZE, or a query's name for its milliseconds.
    values: dict[str, float] = field(default_factory=dict)
    answers: dict[str, list[Row]] = field(default_factory=dict)

    def ingested(self, sent: int, stored: int, seconds: float, cpu: float) -> None:
        if stored != sent:
            raise Failure(f"{self.name} holds {stored:,} readings of {sent:,}")
        self.values[RATE] = sent / seconds
        # A tiny input can take less than one tick of the CPU clock.
        if cpu > 0:
            self.values[CPU_RATE] = sent / cpu

    def time(self, query: str, run: Callable[[], T]) -> T:
        """Records the median after one run to warm up, and returns the last run's result."""
        result = run()
        seconds: list[float] = []
        while len(seconds) < MOST_REPEATS and sum(seconds) < QUERY_SECONDS:
            # Freeing the last result is no part of the next query.
            del result
            start = time.perf_counter()
            result = run()
            seconds.append(time.perf_counter() - start)
        self.values[query] = 1e3 * statistics.median(seconds)
        return result
