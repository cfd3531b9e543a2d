"""Daily consumption and time-weighted means of the history's meters, beside a window query."""

from argparse import Namespace
from datetime import timedelta
from functools import partial
from pathlib import Path

import clickhouse
import sonde
from comparison import Comparison
from figures import Figures
from goals import MEAN, Goal
from history import meters
from history.clickhouse import TABLE
from history.queries import Stage, group
from query_spec import Query
from workload import Workload, count_lines

OPTIONS = ("input",)
GOALS = [
    Goal(state, MEAN, clickhouse.NAME, 20) for state in (sonde.NAME, sonde.COMPACTED)
]

END = meters.START + timedelta(days=meters.Size().days)
DAY = 86_400_000
INCREASE = {"$increase": "$energy"}
MEAN_HELD = {"$timeWeightedAvg": "$temperature"}


def daily(**output: Stage) -> Stage:
    every = {"unit": "day"}
    return {
        "$resample": {"every": every, "from": meters.START, "to": END, "output": output}
    }


# The first two fold the rows into a few, so that no client's decoding is in their time.
QUERIES = {
    "increase": Query(
        [daily(x=INCREASE), group("$timestamp", {"$sum": "$x"})], ("_id", "value")
    ),
    "held_mean": Query(
        [daily(x=MEAN_HELD), group("$timestamp", {"$avg": "$x"})], ("_id", "value")
    ),
    "every_row": Query(
        [daily(used=INCREASE, mean=MEAN_HELD)],
        ("deviceId", "timestamp", "used", "mean"),
    ),
}


def by_meter_and_day(**rates: str) -> str:
    """Integrates each rate between neighbouring readings, which are less than a day apart."""
    end = int(END.timestamp() * 1000)
    halves = ", ".join(
        f"[sum(({rate}) * today), sum(({rate}) * (next - now - today))] AS {name}_halves"
        for name, rate in rates.items()
    )
    return f"""
        SELECT deviceId, day * {DAY} AS start, {", ".join(f"sum({it}_half) AS {it}" for it in rates)}
        FROM (
            SELECT deviceId, intDiv(now, {DAY}) AS first, {halves} FROM (
                SELECT *, least(next, (intDiv(now, {DAY}) + 1) * {DAY}) - now AS today FROM (
                    SELECT deviceId, temperature, energy, toUnixTimestamp64Milli(timestamp) AS now,
                        leadInFrame(now, 1, toInt64({end})) OVER meter AS next,
                        leadInFrame(energy, 1, energy) OVER meter AS next_energy
                    FROM readings WINDOW meter AS (
                        PARTITION BY deviceId ORDER BY timestamp
                        ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING)
                )
            ) WHERE next > now GROUP BY deviceId, first
        ) ARRAY JOIN [first, first + 1] AS day, {", ".join(f"{it}_halves AS {it}_half" for it in rates)}
        WHERE day * {DAY} < {end} GROUP BY deviceId, day"""


def measure_clickhouse(workload: Workload, folder: Path) -> list[Figures]:
    used = "if(next_energy < 0.9 * energy, next_energy, next_energy - energy) / (next - now)"
    held = {"area": "temperature", "held": "1"}
    statements = {
        "increase": f"SELECT start, sum(used) FROM ({by_meter_and_day(used=used)}) GROUP BY start",
        "held_mean": f"""
            SELECT start, avg(area / held) FROM ({by_meter_and_day(**held)}) GROUP BY start""",
        "every_row": f"""
            SELECT deviceId, start, used, area / held
            FROM ({by_meter_and_day(used=used, **held)})""",
    }
    with clickhouse.start(folder) as database:
        figures = Figures(
            clickhouse.NAME, f"{database.version()}, after OPTIMIZE FINAL"
        )
        database.run(TABLE)
        database.run("SET max_partitions_per_insert_block = 0")
        database.load(workload, figures)
        database.run("OPTIMIZE TABLE readings FINAL")
        for query, sql in statements.items():
            database.time_query(query, sql, figures)
    return [figures]


PEERS = {"clickhouse": measure_clickhouse}


def prepare(arguments: Namespace, binary: Path | None, scratch: Path) -> Comparison:
    path = arguments.input or meters.generate(meters.Size())
    workload = Workload(
        path.resolve(), count_lines(path), meters.SCHEMA, QUERIES, scratch
    )
    systems = PEERS | ({"sonde": partial(sonde.measure, binary)} if binary else {})
    return Comparison.of_workload(workload, systems, GOALS)
