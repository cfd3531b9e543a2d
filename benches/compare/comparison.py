"""What each shape gives the runner: its input, how each system is measured, and its goals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

from figures import Figures
from goals import Goal
from query_spec import Ranking
from workload import Workload

# Measures one system once, in an empty folder. It is sent to another process, so it must pickle.
Measure = Callable[[Path], list[Figures]]


@dataclass
class Comparison:
    input: Path
    readings: int
    # By the system's name in `--systems`.
    measures: dict[str, Measure]
    goals: list[Goal]
    rankings: dict[str, Ranking] = field(default_factory=dict)
    # Systems that are so slow that one run evens out the noise.
    run_once: tuple[str, ...] = ()

    @classmethod
    def of_workload(
        cls,
        workload: Workload,
        systems: Mapping[str, Callable[[Workload, Path], list[Figures]]],
        goals: list[Goal],
        run_once: tuple[str, ...] = (),
    ) -> Self:
        measures: dict[str, Measure] = {
            name: partial(measure, workload) for name, measure in systems.items()
        }
        rankings = {name: it.ranking for name, it in workload.queries.items() if it.ranking}
        return cls(workload.path, workload.readings, measures, goals, rankings, run_once)
