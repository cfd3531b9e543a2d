"""A server process on loopback, and what it uses."""

import os
import resource
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from figures import Failure

PATIENCE_SECONDS = 600
CORES = len(os.sched_getaffinity(0))


def free_ports(count: int) -> list[int]:
    """All are held at once, so they differ."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def children_cpu_seconds() -> float:
    """Of the children that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def disk_bytes(folder: Path) -> int:
    return sum(512 * path.stat().st_blocks for path in folder.rglob("*") if path.is_file())


class Server:
    """Runs in `folder` and listens on `port` from the start of a `with` block until its end."""

    def __init__(self, command: list[str], folder: Path, port: int) -> None:
        self.command, self.folder, self.port = command, folder, port

    def __enter__(self) -> Self:
        with open(self.folder / "server.log", "wb") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            self.until("listen", self.listens)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def until(self, what: str, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_done():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure(what)
            time.sleep(0.02)

    def stop(self) -> None:
        """Stops it cleanly."""
        self.process.terminate()
        if self.process.wait() != 0:
            raise self.failure("stop cleanly")

    def failure(self, what: str) -> Failure:
        return Failure(f"{self.command[0]} did not {what}. Its log ends:\n{self.log()[-2000:]}")

    def log(self) -> str:
        return (self.folder / "server.log").read_text(errors="replace")

    def cpu_seconds(self) -> float:
        # The command's name, in brackets, may hold spaces.
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
