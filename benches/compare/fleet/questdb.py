"""QuestDB, for ingest and size."""

from pathlib import Path

import questdb
from figures import Figures
from workload import Workload

TABLE = """
    CREATE TABLE readings (
        deviceId SYMBOL CAPACITY {devices}, status SYMBOL,
        temperature DOUBLE, humidity DOUBLE, kwh DOUBLE, timestamp TIMESTAMP
    ) TIMESTAMP(timestamp) PARTITION BY HOUR WAL"""


def measure(workload: Workload, folder: Path) -> list[Figures]:
    return [questdb.measure(TABLE, {}, workload, folder)]
