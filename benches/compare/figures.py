"""What is measured of a system in one run, and how a query is timed."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TypeVar

T = TypeVar("T")
Cell = str | float | None
Row = tuple[Cell, ...]

RATE = "readings/s"
CPU_RATE = "readings/CPU s"
SIZE = "bytes/reading"
LOAD_CPU = "load CPU s"
SETTLED_CPU = "load and pause CPU s"
# Every other measure is a query's milliseconds.
RATES = (RATE, CPU_RATE)
COSTS = (SIZE, LOAD_CPU, SETTLED_CPU)

MOST_REPEATS = 51
QUERY_SECONDS = 3.0


class Failure(Exception):
    """The comparison would mean nothing, for a reason that needs no traceback."""


def is_query(measure: str) -> bool:
    return measure not in RATES + COSTS


def cell(value: Cell | datetime) -> Cell:
    """A time becomes milliseconds since 1970. One with no zone is in UTC."""
    if isinstance(value, datetime):
        return round(value.replace(tzinfo=value.tzinfo or UTC).timestamp() * 1e3)
    return value


@dataclass
class Figures:
    """One line of the report: a system, or one state or table of it."""

    name: str
    note: str
    # By one of RATES or COSTS, or by a query's name.
    values: dict[str, float] = field(default_factory=dict)
    answers: dict[str, list[Row]] = field(default_factory=dict)
    # What the system got wrong. Each fails the run, once the figures are printed.
    errors: list[str] = field(default_factory=list)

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
