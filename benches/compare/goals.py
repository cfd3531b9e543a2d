"""Sonde's ratios to its peers, and whether each meets its goal."""

import statistics
from dataclasses import dataclass

import sonde
from figures import COSTS, is_query

# By line of the report, then by measure.
Medians = dict[str, dict[str, float]]

# Of the ratios of the queries that both systems ran.
MEAN = "geometric mean"
WORST = "worst query"


@dataclass(frozen=True)
class Goal:
    subject: str
    measure: str
    peer: str
    # The most that a cost's ratio may be, and the least for any other.
    bound: float


@dataclass
class Ratio:
    # Sonde, before or after a compaction.
    subject: str
    measure: str
    peer: str
    # How many times as fast Sonde is, or for a cost, how many times as much it takes.
    ratio: float
    goal: float | None
    met: bool | None


def divide(ours: dict[str, float], theirs: dict[str, float]) -> dict[str, float]:
    found = {
        measure: theirs[measure] / value if is_query(measure) else value / theirs[measure]
        for measure, value in ours.items()
        # A tiny input can take less than one tick of a clock.
        if value and theirs.get(measure)
    }
    queries = [ratio for measure, ratio in found.items() if is_query(measure)]
    if len(queries) > 1:
        found |= {MEAN: statistics.geometric_mean(queries), WORST: min(queries)}
    return found


def ratios(medians: Medians, goals: list[Goal]) -> list[Ratio]:
    bounds = {(goal.subject, goal.measure, goal.peer): goal.bound for goal in goals}
    subjects = [name for name in medians if name in (sonde.NAME, sonde.COMPACTED)]
    peers = [name for name in medians if name not in subjects]
    found = []
    for subject in subjects:
        for peer in peers:
            for measure, ratio in divide(medians[subject], medians[peer]).items():
                bound, met = bounds.get((subject, measure, peer)), None
                if bound is not None:
                    met = ratio <= bound if measure in COSTS else ratio >= bound
                found.append(Ratio(subject, measure, peer, ratio, bound, met))
    return found
