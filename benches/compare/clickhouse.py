"""ClickHouse, in this process through chdb."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from figures import Figures
from workload import Workload

NAME = "ClickHouse"

DURABLE = "SETTINGS fsync_after_insert = 1, fsync_part_directory = 1"


class ClickHouse:
    def __init__(self, session: Any) -> None:
        self.session = session

    def run(self, sql: str) -> None:
        self.session.query(sql)

    def rows(self, sql: str) -> list[list[Any]]:
        return list(json.loads(self.session.query(sql, "JSONCompact").bytes())["data"])

    def version(self) -> str:
        return str(self.rows("SELECT version()")[0][0])

    def load(self, workload: Workload, figures: Figures) -> None:
        """Inserts into `readings`, whose columns are in the order of the workload's schema."""
        select = f"SELECT {workload.schema.with_dates()} FROM {workload.as_table()}"
        start, cpu = time.perf_counter(), time.process_time()
        self.run(f"INSERT INTO readings {select}")
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        stored = self.rows("SELECT count() FROM readings")[0][0]
        figures.ingested(workload.readings, stored, seconds, cpu)

    def disk_bytes(self, tables: str = "%") -> int:
        """Of the tables whose names are LIKE `tables`. A view keeps its rows in an unnamed one."""
        parts = f"system.parts WHERE active AND database = 'bench' AND table LIKE '{tables}'"
        return int(self.rows(f"SELECT sum(bytes_on_disk) FROM {parts}")[0][0])

    def time_query(self, query: str, sql: str, figures: Figures) -> None:
        figures.answers[query] = list(map(tuple, figures.time(query, partial(self.rows, sql))))


@contextmanager
def start(folder: Path) -> Iterator[ClickHouse]:
    # It is large, and the processes that measure other systems do without it.
    from chdb.session import Session

    with Session(str(folder)) as session:
        database = ClickHouse(session)
        database.run("CREATE DATABASE bench")
        database.run("USE bench")
        database.run("SET output_format_json_quote_64bit_integers = 0")
        yield database
