"""The five queries, as pipelines and as SQL. benches/support/queries.rs has the same pipelines."""

from datetime import UTC, datetime, timedelta
from typing import Any

from query_spec import Query, Ranking
from workload import Schema

SCHEMA = Schema(numbers=("temperature", "humidity", "kwh"), strings=("status",))
START = datetime(2024, 6, 15, 12, tzinfo=UTC)
END = START + timedelta(hours=1)
LIMIT = 100
BUILDING = [f"sensor-{number:05d}" for number in range(400, 450)]
IN_HOUR = {"timestamp": {"$gte": START, "$lt": END}}


def top(match: dict[str, Any]) -> list[dict[str, Any]]:
    statistics = {
        "avg": {"$avg": "$temperature"},
        "max": {"$max": "$temperature"},
        "n": {"$sum": 1},
    }
    return [
        {"$match": match},
        {"$group": {"_id": "$deviceId", **statistics}},
        {"$sort": {"avg": -1, "_id": 1}},
        {"$limit": LIMIT},
    ]


PIPELINES: dict[str, list[dict[str, Any]]] = {
    "global": top(IN_HOUR),
    "building": top({"deviceId": {"$in": BUILDING}, **IN_HOUR}),
    "anomalies": [
        {"$match": {**IN_HOUR, "temperature": {"$gt": 60}}},
        {"$sort": {"temperature": -1}},
        {"$limit": LIMIT},
    ],
    "last": [
        {"$sort": {"deviceId": 1, "timestamp": -1}},
        {"$group": {"_id": "$deviceId", "t": {"$first": "$temperature"}}},
    ],
    "scan": [
        {"$match": {**IN_HOUR, "humidity": {"$gt": 50}}},
        {"$group": {"_id": "$status", "p": {"$avg": {"$multiply": ["$temperature", "$kwh"]}}}},
    ],
}

TOP_FIELDS = ("_id", "avg", "max", "n")
READING_FIELDS = ("deviceId", "timestamp", *SCHEMA.numbers, *SCHEMA.strings)
QUERIES = {
    "global": Query(PIPELINES["global"], TOP_FIELDS, Ranking(1, LIMIT)),
    "building": Query(PIPELINES["building"], TOP_FIELDS, Ranking(1, LIMIT)),
    "anomalies": Query(PIPELINES["anomalies"], READING_FIELDS, Ranking(2, LIMIT)),
    "last": Query(PIPELINES["last"], ("_id", "t")),
    "scan": Query(PIPELINES["scan"], ("_id", "p")),
}


def in_hour(column: str) -> str:
    start, end = (f"toDateTime({int(time.timestamp())}, 'UTC')" for time in (START, END))
    return f"{column} >= {start} AND {column} < {end}"


HOUR = in_hour("timestamp")
IN_BUILDING = f"deviceId IN {tuple(BUILDING)}"
TOP = f"GROUP BY deviceId ORDER BY mean DESC, deviceId LIMIT {LIMIT}"
FROM_TABLE = (
    f"SELECT deviceId, avg(temperature) AS mean, max(temperature), count() FROM readings "
    f"WHERE {HOUR}"
)
FROM_VIEW = (
    "SELECT deviceId, sum(sum_temperature) / sum(n) AS mean, max(max_temperature), sum(n) "
    f"FROM summaries WHERE {in_hour('start')}"
)

SQL = {
    "global": f"{FROM_TABLE} {TOP}",
    "building": f"{FROM_TABLE} AND {IN_BUILDING} {TOP}",
    "anomalies": "SELECT deviceId, toUnixTimestamp64Milli(timestamp), temperature, humidity, kwh, "
    f"status FROM readings WHERE {HOUR} AND temperature > 60 "
    f"ORDER BY temperature DESC LIMIT {LIMIT}",
    "last": "SELECT deviceId, argMax(temperature, timestamp) FROM readings GROUP BY deviceId",
    "scan": f"SELECT status, avg(temperature * kwh) FROM readings WHERE {HOUR} AND humidity > 50 "
    "GROUP BY status",
}

SQL_ON_VIEW = {
    "global": f"{FROM_VIEW} {TOP}",
    "building": f"{FROM_VIEW} AND {IN_BUILDING} {TOP}",
}
