"""Builds Sonde and generates workloads, both with `cargo bench`, so that one build serves."""

import os
import subprocess
from pathlib import Path

from figures import Failure

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
# Where generated files stay from one comparison to the next.
WORKLOADS = TARGET / "tmp" / "workloads"


def bench(*words: str) -> str:
    command = ["cargo", "bench", "--locked", "--bench", "fleet", *words]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        raise Failure(f"`{' '.join(command)}` failed")
    return done.stdout


def build_sonde() -> Path:
    bench("--no-run")
    return TARGET / "release" / "sonde"


def generate(shape: str, devices: int | None, rounds: int | None) -> Path:
    sizes = {"--devices": devices, "--rounds": rounds}
    flags = [f"{flag}={size}" for flag, size in sizes.items() if size]
    return Path(bench("--", "--generate", "--shape", shape, *flags).strip())
