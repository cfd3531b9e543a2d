"""An hour of a large fleet, its variants, and a dashboard's five queries."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import cargo
import sonde
from clickhouse import NAME as CLICKHOUSE
from comparison import Comparison
from figures import RATE, SIZE
from goals import Goal
from mongodb import TIME_SERIES
from workload import Workload, count_lines

from fleet import clickhouse, mongodb, questdb, victoriametrics
from fleet.queries import QUERIES, SCHEMA

OPTIONS = ("input", "devices", "rounds")
PEERS = {
    "clickhouse": clickhouse.measure,
    "victoriametrics": victoriametrics.measure,
    "questdb": questdb.measure,
    "mongo-timeseries": mongodb.measure_time_series,
    "mongo-buckets": mongodb.measure_buckets,
}

# By shape. The queries' goals are for just after the import, since a live dashboard never sees a
# compacted hour.
GOALS: dict[str, list[Goal]] = {
    "fleet": [
        Goal(sonde.NAME, RATE, CLICKHOUSE, 3),
        Goal(sonde.NAME, "global", CLICKHOUSE, 10),
        Goal(sonde.NAME, "building", CLICKHOUSE, 10),
        Goal(sonde.NAME, "anomalies", CLICKHOUSE, 15),
        Goal(sonde.NAME, "last", CLICKHOUSE, 10),
        Goal(sonde.NAME, "scan", CLICKHOUSE, 8),
        Goal(sonde.COMPACTED, SIZE, TIME_SERIES, 0.95),
    ],
    "sparse": [
        Goal(sonde.NAME, RATE, CLICKHOUSE, 1),
        Goal(sonde.NAME, "global", CLICKHOUSE, 1),
        Goal(sonde.COMPACTED, SIZE, CLICKHOUSE, 1),
    ],
    "random": [Goal(sonde.COMPACTED, SIZE, clickhouse.RAW, 1.1)],
    "dense": [],
    "late-sorted": [],
}


def prepare(arguments: Namespace, binary: Path | None, scratch: Path) -> Comparison:
    shape = arguments.shape
    path = arguments.input or cargo.generate(shape, arguments.devices, arguments.rounds)
    # No goal of these two needs the other queries, and `last` of a million devices takes long.
    queries = {"global": QUERIES["global"]} if shape in ("sparse", "random") else QUERIES
    workload = Workload(path.resolve(), count_lines(path), SCHEMA, queries, scratch)
    systems = PEERS | ({"sonde": partial(sonde.measure, binary)} if binary else {})
    run_once = ("mongo-timeseries", "mongo-buckets")
    return Comparison.of_workload(workload, systems, GOALS[shape], run_once)
