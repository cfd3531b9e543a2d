"""Sonde, as `sonde serve` with its defaults."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pipelines
from figures import SIZE, Failure, Figures
from server import Server, children_cpu_seconds, disk_bytes, free_ports
from workload import Workload

NAME = "Sonde"
COMPACTED = "Sonde (compacted)"


@contextmanager
def serve(binary: Path, folder: Path, *flags: str) -> Iterator[tuple[Server, int]]:
    """Gives the server, whose own port is gRPC's, and its port for MongoDB's protocol."""
    # Sonde would take its settings from these.
    for variable in [name for name in os.environ if name.startswith("SONDE_")]:
        del os.environ[variable]
    grpc, mongo = free_ports(2)
    command = [str(binary), "serve", "--data", "data", *flags]
    command += ["--listen", f"127.0.0.1:{grpc}", "--mongo", f"127.0.0.1:{mongo}"]
    with Server(command, folder, grpc) as server:
        server.until("serve", lambda: "serving gRPC" in server.log())
        yield server, mongo


def measure(binary: Path, workload: Workload, folder: Path) -> list[Figures]:
    def run(*words: str) -> None:
        command = [str(binary), *words, "--server", f"127.0.0.1:{server.port}"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise Failure(f"sonde {words[0]} failed: {done.stderr.strip()[-2000:]}")

    fresh = Figures(NAME, "its defaults, queried just after the import; the importer's CPU counts")
    compacted = Figures(COMPACTED, "the queries and the size after `sonde compact`")
    with serve(binary, folder) as (server, mongo), pipelines.connect(mongo) as client:
        start, cpu = time.perf_counter(), server.cpu_seconds() + children_cpu_seconds()
        collection = f"{pipelines.DATABASE}.{pipelines.COLLECTION}"
        run("import", str(workload.path), "--collection", collection)
        seconds = time.perf_counter() - start
        cpu = server.cpu_seconds() + children_cpu_seconds() - cpu
        pipelines.time_queries(client, workload.queries, fresh)
        fresh.ingested(workload.readings, pipelines.count(client), seconds, cpu)
        run("compact")
        pipelines.time_queries(client, workload.queries, compacted)
        client.close()
        server.stop()
    compacted.values[SIZE] = disk_bytes(folder / "data") / workload.readings
    return [fresh, compacted]
