"""ClickHouse: monthly partitions sorted by device and time, with tuned codecs and no view."""

from pathlib import Path

import clickhouse
from figures import SIZE, Figures
from workload import Workload

from history.queries import METER, PERCENTILE, PRECEDING, SITE, SQL_IN_MONTH, TOP, ZONE

TABLE = f"""
    CREATE TABLE readings (
        deviceId LowCardinality(String),
        timestamp DateTime64(3, 'UTC') CODEC(Delta, ZSTD),
        temperature Float64 CODEC(ZSTD),
        energy Float64 CODEC(Delta, ZSTD),
        site LowCardinality(String),
        state LowCardinality(String)
    ) ENGINE = MergeTree PARTITION BY toYYYYMM(timestamp) ORDER BY (deviceId, timestamp)
    {clickhouse.DURABLE}"""


def midnight(zone: str = "UTC") -> str:
    """The milliseconds at which the date `day` starts."""
    return f"toUnixTimestamp(toDateTime(day, '{zone}')) * 1000"


def statements(gap_millis: int) -> dict[str, str]:
    along_each_meter = "PARTITION BY deviceId ORDER BY timestamp"
    # Where the percentile falls just between two values, ClickHouse takes the upper one and the
    # others the lower.
    level = PERCENTILE - 1e-12
    return {
        "device_year": f"""
            SELECT {midnight()}, avg(temperature) FROM readings WHERE deviceId = '{METER}'
            GROUP BY toDate(timestamp) AS day""",
        "device_raw": f"""
            SELECT toUnixTimestamp64Milli(timestamp), temperature FROM readings
            WHERE deviceId = '{METER}' AND {SQL_IN_MONTH}""",
        "fleet_monthly": f"""
            SELECT {midnight()}, avg(temperature) FROM readings
            GROUP BY toStartOfMonth(timestamp) AS day""",
        "top_year": f"""
            SELECT deviceId, avg(temperature) AS mean FROM readings
            GROUP BY deviceId ORDER BY mean DESC LIMIT {TOP}""",
        "site_daily": f"""
            SELECT {midnight(ZONE)}, avg(temperature) FROM readings WHERE site = '{SITE}'
            GROUP BY toDate(timestamp, '{ZONE}') AS day""",
        "deviation": """
            SELECT deviceId, stddevPopStable(temperature) FROM readings GROUP BY deviceId""",
        "p95": f"""
            SELECT deviceId, quantileExact({level})(temperature) FROM readings
            WHERE {SQL_IN_MONTH} GROUP BY deviceId""",
        "daily_use": f"""
            SELECT {midnight()}, sum(used) FROM (
                SELECT toDate(timestamp) AS day, max(energy) - min(energy) AS used FROM readings
                WHERE {SQL_IN_MONTH} GROUP BY deviceId, day
            ) GROUP BY day""",
        "gaps": f"""
            SELECT deviceId, count() FROM (
                SELECT deviceId, timestamp, lagInFrame(timestamp, 1, timestamp)
                    OVER ({along_each_meter} ROWS 1 PRECEDING) AS previous
                FROM readings WHERE {SQL_IN_MONTH}
            ) WHERE dateDiff('millisecond', previous, timestamp) > {gap_millis}
            GROUP BY deviceId""",
        "smoothed_peak": f"""
            SELECT deviceId, max(smoothed) FROM (
                SELECT deviceId, avg(temperature)
                    OVER ({along_each_meter} ROWS {PRECEDING} PRECEDING) AS smoothed
                FROM readings WHERE {SQL_IN_MONTH}
            ) GROUP BY deviceId""",
        "state_share": "SELECT deviceId, avg(state = 'idle') FROM readings GROUP BY deviceId",
        "histogram": "SELECT floor(temperature) AS degree, count() FROM readings GROUP BY degree",
    }


def measure(gap_millis: int, workload: Workload, folder: Path) -> list[Figures]:
    with clickhouse.start(folder) as database:
        note = f"{database.version()}, in-process, with fsync and no view; then OPTIMIZE FINAL"
        figures = Figures(clickhouse.NAME, note)
        database.run(TABLE)
        # One block of a sparse history spans more months than an insert may by default.
        database.run("SET max_partitions_per_insert_block = 0")
        database.load(workload, figures)
        database.run("OPTIMIZE TABLE readings FINAL")
        figures.values[SIZE] = database.disk_bytes() / workload.readings
        for query, sql in statements(gap_millis).items():
            database.time_query(query, sql, figures)
    return [figures]
