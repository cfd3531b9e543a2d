"""QuestDB: monthly partitions, with an index on the device."""

from pathlib import Path

import questdb
from figures import Figures
from workload import Workload

from history.queries import METER, PRECEDING, SITE, SQL_IN_MONTH, TOP, ZONE

TABLE = """
    CREATE TABLE readings (
        deviceId SYMBOL CAPACITY {devices} INDEX, site SYMBOL, state SYMBOL,
        temperature DOUBLE, energy DOUBLE, timestamp TIMESTAMP
    ) TIMESTAMP(timestamp) PARTITION BY MONTH WAL"""
LEFT_OUT = "it has no exact percentile, so `p95` is left out of its figures and its mean"


def statements(gap_millis: int) -> dict[str, str]:
    along_each_meter = "PARTITION BY deviceId ORDER BY timestamp"
    return {
        "device_year": f"""
            SELECT timestamp, avg(temperature) FROM readings WHERE deviceId = '{METER}'
            SAMPLE BY 1d""",
        "device_raw": f"""
            SELECT timestamp, temperature FROM readings
            WHERE deviceId = '{METER}' AND {SQL_IN_MONTH}""",
        "fleet_monthly": "SELECT timestamp, avg(temperature) FROM readings SAMPLE BY 1M",
        "top_year": f"""
            SELECT deviceId, avg(temperature) AS mean FROM readings
            ORDER BY mean DESC LIMIT {TOP}""",
        "site_daily": f"""
            SELECT timestamp, avg(temperature) FROM readings WHERE site = '{SITE}'
            SAMPLE BY 1d ALIGN TO CALENDAR TIME ZONE '{ZONE}'""",
        "deviation": "SELECT deviceId, stddev_pop(temperature) FROM readings",
        "daily_use": f"""
            SELECT timestamp, sum(most - least) FROM (
                SELECT timestamp, deviceId, max(energy) AS most, min(energy) AS least
                FROM readings WHERE {SQL_IN_MONTH} SAMPLE BY 1d
            )""",
        # Its times are in microseconds.
        "gaps": f"""
            SELECT deviceId, count() FROM (
                SELECT deviceId, timestamp, lag(timestamp) OVER ({along_each_meter}) AS previous
                FROM readings WHERE {SQL_IN_MONTH}
            ) WHERE timestamp::long - previous::long > {gap_millis * 1000}""",
        "smoothed_peak": f"""
            SELECT deviceId, max(smoothed) FROM (
                SELECT deviceId, avg(temperature)
                    OVER ({along_each_meter} ROWS {PRECEDING} PRECEDING) AS smoothed
                FROM readings WHERE {SQL_IN_MONTH}
            )""",
        "state_share": """
            SELECT deviceId, avg(CASE WHEN state = 'idle' THEN 1 ELSE 0 END) FROM readings""",
        "histogram": "SELECT floor(temperature), count() FROM readings",
    }


def measure(gap_millis: int, workload: Workload, folder: Path) -> list[Figures]:
    figures = questdb.measure(TABLE, statements(gap_millis), workload, folder)
    figures.note += f"; {LEFT_OUT}"
    return [figures]
