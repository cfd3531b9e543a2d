"""QuestDB: loads a table with a write-ahead log, and queries it over HTTP."""

import json
import os
import time
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import web
from figures import SIZE, Figures, Row, cell
from server import CORES, Server, disk_bytes, free_ports
from workload import Workload

NAME = "QuestDB"

SETTINGS = """
cairo.commit.mode=sync
telemetry.enabled=false
http.net.bind.to=127.0.0.1:{port}
http.min.enabled=false
line.tcp.enabled=false
line.udp.enabled=false
pg.enabled=false
"""
# The other cores apply the log to the table.
WRITERS = max(1, CORES // 2)


def rows(result: dict[str, Any]) -> list[Row]:
    is_time = [column["type"] == "TIMESTAMP" for column in result["columns"]]
    return [
        tuple(cell(datetime.fromisoformat(it)) if timed else it for it, timed in zip(row, is_time))
        for row in result["dataset"]
    ]


def measure(table: str, queries: dict[str, str], workload: Workload, folder: Path) -> Figures:
    """`table` creates `readings`, and has `{devices}` where the number of devices goes."""
    lines, (port,) = workload.as_line_protocol(), free_ports(1)
    (folder / "conf").mkdir()
    (folder / "conf" / "server.conf").write_text(SETTINGS.format(port=port))
    (jar,) = Path(os.environ["SONDE_QUESTDB"]).glob("questdb-*.jar")
    command = ["java", "-XX:+UseParallelGC", f"-Djava.io.tmpdir={folder}", "-p", str(jar)]
    command += ["-m", "io.questdb/io.questdb.ServerMain", "-d", str(folder)]

    def run(sql: str) -> Any:
        return json.loads(web.request(port, "/exec?" + urlencode({"query": sql})))

    def value(sql: str) -> Any:
        return run(sql)["dataset"][0][0]

    figures = Figures(
        NAME,
        f"{jar.stem.removeprefix('questdb-')}, commit mode sync, ready-made line protocol, timed "
        "until its log is applied; its tables are not compressed",
    )
    table = table.format(devices=max(2, workload.devices()))
    with Server(command, folder, port) as server:
        run(table)
        start, cpu = time.perf_counter(), server.cpu_seconds()
        web.post_lines(port, "/write?precision=ms", lines, WRITERS)
        is_applied = "SELECT writerTxn = sequencerTxn FROM wal_tables() WHERE name = 'readings'"
        server.until("apply its log", lambda: value(is_applied))
        seconds, cpu = time.perf_counter() - start, server.cpu_seconds() - cpu
        figures.ingested(workload.readings, value("SELECT count() FROM readings"), seconds, cpu)
        for query, sql in queries.items():
            figures.answers[query] = rows(figures.time(query, partial(run, sql)))
        # Its files are longer than what they hold, and a stop cuts them to size.
        server.process.terminate()
        server.process.wait()
    (table_folder,) = (folder / "db").glob("readings~*")
    partitions = [path for path in table_folder.iterdir() if path.name[0].isdigit()]
    figures.values[SIZE] = sum(map(disk_bytes, partitions)) / workload.readings
    return figures
