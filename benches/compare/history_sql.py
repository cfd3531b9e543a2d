"""The history's queries as SQL and as pipelines on one server, and a result of ten million rows.

Each query's time includes decoding its rows in Python. It fails if the two answers differ.
"""

import argparse
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pipelines
import psycopg
import sonde
from figures import Failure
from history import meters, queries
from history.queries import METER, PERCENTILE, PRECEDING, SITE, SQL_IN_MONTH, TOP, ZONE
from server import free_ports

MAX_RATIO, ALLOWANCE_MILLIS = 1.25, 5
STREAMED_ROWS = 10_000_000
GAP_MILLIS = queries.gap_millis(meters.Size().minutes)
ALONG = "PARTITION BY deviceId ORDER BY timestamp"
MONTH = f"FROM readings WHERE {SQL_IN_MONTH}"

SQL = {
    "device_year": "SELECT date_trunc('day', timestamp), avg(temperature) FROM readings "
    f"WHERE deviceId = '{METER}' GROUP BY 1",
    "device_raw": f"SELECT timestamp, temperature {MONTH} AND deviceId = '{METER}'",
    "fleet_monthly": "SELECT date_trunc('month', timestamp), avg(temperature) FROM readings "
    "GROUP BY 1",
    "top_year": "SELECT deviceId, avg(temperature) FROM readings GROUP BY 1 "
    f"ORDER BY 2 DESC LIMIT {TOP}",
    "site_daily": f"SELECT date_trunc('day', timestamp, '{ZONE}'), avg(temperature) "
    f"FROM readings WHERE site = '{SITE}' GROUP BY 1",
    "deviation": "SELECT deviceId, stddev_pop(temperature) FROM readings GROUP BY 1",
    "p95": f"SELECT deviceId, percentile_disc({PERCENTILE}) WITHIN GROUP (ORDER BY temperature) "
    f"{MONTH} GROUP BY 1",
    "daily_use": "SELECT day, sum(used) FROM (SELECT date_trunc('day', timestamp) AS day, "
    f"max(energy) - min(energy) AS used {MONTH} GROUP BY deviceId, 1) days GROUP BY 1",
    "gaps": "SELECT deviceId, count(*) FROM (SELECT deviceId, "
    f"timestamp - lag(timestamp) OVER ({ALONG}) AS gap {MONTH}) gaps "
    f"WHERE gap > interval '{GAP_MILLIS} ms' GROUP BY 1",
    "smoothed_peak": "SELECT deviceId, max(mean) FROM (SELECT deviceId, avg(temperature) "
    f"OVER ({ALONG} ROWS {PRECEDING} PRECEDING) AS mean {MONTH}) means GROUP BY 1",
    "state_share": "SELECT deviceId, avg(CASE WHEN state = 'idle' THEN 1 ELSE 0 END) "
    "FROM readings GROUP BY 1",
    "histogram": "SELECT floor(temperature), count(*) FROM readings GROUP BY 1",
}


def median_millis(*runs: Callable[[], Any]) -> list[float]:
    """Of up to 31 turns each, in about 3 s."""
    times: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + 3
    while len(times[0]) < 3 or (len(times[0]) < 31 and time.perf_counter() < deadline):
        for run, own in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            own.append((time.perf_counter() - start) * 1000)
    return [statistics.median(own) for own in times]


def fetch(connection: psycopg.Connection[Any], sql: str) -> list[Any]:
    return connection.execute(sql).fetchall()


def compare(collection: Any, connection: psycopg.Connection[Any]) -> None:
    print(f"{'query':16}{'pipeline':>12}{'SQL':>12}{'goal':>12}")
    for name, query in queries.build(GAP_MILLIS).items():
        as_pipeline = partial(pipelines.aggregate, collection, query.pipeline)
        as_sql = partial(fetch, connection, SQL[name])
        expected = sorted(row["value"] for row in as_pipeline())
        actual = sorted(row[1] for row in as_sql())
        if len(expected) != len(actual) or not all(map(math.isclose, expected, actual)):
            raise Failure(f"{name}: the answers differ")
        pipeline, sql = median_millis(as_pipeline, as_sql)
        goal = MAX_RATIO * pipeline + ALLOWANCE_MILLIS
        verdict = "" if sql <= goal else "  missed"
        print(f"{name:16}{pipeline:9.1f} ms{sql:9.1f} ms{goal:9.1f} ms{verdict}", flush=True)


def stream(connection: psycopg.Connection[Any], status: Path) -> None:
    start, rows = time.perf_counter(), 0
    with connection.transaction(), connection.cursor("all") as cursor:
        cursor.execute(f"SELECT * FROM readings LIMIT {STREAMED_ROWS}")
        while batch := cursor.fetchmany(10_000):
            rows += len(batch)
    peak = int(status.read_text().partition("VmHWM:")[2].split()[0]) // 1024
    print(f"{rows:,} rows in {time.perf_counter() - start:.1f} s, at a peak of {peak} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--input", type=Path, help="the history, if it is made already")
    arguments = parser.parse_args()
    binary, path = arguments.binary.resolve(), arguments.input or meters.generate(meters.Size())
    (port,) = free_ports(1)
    flags = ["--postgres", f"127.0.0.1:{port}"]
    uri = f"postgresql://127.0.0.1:{port}/{pipelines.DATABASE}"
    with tempfile.TemporaryDirectory() as folder:
        with sonde.serve(binary, Path(folder), *flags) as (server, mongo):
            client = [str(binary), "--server", f"127.0.0.1:{server.port}"]
            name = f"{pipelines.DATABASE}.{pipelines.COLLECTION}"
            subprocess.run([*client, "import", str(path), "--collection", name], check=True)
            subprocess.run([*client, "compact"], check=True)
            with pipelines.connect(mongo) as driver, psycopg.connect(uri, autocommit=True) as sql:
                compare(driver[pipelines.DATABASE][pipelines.COLLECTION], sql)
            server.stop()
        serving = sonde.serve(binary, Path(folder), *flags, "--memory", "256MiB")
        with serving as (server, _), psycopg.connect(uri, autocommit=True) as sql:
            stream(sql, Path(f"/proc/{server.process.pid}/status"))


if __name__ == "__main__":
    main()
