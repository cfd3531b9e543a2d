"""Runs the pipelines through pymongo, which both MongoDB and Sonde answer."""

from datetime import datetime
from functools import partial
from typing import Any

from figures import Figures
from pymongo import MongoClient
from queries import FIELDS, PIPELINES

DATABASE = "bench"
COLLECTION = "readings"


def connect(port: int, **options: Any) -> MongoClient:
    return MongoClient("127.0.0.1", port, tz_aware=True, **options)


def count(client: MongoClient) -> int:
    return client[DATABASE][COLLECTION].count_documents({})


def time_queries(client: MongoClient, queries: list[str], figures: Figures) -> None:
    collection = client[DATABASE][COLLECTION]
    for query in queries:
        documents = figures.time(query, partial(aggregate, collection, PIPELINES[query]))
        figures.answers[query] = [
            tuple(cell(document[name]) for name in FIELDS[query]) for document in documents
        ]


def aggregate(collection: Any, pipeline: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return list(collection.aggregate(pipeline))


def cell(value: str | float | datetime) -> str | float:
    return round(value.timestamp() * 1e3) if isinstance(value, datetime) else value
