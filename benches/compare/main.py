"""Measures Sonde and its peers on the same file, and checks that their answers agree."""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

import answers
import cargo
import clickhouse
import goals
import mongodb
import questdb
import report
import sonde
import victoriametrics
from figures import Failure, Figures
from server import CORES
from workload import Workload, count_lines

Measure = Callable[[Workload, Path], list[Figures]]

PEERS: dict[str, Measure] = {
    "clickhouse": clickhouse.measure,
    "victoriametrics": victoriametrics.measure,
    "questdb": questdb.measure,
    "mongo-timeseries": mongodb.measure_time_series,
    "mongo-buckets": mongodb.measure_buckets,
}
SYSTEMS = ["sonde", *PEERS]
# These are so slow that one run evens out the noise.
RUN_ONCE = {"mongo-timeseries", "mongo-buckets"}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def systems(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name not in SYSTEMS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(SYSTEMS)}")
    return [name for name in SYSTEMS if name in names]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make compare ARGS=", description=__doc__)
    add = parser.add_argument
    add("--runs", type=positive, default=3, metavar="N", help="for the medians (default: 3)")
    add(
        "--systems",
        type=systems,
        metavar="A,B",
        help=f"of {', '.join(SYSTEMS)} (default: all for the fleet, or else the first two)",
    )
    add("--shape", choices=goals.GOALS, default="fleet", help="the workload, and so the goals")
    add("--devices", type=positive, metavar="N", help="override the shape's number of devices")
    add("--rounds", type=positive, metavar="N", help="and its readings for each device")
    add("--input", type=Path, metavar="FILE", help="JSON Lines with the fleet's fields and hour")
    add(
        "--sonde",
        type=Path,
        default=os.environ.get("SONDE_BIN"),
        metavar="BINARY",
        help="(default: SONDE_BIN, or else the one that `cargo bench` builds)",
    )
    add("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    if arguments.input and (arguments.devices or arguments.rounds):
        parser.error("--input has its own devices and rounds")
    if arguments.sonde and not os.access(arguments.sonde, os.X_OK):
        parser.error(f"cannot run {arguments.sonde}")
    arguments.systems = arguments.systems or (
        SYSTEMS if arguments.shape == "fleet" else SYSTEMS[:2]
    )
    return arguments


def run_alone(measure: Measure, workload: Workload) -> list[Figures]:
    """In a new process and folder, so that no threads, memory or files are left for the next."""
    os.sync()
    with (
        tempfile.TemporaryDirectory(prefix="sonde-compare-") as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(measure, workload, Path(folder)).result()


def run_all(measures: dict[str, Measure], workload: Workload, runs: int) -> list[Figures]:
    """The systems take turns, so that a change in the machine's speed falls on all alike."""
    lines: list[Figures] = []
    for run in range(1, runs + 1):
        for system, measure in measures.items():
            if run == 1 or system not in RUN_ONCE:
                print(f"run {run} of {runs}: {system}", file=sys.stderr)
                lines += run_alone(measure, workload)
    return lines


def main() -> None:
    arguments = parse_arguments()
    path = arguments.input or cargo.generate(arguments.shape, arguments.devices, arguments.rounds)
    readings = count_lines(path)
    if readings == 0:
        raise Failure(f"{path} is empty")
    measures = dict(PEERS)
    if "sonde" in arguments.systems:
        binary = arguments.sonde or cargo.build_sonde()
        measures["sonde"] = partial(sonde.measure, binary.resolve())
    with tempfile.TemporaryDirectory(prefix="sonde-compare-") as copies:
        workload = Workload(path.resolve(), readings, goals.queries(arguments.shape), Path(copies))
        chosen = {system: measures[system] for system in arguments.systems}
        lines = run_all(chosen, workload, arguments.runs)
    show(lines, workload, arguments)


def show(lines: list[Figures], workload: Workload, arguments: argparse.Namespace) -> None:
    agreement = answers.check(lines)
    runs: dict[str, dict[str, list[float]]] = {}
    for line in lines:
        for measure, value in line.values.items():
            runs.setdefault(line.name, {}).setdefault(measure, []).append(value)
    medians = {
        name: {measure: statistics.median(values) for measure, values in measures.items()}
        for name, measures in runs.items()
    }
    ratios, notes = goals.ratios(medians, arguments.shape), {it.name: it.note for it in lines}
    if arguments.json:
        setting = {"input": str(workload.path), "readings": workload.readings, "cores": CORES}
        results = {"medians": medians, "runs": runs, "ratios": [asdict(it) for it in ratios]}
        print(json.dumps(setting | results | {"notes": notes, "answers": agreement}))
        return
    title = f"{workload.path.name}: {workload.readings:,} readings, on {CORES} cores."
    parts = [
        f"{title} Runs: {arguments.runs}; figures are their medians.",
        "\n".join(f"{name}: {note}." for name, note in notes.items()),
        report.chart(medians),
        report.figures(medians),
        report.against_goals(ratios) if ratios else "",
        agreement,
    ]
    print("\n\n".join(filter(None, parts)))


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"compare: FAILED: {failure}")
