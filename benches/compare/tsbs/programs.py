"""Runs TSBS's programs, and reads what they print."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bson import json_util
from cargo import ROOT
from figures import Failure
from server import CORES, PATIENCE_SECONDS


@dataclass(frozen=True)
class Programs:
    folder: Path

    @classmethod
    def install(cls) -> Self:
        script = ROOT / "scripts" / "tsbs"
        done = subprocess.run([script], stdout=subprocess.PIPE, text=True, check=False)
        if done.returncode != 0:
            raise Failure("TSBS could not be installed")
        return cls(Path(done.stdout.strip()))

    def run(self, program: str, *flags: str) -> str:
        command = [str(self.folder / program), *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise Failure(f"{' '.join(command)} failed: {done.stderr.strip()[-2000:]}")
        return done.stdout

    def load(self, port: int, database: str, file: Path) -> float:
        """Loads a time-series collection, and returns the seconds that the loader reports."""
        output = self.run(
            "tsbs_load_mongo",
            *target(port, database, file),
            "--document-per-event",
            "--timeseries-collection",
            f"--workers={CORES}",
            f"--write-timeout={PATIENCE_SECONDS}s",
        )
        return last_number(r"loaded \d+ metrics in ([\d.]+)sec", output)

    def query(self, port: int, database: str, file: Path, *flags: str) -> str:
        timeout = f"--read-timeout={PATIENCE_SECONDS}s"
        return self.run("tsbs_run_queries_mongo", *target(port, database, file), timeout, *flags)

    def median_millis(self, port: int, database: str, file: Path) -> float:
        return last_number(r"med: *([\d.]+)ms", self.query(port, database, file))

    def responses(self, port: int, database: str, file: Path) -> list[tuple[int, dict[str, Any]]]:
        """Each document of each answer, in order, with the number of its query."""
        output = self.query(port, database, file, "--print-responses")
        return [
            (int(number), json_util.loads(document))
            for number, document in re.findall(r"^ID (\d+): (.*)$", output, re.MULTILINE)
        ]


def target(port: int, database: str, file: Path) -> list[str]:
    return [f"--url=mongodb://127.0.0.1:{port}", f"--db-name={database}", f"--file={file}"]


def last_number(pattern: str, output: str) -> float:
    if found := re.findall(pattern, output):
        return float(found[-1])
    raise Failure(f"TSBS printed nothing like `{pattern}`. Its output ends:\n{output[-2000:]}")
