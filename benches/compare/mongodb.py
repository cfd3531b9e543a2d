"""Starts MongoDB's server."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pipelines
from pymongo import MongoClient
from server import Server, free_ports

TIME_SERIES = "MongoDB time-series"


@contextmanager
def mongod(folder: Path) -> Iterator[tuple[Server, MongoClient]]:
    (port,) = free_ports(1)
    command = ["mongod", "--dbpath=.", "--bind_ip=127.0.0.1", f"--port={port}", "--nounixsocket"]
    command += ["--setParameter", "diagnosticDataCollectionEnabled=false"]
    with Server(command, folder, port) as server, pipelines.connect(port, journal=True) as client:
        yield server, client
