"""DuckDB, in this process: a table in a file, sorted by device and time."""

import time
from functools import partial
from pathlib import Path
from typing import Any

from figures import SIZE, Figures, cell
from server import CORES
from workload import Workload

from history.queries import METER, PERCENTILE, PRECEDING, SITE, SQL_IN_MONTH, TOP, ZONE

NAME = "DuckDB"

LOAD = """
    CREATE TABLE readings AS
    SELECT * REPLACE (epoch_ms(timestamp) AS timestamp)
    FROM read_json($path, format = 'newline_delimited', columns = {
        deviceId: 'VARCHAR', timestamp: 'BIGINT', temperature: 'DOUBLE', energy: 'DOUBLE',
        site: 'VARCHAR', state: 'VARCHAR'
    })
    ORDER BY deviceId, timestamp"""


def statements(gap_millis: int) -> dict[str, str]:
    along_each_meter = "PARTITION BY deviceId ORDER BY timestamp"
    return {
        "device_year": f"""
            SELECT date_trunc('day', timestamp), avg(temperature) FROM readings
            WHERE deviceId = '{METER}' GROUP BY ALL""",
        "device_raw": f"""
            SELECT timestamp, temperature FROM readings
            WHERE deviceId = '{METER}' AND {SQL_IN_MONTH}""",
        "fleet_monthly": """
            SELECT date_trunc('month', timestamp), avg(temperature) FROM readings GROUP BY ALL""",
        "top_year": f"""
            SELECT deviceId, avg(temperature) AS mean FROM readings
            GROUP BY ALL ORDER BY mean DESC LIMIT {TOP}""",
        # Converting a time to a zone is slow, so it is done once for each hour, not each reading.
        "site_daily": f"""
            SELECT epoch_ms(date_trunc('day', hour AT TIME ZONE 'UTC')), sum(total) / sum(n) FROM (
                SELECT date_trunc('hour', timestamp) AS hour, sum(temperature) AS total,
                    count(*) AS n
                FROM readings WHERE site = '{SITE}' GROUP BY ALL
            ) GROUP BY ALL""",
        "deviation": "SELECT deviceId, stddev_pop(temperature) FROM readings GROUP BY ALL",
        "p95": f"""
            SELECT deviceId, quantile_disc(temperature, {PERCENTILE}) FROM readings
            WHERE {SQL_IN_MONTH} GROUP BY ALL""",
        "daily_use": f"""
            SELECT day, sum(used) FROM (
                SELECT deviceId, date_trunc('day', timestamp) AS day,
                    max(energy) - min(energy) AS used
                FROM readings WHERE {SQL_IN_MONTH} GROUP BY ALL
            ) GROUP BY ALL""",
        "gaps": f"""
            SELECT deviceId, count(*) FROM (
                SELECT deviceId, timestamp, lag(timestamp) OVER ({along_each_meter}) AS previous
                FROM readings WHERE {SQL_IN_MONTH}
            ) WHERE date_diff('millisecond', previous, timestamp) > {gap_millis} GROUP BY ALL""",
        "smoothed_peak": f"""
            SELECT deviceId, max(smoothed) FROM (
                SELECT deviceId, avg(temperature)
                    OVER ({along_each_meter} ROWS {PRECEDING} PRECEDING) AS smoothed
                FROM readings WHERE {SQL_IN_MONTH}
            ) GROUP BY ALL""",
        "state_share": """
            SELECT deviceId, avg((state = 'idle')::INTEGER) FROM readings GROUP BY ALL""",
        "histogram": "SELECT floor(temperature), count(*) FROM readings GROUP BY ALL",
    }


def measure(gap_millis: int, workload: Workload, folder: Path) -> list[Figures]:
    # It is large, and the processes that measure other systems do without it.
    import duckdb

    note = f"{duckdb.__version__}, in-process; sorted as it loads, timed until its checkpoint"
    figures = Figures(NAME, note)
    file = folder / "bench.duckdb"
    settings: dict[str, Any] = {
        "threads": CORES,
        "autoinstall_known_extensions": False,
        # By default it writes an old format, which lacks its newer codecs.
        "storage_compatibility_version": "latest",
    }
    with duckdb.connect(file, config=settings) as database:

        def rows(sql: str) -> list[tuple[Any, ...]]:
            return list(database.execute(sql).fetchall())

        database.execute("SET enable_progress_bar = false")
        # Only `site_daily` has times with a zone.
        database.execute(f"SET TimeZone = '{ZONE}'")
        start, cpu = time.perf_counter(), time.process_time()
        database.execute(LOAD, {"path": str(workload.path)})
        database.execute("CHECKPOINT")
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        stored = rows("SELECT count(*) FROM readings")[0][0]
        figures.ingested(workload.readings, stored, seconds, cpu)
        used = rows("SELECT used_blocks * block_size FROM pragma_database_size()")[0][0]
        figures.values[SIZE] = used / workload.readings
        for query, sql in statements(gap_millis).items():
            answer = figures.time(query, partial(rows, sql))
            figures.answers[query] = [tuple(map(cell, row)) for row in answer]
    return [figures]
