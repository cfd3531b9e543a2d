"""ClickHouse, in this process through chdb: a sorted table with tuned codecs, and a view."""

import json
import time
from functools import partial
from pathlib import Path
from typing import Any

from figures import SIZE, Figures
from queries import SQL, SQL_ON_VIEW
from workload import WITH_DATES, Workload

NAME = "ClickHouse"
OTHER_WAY = "ClickHouse (other way)"
RAW = "ClickHouse (raw table)"

NUMBERS = ("temperature", "humidity", "kwh")
DURABLE = "SETTINGS fsync_after_insert = 1, fsync_part_directory = 1"
TABLE = f"""
    CREATE TABLE readings (
        deviceId LowCardinality(String),
        timestamp DateTime64(3, 'UTC') CODEC(Delta, ZSTD),
        {", ".join(f"{name} Float64 CODEC(ZSTD)" for name in NUMBERS)},
        status LowCardinality(String)
    ) ENGINE = MergeTree ORDER BY (deviceId, timestamp) {DURABLE}"""
STATES = ", ".join(
    f"{function}SimpleState({name}) AS {function}_{name}"
    for name in NUMBERS
    for function in ("sum", "min", "max")
)
VIEW = f"""
    CREATE MATERIALIZED VIEW summaries
    ENGINE = AggregatingMergeTree ORDER BY (start, deviceId) {DURABLE} AS
    SELECT deviceId, toStartOfFiveMinutes(timestamp) AS start, {STATES},
        sumSimpleState(toUInt64(1)) AS n
    FROM readings GROUP BY deviceId, start"""


def measure(workload: Workload, folder: Path) -> list[Figures]:
    from chdb.session import Session

    with Session(str(folder)) as session:
        return measure_in(session, workload)


def measure_in(session: Any, workload: Workload) -> list[Figures]:
    def rows(sql: str) -> list[list[Any]]:
        return list(json.loads(session.query(sql, "JSONCompact").bytes())["data"])

    def size(condition: str) -> float:
        parts = f"system.parts WHERE active AND database = 'bench' AND {condition}"
        return int(rows(f"SELECT sum(bytes_on_disk) FROM {parts}")[0][0]) / workload.readings

    unquoted = "SET output_format_json_quote_64bit_integers = 0"
    for statement in ("CREATE DATABASE bench", "USE bench", unquoted, TABLE, VIEW):
        session.query(statement)
    figures = Figures(
        NAME,
        f"{rows('SELECT version()')[0][0]}, in-process, with fsync and a 5-minute view that "
        "answers `global`; then OPTIMIZE FINAL",
    )
    other_way = Figures(OTHER_WAY, "`global` from the raw table, and `building` from the view")
    raw = Figures(RAW, "its size without the view")

    start, cpu = time.perf_counter(), time.process_time()
    session.query(f"INSERT INTO readings SELECT {WITH_DATES} FROM {workload.as_table()}")
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    figures.ingested(workload.readings, rows("SELECT count() FROM readings")[0][0], seconds, cpu)
    for table in ("readings", "summaries"):
        session.query(f"OPTIMIZE TABLE {table} FINAL")
    figures.values[SIZE], raw.values[SIZE] = size("true"), size("table = 'readings'")

    usual = SQL | {"global": SQL_ON_VIEW["global"]}
    other = {"global": SQL["global"], "building": SQL_ON_VIEW["building"]}
    for line, statements in ((figures, usual), (other_way, other)):
        for query, sql in statements.items():
            if query in workload.queries:
                line.answers[query] = [tuple(row) for row in line.time(query, partial(rows, sql))]
    return [figures, other_way, raw]
