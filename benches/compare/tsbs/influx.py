"""TSBS's loader for InfluxDB, unchanged, through the write API of InfluxDB and of Sonde."""

import json
import os
import subprocess
from argparse import Namespace
from datetime import timedelta
from functools import partial
from pathlib import Path
from urllib.parse import quote

import sonde
import web
from comparison import Comparison, Measure
from figures import LOAD_CPU, RATE, Figures
from goals import Goal
from server import CORES, Server, free_ports

from tsbs import USUAL_HOSTS
from tsbs.inputs import INTERVAL, generate_data
from tsbs.programs import Programs, last_number

NAME = "InfluxDB"
OPTIONS = ("devices", "days")
GOALS = [Goal(sonde.NAME, RATE, NAME, 5)]
DATABASE = "benchmark"
# Both must hold this many points, with this total of one field.
ANSWER = "count and sum"


def load(programs: Programs, server: Server, port: int, file: Path, figures: Figures) -> float:
    """Returns the seconds that the loader reports."""
    cpu_before = server.cpu_seconds()
    flags = [f"--urls=http://127.0.0.1:{port}", f"--db-name={DATABASE}", f"--workers={CORES}"]
    output = programs.run("tsbs_load_influx", *flags, f"--file={file}")
    figures.values[LOAD_CPU] = server.cpu_seconds() - cpu_before
    return last_number(r"loaded \d+ metrics in ([\d.]+)sec", output)


def measure_sonde(
    binary: Path, programs: Programs, file: Path, readings: int, folder: Path
) -> list[Figures]:
    figures = Figures(sonde.NAME, f"its defaults, and {CORES} loader workers")
    (http,) = free_ports(1)
    totals = {"_id": None, "n": {"$sum": 1}, "total": {"$sum": "$usage_user"}}
    with sonde.serve(binary, folder, f"--http=127.0.0.1:{http}") as (server, _):
        seconds = load(programs, server, http, file, figures)
        body = json.dumps({"pipeline": [{"$group": totals}]}).encode()
        (row,) = json.loads(web.request(http, f"/v1/query/{DATABASE}.cpu", body))
    figures.ingested(readings, row["n"], seconds, figures.values[LOAD_CPU])
    figures.answers[ANSWER] = [(row["n"], row["total"])]
    return [figures]


def measure_influxdb(programs: Programs, file: Path, readings: int, folder: Path) -> list[Figures]:
    http, backups = free_ports(2)
    settings = {
        "BIND_ADDRESS": f"127.0.0.1:{backups}",
        "HTTP_BIND_ADDRESS": f"127.0.0.1:{http}",
        "HTTP_LOG_ENABLED": "false",
        "REPORTING_DISABLED": "true",
        "META_DIR": "meta",
        "DATA_DIR": "data",
        "DATA_WAL_DIR": "wal",
    }
    os.environ.update({f"INFLUXDB_{name}": value for name, value in settings.items()})
    version = subprocess.run(["influxd", "version"], capture_output=True, text=True, check=True)
    figures = Figures(NAME, f"{version.stdout.strip()}, with its defaults")
    statement = quote("SELECT count(usage_user), sum(usage_user) FROM cpu")
    with Server(["influxd", "-config", os.devnull], folder, http) as server:
        seconds = load(programs, server, http, file, figures)
        answer = json.loads(web.request(http, f"/query?db={DATABASE}&q={statement}"))
    ((_, count, total),) = answer["results"][0]["series"][0]["values"]
    figures.ingested(readings, count, seconds, figures.values[LOAD_CPU])
    figures.answers[ANSWER] = [(count, total)]
    return [figures]


PEERS = {"influxdb": measure_influxdb}


def prepare(arguments: Namespace, binary: Path | None, _: Path) -> Comparison:
    hosts, span = arguments.devices or USUAL_HOSTS, timedelta(days=arguments.days or 1)
    programs, readings = Programs.install(), hosts * (span // INTERVAL)
    file = generate_data(programs, "cpu-only", hosts, span, "influx")
    measures: dict[str, Measure] = {"influxdb": partial(measure_influxdb, programs, file, readings)}
    if binary:
        measures["sonde"] = partial(measure_sonde, binary, programs, file, readings)
    return Comparison(file, readings, measures, GOALS)
