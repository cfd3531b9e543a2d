"""Sonde's ratios to its peers, and the goal for each."""

from dataclasses import dataclass

import clickhouse
import mongodb
import questdb
import sonde
import victoriametrics
from figures import RATE, SIZE
from queries import PIPELINES

Medians = dict[str, dict[str, float]]

MEASURES = (RATE, SIZE, *PIPELINES)
PEERS = (
    clickhouse.NAME,
    clickhouse.OTHER_WAY,
    clickhouse.RAW,
    mongodb.TIME_SERIES,
    mongodb.BUCKETS,
    victoriametrics.NAME,
    questdb.NAME,
)

# By shape, then by measure and peer. A size's goal is the most it may be, and any other the least.
GOALS: dict[str, dict[tuple[str, str], float]] = {
    "fleet": {
        (RATE, clickhouse.NAME): 3,
        (RATE, mongodb.TIME_SERIES): 125,
        (SIZE, clickhouse.NAME): 0.55,
        (SIZE, mongodb.TIME_SERIES): 0.9,
        ("global", clickhouse.NAME): 10,
        ("global", mongodb.TIME_SERIES): 340,
        ("building", clickhouse.NAME): 10,
        ("anomalies", clickhouse.NAME): 15,
        ("last", clickhouse.NAME): 20,
        ("scan", clickhouse.NAME): 3,
    },
    "sparse": {(measure, clickhouse.NAME): 1 for measure in (RATE, SIZE, "global")},
    "random": {(SIZE, clickhouse.RAW): 1.1},
    "dense": {},
    "late-sorted": {},
}


def queries(shape: str) -> list[str]:
    """No goal of these two needs the others, and `last` of a million devices takes long."""
    return ["global"] if shape in ("sparse", "random") else list(PIPELINES)


@dataclass
class Ratio:
    measure: str
    peer: str
    # How many times as fast Sonde is, or for a size, how many times as large.
    ratio: float
    goal: float | None
    met: bool | None


def ratios(medians: Medians, shape: str) -> list[Ratio]:
    found = []
    for measure in MEASURES:
        for peer in PEERS:
            ours, theirs = (medians.get(name, {}).get(measure) for name in (sonde.NAME, peer))
            if ours is None or theirs is None:
                continue
            ratio = theirs / ours if measure in PIPELINES else ours / theirs
            goal, met = GOALS[shape].get((measure, peer)), None
            if goal is not None:
                met = ratio <= goal if measure == SIZE else ratio >= goal
            found.append(Ratio(measure, peer, ratio, goal, met))
    return found
