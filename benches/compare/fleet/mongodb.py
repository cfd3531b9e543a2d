"""MongoDB: a time-series collection, and buckets that the client makes by upserts."""

import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import bson
import pipelines
from bson.raw_bson import RawBSONDocument
from figures import SIZE, Figures
from mongodb import TIME_SERIES, mongod
from pipelines import COLLECTION, DATABASE
from pymongo import MongoClient, UpdateOne
from server import CORES, Server
from workload import Workload

T = TypeVar("T")

BUCKETS = "MongoDB buckets"

BATCH_READINGS = 50_000
BUCKET_SAMPLE = 300_000
BUCKET_SECONDS = 300


def describe(client: MongoClient) -> str:
    return f"{client.server_info()['version']}, journaled, {CORES} writers of ready-made BSON"


def load(server: Server, write: Callable[[T], object], shares: list[T]) -> tuple[float, float]:
    """The seconds that a thread for each share takes, and the server's CPU seconds."""
    start, cpu = time.perf_counter(), server.cpu_seconds()
    writers = ThreadPoolExecutor(len(shares))
    try:
        list(writers.map(write, shares))
    finally:
        # After Ctrl-C, the writers end only once the server has.
        writers.shutdown(wait=False)
    return time.perf_counter() - start, server.cpu_seconds() - cpu


def raw_documents(path: Path) -> Iterator[RawBSONDocument]:
    with path.open("rb") as file:
        while length := file.read(4):
            yield RawBSONDocument(length + file.read(int.from_bytes(length, "little") - 4))


def measure_time_series(workload: Workload, folder: Path) -> list[Figures]:
    shares = workload.as_bson(workload.readings, CORES)
    with mongod(folder) as (server, client):
        figures = Figures(TIME_SERIES, f"{describe(client)}; the whole file, in the first run only")
        options = {"timeField": "timestamp", "metaField": "deviceId", "granularity": "seconds"}
        collection = client[DATABASE].create_collection(COLLECTION, timeseries=options)

        def insert(share: Path) -> None:
            documents = raw_documents(share)
            while batch := list(itertools.islice(documents, BATCH_READINGS)):
                collection.insert_many(batch, ordered=False)

        seconds, cpu = load(server, insert, shares)
        figures.ingested(workload.readings, pipelines.count(client), seconds, cpu)
        client.admin.command("fsync")
        sizes = client[DATABASE].command("collStats", COLLECTION)
        # Free pages are what a compaction would give back.
        used = sizes["storageSize"] - sizes.get("freeStorageSize", 0) + sizes["totalIndexSize"]
        figures.values[SIZE] = used / workload.readings
        pipelines.time_queries(client, workload.queries, figures)
    return [figures]


def upsert(reading: dict[str, Any]) -> UpdateOne:
    start = int(reading["timestamp"].timestamp()) // BUCKET_SECONDS
    temperature = reading["temperature"]
    change = {
        "$push": {"readings": reading},
        "$inc": {"count": 1, "sum": temperature},
        "$min": {"min": temperature},
        "$max": {"max": temperature},
    }
    return UpdateOne({"deviceId": reading["deviceId"], "start": start}, change, upsert=True)


def measure_buckets(workload: Workload, folder: Path) -> list[Figures]:
    sample = min(workload.readings, BUCKET_SAMPLE)
    options: bson.CodecOptions = bson.CodecOptions(tz_aware=True)
    shares = [
        [upsert(reading) for reading in bson.decode_all(share.read_bytes(), options)]
        for share in workload.as_bson(sample, CORES)
    ]
    with mongod(folder) as (server, client):
        note = f"{describe(client)}; ingest of the first {sample:,} readings, in the first run only"
        figures, buckets = Figures(BUCKETS, note), client[DATABASE][COLLECTION]
        buckets.create_index([("deviceId", 1), ("start", 1)])
        seconds, cpu = load(
            server, lambda share: share and buckets.bulk_write(share, ordered=False), shares
        )
        total = next(buckets.aggregate([{"$group": {"_id": None, "n": {"$sum": "$count"}}}]))
        figures.ingested(sample, total["n"], seconds, cpu)
    return [figures]
