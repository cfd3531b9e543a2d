"""A year of meters that report every few minutes, and an analyst's twelve queries.

300 meters at 20 sites report a temperature, an energy counter and a state every 10 minutes, and one
reading in 200 is lost: 15.7 million readings. queries.py has the queries. With `--input`, a gap is
a silence of over 15 minutes. Each system's set-up, and when its ingest counts as done:

- sonde: its defaults, queried through pymongo. Timed until `sonde import` returns.
- clickhouse: a MergeTree in monthly partitions, ordered by device and time, with Delta and ZSTD
  codecs and no view. Timed until the insert returns, synced. Sized and queried after
  `OPTIMIZE FINAL`.
- duckdb: in-process. A table in a file of the latest format, sorted by device and time as the JSON
  is read. Timed until its checkpoint ends.
- questdb: monthly partitions, an index on the device's symbol, and `SAMPLE BY`, over HTTP. Timed
  until its log is applied. It has no exact percentile, so its figures and its mean leave out `p95`.
"""

from argparse import Namespace
from functools import partial
from pathlib import Path

import sonde
from clickhouse import NAME as CLICKHOUSE
from comparison import Comparison
from figures import RATE, SIZE, Failure
from goals import MEAN, WORST, Goal
from workload import Workload, count_lines

from history import clickhouse, duckdb, meters, queries, questdb

OPTIONS = ("input", "devices", "minutes", "days")
PEERS = {"clickhouse": clickhouse.measure, "duckdb": duckdb.measure, "questdb": questdb.measure}

STATES = (sonde.NAME, sonde.COMPACTED)
GOALS = [
    Goal(sonde.NAME, RATE, CLICKHOUSE, 1.8),
    Goal(sonde.COMPACTED, SIZE, CLICKHOUSE, 0.6),
    *(Goal(state, MEAN, CLICKHOUSE, 8) for state in STATES),
    *(Goal(state, WORST, CLICKHOUSE, 1) for state in STATES),
]
GOALS_AT_OTHER_SIZES = [Goal(state, MEAN, CLICKHOUSE, 4) for state in STATES]


def prepare(arguments: Namespace, binary: Path | None, scratch: Path) -> Comparison:
    usual = meters.Size()
    size = meters.Size(
        arguments.devices or usual.devices,
        arguments.minutes or usual.minutes,
        arguments.days or usual.days,
    )
    if size.devices <= queries.METER_NUMBER or size.days <= (queries.FROM - meters.START).days:
        raise Failure(
            f"the queries ask for {queries.METER} and for {queries.FROM:%B}: raise "
            "--devices or --days"
        )
    path = arguments.input or meters.generate(size)
    gap_millis = queries.gap_millis(size.minutes)
    workload = Workload(
        path.resolve(), count_lines(path), meters.SCHEMA, queries.build(gap_millis), scratch
    )
    peers = {name: partial(measure, gap_millis) for name, measure in PEERS.items()}
    systems = peers | ({"sonde": partial(sonde.measure, binary)} if binary else {})
    goals = GOALS if size == usual else GOALS_AT_OTHER_SIZES
    return Comparison.of_workload(workload, systems, goals)
