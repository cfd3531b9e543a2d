"""Sonde, as `sonde serve` with its defaults."""

import os
import subprocess
import time
from pathlib import Path

import pipelines
from figures import SIZE, Failure, Figures
from server import Server, children_cpu_seconds, disk_bytes, free_ports
from workload import Workload

NAME = "Sonde"


def measure(binary: Path, workload: Workload, folder: Path) -> list[Figures]:
    # Sonde would take its settings from these.
    for variable in [name for name in os.environ if name.startswith("SONDE_")]:
        del os.environ[variable]
    grpc, mongo = free_ports(2)
    address = f"127.0.0.1:{grpc}"
    serve = ["serve", "--data", "data", "--listen", address, "--mongo", f"127.0.0.1:{mongo}"]

    def run(*words: str) -> None:
        command = [str(binary), *words, "--server", address]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise Failure(f"sonde {words[0]} failed: {done.stderr.strip()[-2000:]}")

    figures = Figures(NAME, "its defaults; the importer's CPU counts; then `sonde compact`")
    fresh = Figures(f"{NAME} (fresh)", "the queries just after the import")
    with Server([str(binary), *serve], folder, grpc) as server, pipelines.connect(mongo) as client:
        server.until("serve", lambda: "serving gRPC" in server.log())
        start, cpu = time.perf_counter(), server.cpu_seconds() + children_cpu_seconds()
        collection = f"{pipelines.DATABASE}.{pipelines.COLLECTION}"
        run("import", str(workload.path), "--collection", collection)
        seconds = time.perf_counter() - start
        cpu = server.cpu_seconds() + children_cpu_seconds() - cpu
        pipelines.time_queries(client, workload.queries, fresh)
        figures.ingested(workload.readings, pipelines.count(client), seconds, cpu)
        run("compact")
        pipelines.time_queries(client, workload.queries, figures)
        client.close()
        server.stop()
    figures.values[SIZE] = disk_bytes(folder / "data") / workload.readings
    return [figures, fresh]
