"""Generates the meters' readings, the same ones each time."""

import math
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cargo import WORKLOADS
from workload import Schema

SCHEMA = Schema(numbers=("temperature", "energy"), strings=("site", "state"))
START = datetime(2024, 1, 1, tzinfo=UTC)

SITES = 20
DAY_SECONDS = 86_400
LOST_SHARE = 0.005
# A meter idles for one stretch of readings in every nine.
STRETCH_READINGS = 40
STRETCHES_PER_CYCLE = 9


@dataclass(frozen=True)
class Size:
    devices: int = 300
    # Between two readings of a meter.
    minutes: int = 10
    days: int = 365


def meter_name(number: int) -> str:
    return f"meter-{number:05d}"


def weather(second: int) -> float:
    """Degrees above the mean: a yearly cycle and a daily one."""
    days = second / DAY_SECONDS
    return 8 * math.sin(math.tau * days / 365) + 3 * math.sin(math.tau * days)


class Meter:
    """Reports a noisy temperature and a rising counter, on a schedule with its own offset."""

    def __init__(self, number: int, interval_seconds: int, chance: random.Random) -> None:
        self.name = meter_name(number)
        self.site = f"site-{number % SITES}"
        self.chance = chance
        self.first_second = int(START.timestamp()) + chance.randrange(interval_seconds)
        self.mean_temperature = chance.uniform(15, 27)
        self.energy = chance.uniform(0, 1000)
        self.readings = chance.randrange(STRETCH_READINGS * STRETCHES_PER_CYCLE)

    def read(self, second: int, warmth: float) -> str:
        self.readings += 1
        self.energy += 0.3 * self.chance.random()
        temperature = self.chance.gauss(self.mean_temperature + warmth, 0.2)
        is_idle = self.readings // STRETCH_READINGS % STRETCHES_PER_CYCLE == 0
        return (
            f'{{"deviceId":"{self.name}","timestamp":{(self.first_second + second) * 1000},'
            f'"site":"{self.site}","temperature":{temperature:.2f},"energy":{self.energy:.2f},'
            f'"state":"{"idle" if is_idle else "running"}"}}\n'
        )


def lines(size: Size) -> Iterator[str]:
    chance = random.Random(0)
    interval_seconds = 60 * size.minutes
    meters = [Meter(number, interval_seconds, chance) for number in range(size.devices)]
    for second in range(0, size.days * DAY_SECONDS, interval_seconds):
        warmth = weather(second)
        for meter in meters:
            line = meter.read(second, warmth)
            if chance.random() >= LOST_SHARE:
                yield line


def generate(size: Size) -> Path:
    """Writes the file, unless an earlier run left it."""
    path = WORKLOADS / f"history-{size.devices}x{size.minutes}min-{size.days}d.jsonl"
    if not path.exists():
        print(f"generating {path}", file=sys.stderr)
        WORKLOADS.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial")
        with unfinished.open("w") as file:
            file.writelines(lines(size))
        unfinished.rename(path)
    return path
