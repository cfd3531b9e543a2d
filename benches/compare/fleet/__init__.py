"""An hour of a large fleet, its variants, and a dashboard's five queries.

10,000 sensors report every 5 s. Each system's set-up, and when its ingest counts as done:

- sonde: its defaults, queried through pymongo. Timed until `sonde import` returns.
- clickhouse: in-process, through chdb. A MergeTree ordered by device and time, with Delta and ZSTD
  codecs, and a 5-minute materialized view. Timed until the insert returns with both tables synced.
  Sized and queried after `OPTIMIZE FINAL`.
- mongo-timeseries: a time-series collection with a writer for each core, in one run. Timed until
  the last write is journaled.
- mongo-buckets: an upsert into a 5-minute bucket for each of the first 300,000 readings, in one
  run. Timed in the same way, and not queried.
- victoriametrics: a series for each number of each device. It has no log, so it is timed until it
  has stopped. Sized after a forced merge.
- questdb: a table with a write-ahead log, and `cairo.commit.mode=sync`. Timed until the log is
  applied. Its size is that of its columns.

Sonde and ClickHouse parse the JSON file. The others are sent BSON or line protocol that is made
beforehand, and their loader's CPU is not counted.
"""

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
