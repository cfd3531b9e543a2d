"""HTTP requests to a server on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from figures import Failure
from server import PATIENCE_SECONDS

BATCH_BYTES = 16 << 20


def request(port: int, target: str, body: bytes | None = None) -> str:
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)) as connection:
        connection.request("GET" if body is None else "POST", target, body)
        response = connection.getresponse()
        text = response.read().decode()
    if response.status >= 300:
        raise Failure(f"{target} gave {response.status}: {text[:500]}")
    return text


def post_lines(port: int, target: str, path: Path, writers: int) -> None:
    """Sends a file in batches of whole lines."""
    turn = threading.Lock()
    with path.open("rb") as file, ThreadPoolExecutor(writers) as pool:

        def next_batch() -> bytes:
            with turn:
                return file.read(BATCH_BYTES) + file.readline()

        def write(_: int) -> None:
            while batch := next_batch():
                request(port, target, batch)

        list(pool.map(write, range(writers)))
