"""The differential test's tables. queries.grammar knows their columns, devices and days."""

import math
from collections.abc import Iterator
from datetime import datetime, timedelta
from random import Random
from typing import Any

from sql_servers import Table

READING_COLUMNS = {
    "deviceId": "text",
    "timestamp": "timestamptz",
    "site": "text",
    "state": "text",
    "note": "text",
    "rssi": "bigint",
    "level": "bigint",
    "counter": "bigint",
    "temperature": "double precision",
    "humidity": "double precision",
    "pressure": "double precision",
    "online": "boolean",
    "power.volts": "double precision",
    "power.phase": "bigint",
}
SENSOR_COLUMNS = {
    "_id": "text",
    "model": "text",
    "threshold": "double precision",
    "channels": "bigint",
    "active": "boolean",
    "installed": "timestamptz",
}
SITES = {"th-1": "north", "th-2": "north", "th-3": "south", "Pump_1": "South", "door-1": None}
# The clock changes of New York and Rome, and the ends of a leap February and of a year.
LANDMARKS = [
    datetime.fromisoformat(text)
    for text in [
        "2024-03-01T00:00Z",
        "2024-03-10T07:00Z",
        "2024-03-31T01:00Z",
        "2024-10-27T01:00Z",
        "2024-11-03T06:00Z",
        "2025-01-01T00:00Z",
    ]
]
# No letter outside ASCII has a case, since C's collation would leave it unchanged.
NOTES = [
    "",
    " ",
    "ok",
    "OK",
    " padded ",
    "50%",
    "a_b",
    "a,b,,c",
    "it's",
    "a\\b",
    "21°",
    "温度 high",
]
SPECIAL_DOUBLES = [math.nan, math.inf, -math.inf, -0.0, 0.0]


def tables(rng: Random) -> list[Table]:
    rows = [reading(device, time, rng) for device in SITES for time in times(device, rng)]
    rng.shuffle(rows)
    # door-1 has no entry, and the spares have no readings.
    names = ["th-1", "th-2", "th-3", "Pump_1", "spare-1", "spare-2"]
    sensors = [sensor(name, rng) for name in names] + [{"_id": "spare-3"}]
    return [
        Table("readings", READING_COLUMNS, rows),
        Table("sensors", SENSOR_COLUMNS, sensors, is_plain=True),
    ]


def times(device: str, rng: Random) -> list[datetime]:
    def offsets() -> Iterator[timedelta]:
        for _ in range(10):
            # These fall on the edges of buckets, and devices share some of them.
            yield timedelta(minutes=15 * rng.randint(-8, 8))
            yield timedelta(milliseconds=rng.randint(-7_200_000, 7_200_000))
            yield timedelta(seconds=rng.randint(-130_000, 130_000))
        yield timedelta(milliseconds=-1)

    sparse = {landmark + offset for landmark in LANDMARKS for offset in offsets()}
    # Two devices report often enough around Rome's spring change to be given summaries.
    steps = range(-200, 200) if device in ["th-1", "th-2"] else []
    return sorted(sparse | {LANDMARKS[2] + timedelta(seconds=10 * step) for step in steps})


def reading(device: str, time: datetime, rng: Random) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "state": rng.choice(["running", "running", "idle", "Idle", "fault"]),
        "note": rng.choice(NOTES),
        "online": rng.random() < 0.8,
    }
    if device != "door-1":
        is_special = device in ["th-2", "Pump_1"] and rng.random() < 0.1
        # All doubles but humidity are multiples of 1/8, so their sums are exact in any order.
        fields |= {
            "rssi": rng.randint(-95, -40),
            "level": rng.randint(-4, 7),
            "counter": rng.choice([2**31, 2**53, 2**62]) + rng.randint(-3, 3),
            "temperature": rng.randint(-80, 320) / 8
            if rng.random() < 0.9
            else rng.choice([0.0, -0.0]),
            "humidity": rng.randint(0, 10_000) / 100,
            "pressure": rng.choice(SPECIAL_DOUBLES) if is_special else rng.randint(-40, 40) / 4,
            "power.volts": rng.randint(440, 480) / 2,
            "power.phase": rng.randint(1, 3),
        }
    if device != "th-1":
        fields = with_gaps(fields, rng)
    site = {"site": SITES[device]} if SITES[device] else {}
    return {"deviceId": device, "timestamp": time, **site, **fields}


def with_gaps(fields: dict[str, Any], rng: Random) -> dict[str, Any]:
    """Leaves some fields out, and makes some null."""
    kept = [name for name in fields if rng.random() < 0.9]
    return {name: fields[name] if rng.random() < 0.93 else None for name in kept}


def sensor(name: str, rng: Random) -> dict[str, Any]:
    fields = {
        "model": rng.choice(["TH-200", "TH-300"]),
        "threshold": rng.randint(0, 60) / 2,
        "channels": rng.randint(0, 4),
        "active": rng.random() < 0.7,
        "installed": rng.choice(LANDMARKS),
    }
    return {"_id": name, **(fields if name == "th-1" else with_gaps(fields, rng))}
