"""The two servers that the SQL tests load and query: a real PostgreSQL, and a running Sonde."""

import json
import math
import os
import pwd
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import psycopg

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TOOLS = Path(os.environ.get("SONDE_TEST_TOOLS") or CACHE / "sonde/tools")
PATIENCE_SECONDS = int(os.environ.get("SONDE_TEST_PATIENCE", "600"))
USER = "analyst"


@dataclass
class Table:
    """A collection. A row may lack a column, and a dotted name is a nested field."""

    name: str
    columns: dict[str, str]
    rows: list[dict[str, Any]]
    is_plain: bool = False


@dataclass
class Server:
    address: str
    database: str
    password: str = ""

    @property
    def uri(self) -> str:
        login = f"{USER}:{self.password}" if self.password else USER
        return f"postgresql://{login}@{self.address}/{self.database}"

    def load(self, table: Table) -> None:
        raise NotImplementedError

    def compact(self) -> None:
        """Changes how the rows are stored, where the server can."""


class Sonde(Server):
    """Runs `SONDE_BIN`, which finds the server by `SONDE_SERVER`. Loading twice changes nothing."""

    def load(self, table: Table) -> None:
        flags = ["--device-field", "deviceId", "--time-field", "timestamp"]
        words = ["import", "-", "--collection", f"{self.database}.{table.name}"]
        words += ["--plain"] if table.is_plain else flags
        # What a table has at the first compaction is in segments, and the rest overlaps them.
        early = len(table.rows) * 3 // 4
        self.run(words, json_lines(table.rows[:early]))
        self.compact()
        self.run(words, json_lines(table.rows[early:]))

    def compact(self) -> None:
        self.run(["compact"], "")

    def run(self, words: list[str], text: str) -> None:
        run([os.environ.get("SONDE_BIN", "sonde"), *words], input=text)


class Postgres(Server):
    def load(self, table: Table) -> None:
        columns = ", ".join(f'"{name}" {kind}' for name, kind in table.columns.items())
        with self.connect_to_write(self.database) as connection:
            connection.execute(f"CREATE TABLE {table.name} ({columns})")
            with connection.cursor().copy(f"COPY {table.name} FROM STDIN") as copy:
                for row in table.rows:
                    copy.write_row([row.get(name) for name in table.columns])
            connection.execute(f"ANALYZE {table.name}")

    def connect_to_write(self, database: str) -> psycopg.Connection:
        options = "-c default_transaction_read_only=off"
        return psycopg.connect(self.uri, dbname=database, autocommit=True, options=options)


def run(command: list[Any], **options: Any) -> str:
    """The stdout of a command that must succeed."""
    done = subprocess.run(
        command, capture_output=True, text=True, check=False, timeout=PATIENCE_SECONDS, **options
    )
    if done.returncode != 0:
        raise AssertionError(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def json_lines(rows: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(document(row)) + "\n" for row in rows)


def document(row: dict[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for path, value in row.items():
        *parents, name = path.split(".")
        inner = root
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[name] = extended_json(value)
    return root


def extended_json(value: Any) -> Any:
    if isinstance(value, datetime):
        return {"$date": value.isoformat(timespec="milliseconds")}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$numberDouble": json.dumps(value)}
    return value


@contextmanager
def open_server(address: str, database: str) -> Iterator[Server]:
    """The Sonde whose `--postgres` is `address`, or for "postgres" a new PostgreSQL."""
    if address == "postgres":
        with start_postgres(database) as postgres:
            yield postgres
    else:
        yield Sonde(address, database)


@contextmanager
def start_postgres(database: str) -> Iterator[Postgres]:
    """A PostgreSQL on loopback that is set up as Sonde is: read-only, in UTC, with C's collation.

    If `SONDE_TEST_STATEMENTS` names a file, every statement that it is sent is added there.
    """
    with tempfile.TemporaryDirectory(prefix="sonde-postgres-") as name:
        folder = Path(name)
        password = secrets.token_hex(16)
        (folder / "password").write_text(password)
        launcher = unprivileged(folder)
        initdb = [*launcher, program("initdb"), "--no-sync", "--pgdata=data", f"--username={USER}"]
        initdb += ["--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8", "--locale=C"]
        run(initdb, cwd=folder)
        # Another test can take a free port before the server binds it.
        started = launch(launcher, folder) or launch(launcher, folder)
        if not started:
            raise AssertionError(f"PostgreSQL did not start:\n{(folder / 'log').read_text()}")
        process, port = started
        try:
            postgres = Postgres(f"127.0.0.1:{port}", database, password)
            with postgres.connect_to_write("postgres") as connection:
                connection.execute(f"CREATE DATABASE {database}")
            yield postgres
        finally:
            # An immediate shutdown, which also ends its sessions.
            process.send_signal(signal.SIGQUIT)
            process.wait()
            if statements := os.environ.get("SONDE_TEST_STATEMENTS"):
                with open(statements, "a") as file:
                    file.write((folder / "log").read_text())


def program(name: str) -> Path:
    return (TOOLS / "bin" / name).resolve(strict=True)


def unprivileged(folder: Path) -> list[str]:
    """What to put before PostgreSQL's programs, which refuse root. Gives `folder` to their user."""
    if os.geteuid() != 0:
        return []
    nobody = pwd.getpwnam("nobody")
    for path in [folder, *folder.iterdir()]:
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    launcher = ["setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]
    # The cache is usually in root's home, which is closed to others, and the server has the path
    # of its time zones compiled in. So it may need a capability; containers often lack the first.
    choices = [launcher] + [
        [*launcher, f"--inh-caps=+{it}", f"--ambient-caps=+{it}", "--securebits=+no_setuid_fixup"]
        for it in ["dac_read_search", "dac_override"]
    ]
    for choice in choices:
        probe = [*choice, "test", "-x", str(program("postgres"))]
        if subprocess.run(probe, capture_output=True, check=False).returncode == 0:
            return choice
    raise AssertionError(f"`nobody` cannot reach {TOOLS}: set XDG_CACHE_HOME to an open folder")


def launch(launcher: list[str], folder: Path) -> tuple[subprocess.Popen[bytes], int] | None:
    """The server and its port once it serves, or None if it ended."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {
        "listen_addresses": "127.0.0.1",
        "port": port,
        "unix_socket_directories": "",
        "default_transaction_read_only": "on",
        "timezone": "UTC",
        "fsync": "off",
        "jit": "off",
        "max_parallel_workers_per_gather": 0,
        "log_line_prefix": "[%a] ",
        "log_statement": "all" if "SONDE_TEST_STATEMENTS" in os.environ else "none",
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    with open(folder / "log", "w") as log:
        command = [*launcher, str(program("postgres")), "-D", "data", *flags]
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if "ready to accept connections" in (folder / "log").read_text():
            return process, port
        time.sleep(0.025)
    process.kill()
    process.wait()
    return None
