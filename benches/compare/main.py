"""Measures Sonde and its peers on the same input, and checks that their answers agree."""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

import answers
import cargo
import counters
import fleet
import goals
import history
import report
import tsbs
from comparison import Comparison, Measure
from figures import Failure, Figures
from server import CORES
from tsbs import influx

# Each package has its PEERS, the OPTIONS that apply to it, and a function to `prepare` it.
SHAPES = dict.fromkeys(fleet.GOALS, fleet) | {
    "history": history,
    "counters": counters,
    "tsbs": tsbs,
    "influx": influx,
}
INPUT_OPTIONS = ("input", "devices", "rounds", "minutes", "days")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make compare ARGS=", description=__doc__)
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="fleet", help="the workload, and so the goals")
    add("--runs", type=positive, default=3, metavar="N", help="for the medians (default: 3)")
    peers = (f"for {it}, {', '.join(SHAPES[it].PEERS)}" for it in ("fleet", "history", "tsbs"))
    add("--systems", metavar="A,B", help=f"sonde and its peers: {'; '.join(peers)}")
    add("--devices", type=positive, metavar="N", help="override the shape's number of devices")
    add("--rounds", type=positive, metavar="N", help="a fleet's readings for each device")
    add("--minutes", type=positive, metavar="N", help="between history's readings (default: 10)")
    add("--days", type=positive, metavar="N", help="of history (default: 365) or tsbs (1)")
    add("--input", type=Path, metavar="FILE", help="JSON Lines with the shape's fields and times")
    add(
        "--sonde",
        type=Path,
        default=os.environ.get("SONDE_BIN"),
        metavar="BINARY",
        help="(default: SONDE_BIN, or else the one that `cargo bench` builds)",
    )
    add("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()

    given = [option for option in INPUT_OPTIONS if getattr(arguments, option)]
    for option in given:
        if option not in SHAPES[arguments.shape].OPTIONS:
            parser.error(f"--{option} does not apply to {arguments.shape}")
    if arguments.input and len(given) > 1:
        parser.error(f"--{given[1]} does not apply to --input")
    if arguments.sonde and not os.access(arguments.sonde, os.X_OK):
        parser.error(f"cannot run {arguments.sonde}")

    known = ["sonde", *SHAPES[arguments.shape].PEERS]
    is_fleet_variant = arguments.shape in fleet.GOALS and arguments.shape != "fleet"
    default = ["sonde", "clickhouse"] if is_fleet_variant else known
    chosen = arguments.systems.split(",") if arguments.systems else default
    for name in chosen:
        if name not in known:
            parser.error(f"--systems: {name!r} is not one of {', '.join(known)}")
    arguments.systems = [name for name in known if name in chosen]
    return arguments


def run_alone(measure: Measure) -> list[Figures]:
    """In a new process and folder, so that no threads, memory or files are left for the next."""
    os.sync()
    with (
        tempfile.TemporaryDirectory(prefix="sonde-compare-") as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(measure, Path(folder)).result()


def run_all(comparison: Comparison, systems: list[str], runs: int) -> list[Figures]:
    """The systems take turns, so that a change in the machine's speed falls on all alike."""
    lines: list[Figures] = []
    for run in range(1, runs + 1):
        for system in systems:
            if run == 1 or system not in comparison.run_once:
                print(f"run {run} of {runs}: {system}", file=sys.stderr)
                lines += run_alone(comparison.measures[system])
    return lines


def main() -> None:
    arguments = parse_arguments()
    binary = None
    if "sonde" in arguments.systems:
        binary = (arguments.sonde or cargo.build_sonde()).resolve()
    with tempfile.TemporaryDirectory(prefix="sonde-compare-") as scratch:
        comparison = SHAPES[arguments.shape].prepare(arguments, binary, Path(scratch))
        lines = run_all(comparison, arguments.systems, arguments.runs)
    errors = answers.errors(lines, comparison.rankings)
    agreement = "These figures do not count: see the errors." if errors else answers.summary(lines)
    show(lines, comparison, agreement, arguments)
    if errors:
        raise Failure("\n".join(errors))


def show(
    lines: list[Figures], comparison: Comparison, agreement: str, arguments: argparse.Namespace
) -> None:
    runs: dict[str, dict[str, list[float]]] = {}
    for line in lines:
        for measure, value in line.values.items():
            runs.setdefault(line.name, {}).setdefault(measure, []).append(value)
    medians = {
        name: {measure: statistics.median(values) for measure, values in measures.items()}
        for name, measures in runs.items()
    }
    ratios, notes = goals.ratios(medians, comparison.goals), {it.name: it.note for it in lines}
    if arguments.json:
        setting = {"input": str(comparison.input), "readings": comparison.readings, "cores": CORES}
        results = {"medians": medians, "runs": runs, "ratios": [asdict(it) for it in ratios]}
        print(json.dumps(setting | results | {"notes": notes, "answers": agreement}))
        return
    title = f"{comparison.input.name}: {comparison.readings:,} readings, on {CORES} cores."
    parts = [
        f"{title} Runs: {arguments.runs}; figures are their medians.",
        "\n".join(f"{name}: {note}." for name, note in notes.items()),
        report.chart(medians),
        report.figures(medians),
        report.against_peers(ratios),
        report.against_goals(ratios),
        agreement,
    ]
    print("\n\n".join(filter(None, parts)))


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"compare: FAILED: {failure}")
