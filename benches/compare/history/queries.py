"""The twelve queries as pipelines, and the constants that each peer's SQL shares with them.

Every answer has two columns, a key and a value. A key that is a time is compared in milliseconds.
"""

from datetime import UTC, datetime, timedelta
from typing import Any

from query_spec import Query, Ranking

from history.meters import meter_name

Stage = dict[str, Any]

METER_NUMBER = 7
METER = meter_name(METER_NUMBER)
SITE = "site-3"
ZONE = "Europe/Rome"
TOP = 10
PERCENTILE = 0.95
# The moving average is of a reading and this many before it.
PRECEDING = 5
# The month that five of the queries ask for.
FROM = datetime(2024, 2, 1, tzinfo=UTC)
TO = FROM + timedelta(days=30)
SQL_IN_MONTH = f"timestamp >= '{FROM:%F}' AND timestamp < '{TO:%F}'"


def gap_millis(minutes: int) -> int:
    """A silence of over one and a half intervals means that a reading was lost."""
    return minutes * 90_000


def group(key: object, value: Stage) -> Stage:
    return {"$group": {"_id": key, "value": value}}


def start_of(unit: str, **options: str) -> Stage:
    return {"$dateTrunc": {"date": "$timestamp", "unit": unit, **options}}


def along_each_meter(**output: Stage) -> Stage:
    order = {"partitionBy": "$deviceId", "sortBy": {"timestamp": 1}}
    return {"$setWindowFields": {**order, "output": output}}


def query(*pipeline: Stage, key: str = "_id", ranking: Ranking | None = None) -> Query:
    return Query(list(pipeline), (key, "value"), ranking)


def build(gap_millis: int) -> dict[str, Query]:
    one_meter = {"$match": {"deviceId": METER}}
    month = {"timestamp": {"$gte": FROM, "$lt": TO}}
    in_month = {"$match": month}
    mean = {"$avg": "$temperature"}
    percentile = {"input": "$temperature", "p": [PERCENTILE], "method": "approximate"}
    counter_range = {
        "_id": {"meter": "$deviceId", "day": start_of("day")},
        "least": {"$min": "$energy"},
        "most": {"$max": "$energy"},
    }
    return {
        "device_year": query(one_meter, group(start_of("day"), mean)),
        "device_raw": query(
            {"$match": {"deviceId": METER, **month}},
            {"$project": {"timestamp": 1, "value": "$temperature"}},
            key="timestamp",
        ),
        "fleet_monthly": query(group(start_of("month"), mean)),
        "top_year": query(
            group("$deviceId", mean),
            {"$sort": {"value": -1}},
            {"$limit": TOP},
            ranking=Ranking(1, TOP),
        ),
        "site_daily": query(
            {"$match": {"site": SITE}}, group(start_of("day", timezone=ZONE), mean)
        ),
        "deviation": query(group("$deviceId", {"$stdDevPop": "$temperature"})),
        # MongoDB's syntax has no other method, but Sonde's answer is exact for so few values.
        "p95": query(
            in_month,
            group("$deviceId", {"$percentile": percentile}),
            {"$set": {"value": {"$first": "$value"}}},
        ),
        "daily_use": query(
            in_month,
            {"$group": counter_range},
            group("$_id.day", {"$sum": {"$subtract": ["$most", "$least"]}}),
        ),
        "gaps": query(
            in_month,
            along_each_meter(previous={"$shift": {"output": "$timestamp", "by": -1}}),
            {
                "$match": {
                    "$expr": {"$gt": [{"$subtract": ["$timestamp", "$previous"]}, gap_millis]}
                }
            },
            group("$deviceId", {"$sum": 1}),
        ),
        "smoothed_peak": query(
            in_month,
            along_each_meter(smoothed={**mean, "window": {"documents": [-PRECEDING, 0]}}),
            group("$deviceId", {"$max": "$smoothed"}),
        ),
        "state_share": query(
            group("$deviceId", {"$avg": {"$cond": [{"$eq": ["$state", "idle"]}, 1, 0]}})
        ),
        "histogram": query(group({"$floor": "$temperature"}, {"$sum": 1})),
    }
