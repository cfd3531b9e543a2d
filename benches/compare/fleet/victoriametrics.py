"""VictoriaMetrics, for ingest and size: a series for each number of each device."""

import os
import re
import subprocess
import time
from pathlib import Path

import web
from figures import SIZE, Figures
from server import CORES, Server, children_cpu_seconds, disk_bytes, free_ports
from workload import Workload

NAME = "VictoriaMetrics"

SAMPLES_PER_READING = 3


def version() -> str:
    """Debian's build does not know its own, so the set-up notes that of the package."""
    command = ["victoria-metrics", "-version"]
    own = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return own or os.environ.get("SONDE_VICTORIA_METRICS_VERSION", "an unknown version")


def measure(workload: Workload, folder: Path) -> list[Figures]:
    lines, (port,) = workload.as_line_protocol(), free_ports(1)
    command = ["victoria-metrics", f"-httpListenAddr=127.0.0.1:{port}", "-storageDataPath=data"]
    # By default it drops readings that are over a month old.
    command.append("-retentionPeriod=100y")
    with Server(command, folder, port) as server:
        start, cpu = time.perf_counter(), server.cpu_seconds() + children_cpu_seconds()
        web.post_lines(port, "/write?precision=ms", lines, CORES)
        # It has no log, so what it has acknowledged is certain to be on disk only once it stops.
        server.stop()
        seconds, cpu = time.perf_counter() - start, children_cpu_seconds() - cpu
    with Server(command, folder, port) as server:
        web.request(port, "/internal/force_merge")
        server.until("merge", lambda: "has been successfully finished" in server.log())
        metrics = web.request(port, "/metrics")
        server.stop()
    figures = Figures(
        NAME,
        f"{version()}, {CORES} writers of ready-made line protocol, timed until it has stopped, "
        "since it has no log; then a forced merge",
    )
    samples = re.findall(r'^vm_rows\{type="storage/\w+"\} (\d+)$', metrics, re.MULTILINE)
    stored = sum(map(int, samples)) // SAMPLES_PER_READING
    figures.ingested(workload.readings, stored, seconds, cpu)
    # The rest of its folder is caches.
    used = disk_bytes(folder / "data" / "data") + disk_bytes(folder / "data" / "indexdb")
    figures.values[SIZE] = used / workload.readings
    return [figures]
