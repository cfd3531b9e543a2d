"""ClickHouse: a sorted table with tuned codecs, and a view."""

from pathlib import Path

import clickhouse
from clickhouse import DURABLE, NAME
from figures import SIZE, Figures
from workload import Workload

from fleet.queries import SCHEMA, SQL, SQL_ON_VIEW

OTHER_WAY = "ClickHouse (other way)"
RAW = "ClickHouse (raw table)"

TABLE = f"""
    CREATE TABLE readings (
        deviceId LowCardinality(String),
        timestamp DateTime64(3, 'UTC') CODEC(Delta, ZSTD),
        {", ".join(f"{name} Float64 CODEC(ZSTD)" for name in SCHEMA.numbers)},
        status LowCardinality(String)
    ) ENGINE = MergeTree ORDER BY (deviceId, timestamp) {DURABLE}"""
STATES = ", ".join(
    f"{function}SimpleState({name}) AS {function}_{name}"
    for name in SCHEMA.numbers
    for function in ("sum", "min", "max")
)
VIEW = f"""
    CREATE MATERIALIZED VIEW summaries
    ENGINE = AggregatingMergeTree ORDER BY (start, deviceId) {DURABLE} AS
    SELECT deviceId, toStartOfFiveMinutes(timestamp) AS start, {STATES},
        sumSimpleState(toUInt64(1)) AS n
    FROM readings GROUP BY deviceId, start"""


def measure(workload: Workload, folder: Path) -> list[Figures]:
    with clickhouse.start(folder) as database:
        figures = Figures(
            NAME,
            f"{database.version()}, in-process, with fsync and a 5-minute view that answers "
            "`global`; then OPTIMIZE FINAL",
        )
        other_way = Figures(OTHER_WAY, "`global` from the raw table, and `building` from the view")
        raw = Figures(RAW, "its size without the view")

        database.run(TABLE)
        database.run(VIEW)
        database.load(workload, figures)
        for table in ("readings", "summaries"):
            database.run(f"OPTIMIZE TABLE {table} FINAL")
        raw.values[SIZE] = database.disk_bytes("readings") / workload.readings
        figures.values[SIZE] = database.disk_bytes() / workload.readings

        usual = SQL | {"global": SQL_ON_VIEW["global"]}
        other = {"global": SQL["global"], "building": SQL_ON_VIEW["building"]}
        for line, statements in ((figures, usual), (other_way, other)):
            for query, sql in statements.items():
                if query in workload.queries:
                    database.time_query(query, sql, line)
    return [figures, other_way, raw]
