"""Runs the pipelines through pymongo, which both MongoDB and Sonde answer."""

from functools import partial
from typing import Any

from figures import Figures, cell
from pymongo import MongoClient
from query_spec import Query

DATABASE = "bench"
COLLECTION = "readings"


def connect(port: int, **options: Any) -> MongoClient:
    return MongoClient("127.0.0.1", port, **options)


def count(client: MongoClient) -> int:
    return client[DATABASE][COLLECTION].count_documents({})


def time_queries(client: MongoClient, queries: dict[str, Query], figures: Figures) -> None:
    collection = client[DATABASE][COLLECTION]
    for name, query in queries.items():
        documents = figures.time(name, partial(aggregate, collection, query.pipeline))
        figures.answers[name] = [
            tuple(cell(document.get(field)) for field in query.fields) for document in documents
        ]


def aggregate(collection: Any, pipeline: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return list(collection.aggregate(pipeline))
