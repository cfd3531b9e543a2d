"""The Time Series Benchmark Suite, unchanged, through MongoDB's protocol.

TSBS's own programs take Sonde and a MongoDB time-series collection through these steps, with the
same Go driver:

1. Load `cpu-only`, 100 hosts for a day, with a worker for each core. The server's CPU seconds are
   reported beside the rate, since the loader shares the cores.
2. Pause for 10 s, with no `compact`. The CPU of the load and the pause shows work that was put off.
3. Run six queries of each of ten types, and report TSBS's median for each type. They then run again
   for their answers, which are compared without `_id`, and in order where the query sorts.
4. Load `devops`, 10 hosts for 30 minutes. All 16,200 readings must be stored, under 60 sets of
   tags.
"""

from argparse import Namespace
from functools import partial
from pathlib import Path

import sonde
from comparison import Comparison, Measure
from figures import LOAD_CPU, RATE, Failure
from goals import MEAN, WORST, Goal
from mongodb import TIME_SERIES

from tsbs import systems
from tsbs.inputs import Inputs
from tsbs.programs import Programs

OPTIONS = ("devices", "days")
PEERS = {"mongo-timeseries": systems.measure_mongodb}

GOALS = [
    Goal(sonde.NAME, RATE, TIME_SERIES, 1.5),
    Goal(sonde.NAME, LOAD_CPU, TIME_SERIES, 0.25),
    Goal(sonde.NAME, MEAN, TIME_SERIES, 8),
    Goal(sonde.NAME, WORST, TIME_SERIES, 1.5),
]
USUAL_HOSTS = 100
# Two of the queries pick this many.
LEAST_HOSTS = 8


def prepare(arguments: Namespace, binary: Path | None, scratch: Path) -> Comparison:
    hosts = arguments.devices or USUAL_HOSTS
    if hosts < LEAST_HOSTS:
        raise Failure(f"TSBS's queries need at least {LEAST_HOSTS} devices")
    programs = Programs.install()
    inputs = Inputs.generate(programs, hosts, arguments.days or 1, scratch)
    measures: dict[str, Measure] = {
        name: partial(measure, programs, inputs) for name, measure in PEERS.items()
    }
    if binary:
        measures["sonde"] = partial(systems.measure_sonde, binary, programs, inputs)
    return Comparison(inputs.cpu_only, inputs.readings, measures, GOALS)
