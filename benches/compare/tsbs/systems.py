"""Takes Sonde and MongoDB through the same loads and queries."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mongodb
import pipelines
import sonde
from bson import ObjectId
from figures import LOAD_CPU, SETTLED_CPU, Figures, Row, cell
from pymongo import MongoClient
from server import CORES, Server

from tsbs.inputs import DEVOPS_READINGS, DEVOPS_TAG_SETS, SORTED_QUERIES, Inputs
from tsbs.programs import Programs

COLLECTION = "point_data"
# Between the load and the queries.
PAUSE_SECONDS = 10


def measure_sonde(binary: Path, programs: Programs, inputs: Inputs, folder: Path) -> list[Figures]:
    figures = Figures(sonde.NAME, f"its defaults, {CORES} loader workers, and no `sonde compact`")
    with sonde.serve(binary, folder) as (server, port):
        measure(server, port, programs, inputs, figures)
    return [figures]


def measure_mongodb(programs: Programs, inputs: Inputs, folder: Path) -> list[Figures]:
    with mongodb.mongod(folder) as (server, client):
        note = f"{client.server_info()['version']}; the loader does not wait for its journal"
        figures = Figures(mongodb.TIME_SERIES, note)
        measure(server, server.port, programs, inputs, figures)
    return [figures]


def measure(
    server: Server, port: int, programs: Programs, inputs: Inputs, figures: Figures
) -> None:
    cpu_before = server.cpu_seconds()
    seconds = programs.load(port, "cpu", inputs.cpu_only)
    figures.values[LOAD_CPU] = server.cpu_seconds() - cpu_before
    time.sleep(PAUSE_SECONDS)
    figures.values[SETTLED_CPU] = server.cpu_seconds() - cpu_before

    for query, file in inputs.queries.items():
        figures.values[query] = programs.median_millis(port, "cpu", file)
    # Printing the answers takes time, so the queries run again for it.
    for query, file in inputs.queries.items():
        figures.answers[query] = [
            (number, place if query in SORTED_QUERIES else 0, *as_row(document))
            for place, (number, document) in enumerate(programs.responses(port, "cpu", file))
        ]

    with pipelines.connect(port) as client:
        stored = client["cpu"][COLLECTION].count_documents({})
        figures.ingested(inputs.readings, stored, seconds, figures.values[LOAD_CPU])
        programs.load(port, "devops", inputs.devops)
        check_devops(client, figures)


def check_devops(client: MongoClient, figures: Figures) -> None:
    collection = client["devops"][COLLECTION]
    readings = collection.count_documents({})
    tag_sets = len(list(collection.aggregate([{"$group": {"_id": "$tags"}}])))
    found = (
        f"holds {readings:,} of the {DEVOPS_READINGS:,} `devops` readings, under {tag_sets:,} "
        f"sets of tags where {DEVOPS_TAG_SETS} were sent"
    )
    figures.note += f"; it {found}"
    if (readings, tag_sets) != (DEVOPS_READINGS, DEVOPS_TAG_SETS):
        figures.errors.append(found)


def as_row(document: dict[str, Any]) -> Row:
    """The fields' paths, then their values. Numbers go last, so rows sort by host and time."""
    fields = sorted(leaves(document), key=lambda it: (isinstance(it[1], int | float), it[0]))
    paths = sys.intern(" ".join(path for path, _ in fields))
    return (paths, *(cell(value) for _, value in fields))


def leaves(document: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Leaves out a reading's `_id`, which the loader's driver makes anew for each load."""
    for name, value in document.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        elif not isinstance(value, ObjectId):
            yield prefix + name, value
