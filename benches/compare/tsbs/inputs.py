"""The data and the queries that TSBS generates."""

import sys
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cargo import WORKLOADS

from tsbs.programs import Programs

START = datetime(2016, 1, 1, tzinfo=UTC)
INTERVAL = timedelta(seconds=10)

# The `devops` case, in which a host sends nine measurements with the same time, is only counted.
DEVOPS_HOSTS = 10
DEVOPS_SPAN = timedelta(minutes=30)
DEVOPS_READINGS = 9 * DEVOPS_HOSTS * (DEVOPS_SPAN // INTERVAL)
# Four of the measurements share the host's own tags, and each of the other five adds some.
DEVOPS_TAG_SETS = 6 * DEVOPS_HOSTS

SORTED_QUERIES = (
    "single-groupby-1-1-1",
    "single-groupby-1-1-12",
    "single-groupby-5-8-1",
    "cpu-max-all-8",
    "double-groupby-1",
    "double-groupby-all",
    "groupby-orderby-limit",
)
UNSORTED_QUERIES = ("high-cpu-1", "high-cpu-all", "lastpoint")
# Each has its own random hosts and times.
QUERIES_OF_EACH_TYPE = 6


@dataclass(frozen=True)
class Inputs:
    devops: Path
    cpu_only: Path
    # In `cpu_only`.
    readings: int
    # By type.
    queries: dict[str, Path]

    @classmethod
    def generate(cls, programs: Programs, hosts: int, days: int, scratch: Path) -> Self:
        span = timedelta(days=days)
        # A query's range leaves out its end.
        flags = scenario("cpu-only", hosts, span + timedelta(seconds=1))
        flags.append(f"--queries={QUERIES_OF_EACH_TYPE}")
        queries = {name: scratch / name for name in SORTED_QUERIES + UNSORTED_QUERIES}
        for name, file in queries.items():
            programs.run("tsbs_generate_queries", *flags, f"--query-type={name}", f"--file={file}")
        return cls(
            devops=generate_data(programs, "devops", DEVOPS_HOSTS, DEVOPS_SPAN),
            cpu_only=generate_data(programs, "cpu-only", hosts, span),
            readings=hosts * (span // INTERVAL),
            queries=queries,
        )


def scenario(case: str, hosts: int, span: timedelta, target: str = "mongo") -> list[str]:
    return [
        f"--format={target}",
        "--seed=123",
        f"--use-case={case}",
        f"--scale={hosts}",
        f"--timestamp-start={START:%FT%TZ}",
        f"--timestamp-end={START + span:%FT%TZ}",
    ]


def generate_data(
    programs: Programs, case: str, hosts: int, span: timedelta, target: str = "mongo"
) -> Path:
    """Writes the file, unless an earlier run left it."""
    path = WORKLOADS / f"tsbs-{case}-{hosts}x{span // INTERVAL}.{target}"
    if not path.exists():
        print(f"generating {path}", file=sys.stderr)
        WORKLOADS.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial")
        flags = [*scenario(case, hosts, span, target), f"--log-interval={INTERVAL.seconds}s"]
        programs.run("tsbs_generate_data", *flags, f"--file={unfinished}")
        unfinished.rename(path)
    return path
