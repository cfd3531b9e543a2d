"""Parquet between Sonde and pyarrow, pandas and DuckDB. tests/e2e/parquet.rs runs it."""

import datetime as dt
import gzip
import io
import json
import os
import pty
import subprocess
import tempfile
import unittest
import urllib.error
import urllib.request
from decimal import Decimal
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

NOON = dt.datetime(2024, 6, 15, 12, tzinfo=dt.UTC)
NOON_NANOS = 1_718_452_800 * 10**9


def run(*words: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    command = [os.environ["SONDE_BINARY"], *words]
    return subprocess.run(command, input=stdin, capture_output=True, check=False)


def sonde(*words: str, stdin: bytes = b"") -> bytes:
    done = run(*words, stdin=stdin)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def post(path: str, body: bytes) -> tuple[int, bytes]:
    try:
        with urllib.request.urlopen(os.environ["HTTP_URL"] + path, body) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read()


def parquet(table: Any, **options: Any) -> bytes:
    file = io.BytesIO()
    pq.write_table(table, file, **options)
    return file.getvalue()


def exported(collection: str) -> list[str]:
    return sorted(sonde("export", collection).decode().splitlines())


def date(text: str) -> dict[str, str]:
    return {"$date": text}


class Case(unittest.TestCase):
    maxDiff = None

    def setUp(self) -> None:
        self.path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "roof.parquet"
        self.collection = f"p.{self.id().rsplit('.', 1)[-1][:40]}"

    def imported(self, file: bytes, *flags: str) -> list[dict[str, Any]]:
        """The readings that a file gives in a new collection."""
        self.path.write_bytes(file)
        self.collection += "_"
        sonde("import", str(self.path), "--collection", self.collection, *flags)
        return [json.loads(line) for line in exported(self.collection)]


class Imports(Case):
    def test_arrow_types(self) -> None:
        columns = {
            "sensor": pa.array(["a", "b"]).dictionary_encode(),
            "ts": pa.array([NOON_NANOS + 1, NOON_NANOS], pa.timestamp("ns", "Asia/Tokyo")),
            "f32": pa.array([21.3, None], pa.float32()),
            "nan": pa.array([float("nan"), None]),
            "u8": pa.array([255, None], pa.uint8()),
            "u64": pa.array([2**64 - 1, None], pa.uint64()),
            "price": pa.array([Decimal("-1.10"), None], pa.decimal128(9, 2)),
            "wide": pa.array([Decimal("1.5"), None], pa.decimal256(50, 1)),
            "day": pa.array([NOON.date(), None]),
            "clock": pa.array([dt.time(14, 0, 0, 500_000), None]),
            "raw": pa.array([b"\xff", None], pa.large_binary()),
            "in": pa.array([{"x": [{"y": 1.5}, None], "z": None}, None]),
            "tags": pa.array([[(7, "v"), (8, None)], None], pa.map_(pa.int32(), pa.string())),
            "none": pa.nulls(2),
        }
        full = {
            "sensor": "a",
            "ts": date("2024-06-15T12:00:00.000000001Z"),
            "f32": 21.299999237060547,
            "nan": {"$numberDouble": "NaN"},
            "u8": 255,
            "u64": {"$numberDecimal": "18446744073709551615"},
            "price": {"$numberDecimal": "-1.10"},
            "wide": {"$numberDecimal": "1.5"},
            "day": date("2024-06-15T00:00:00Z"),
            "clock": "14:00:00.5",
            "raw": {"$binary": {"base64": "/w==", "subType": "00"}},
            "in": {"x": [{"y": 1.5}, None]},
            "tags": {"7": "v"},
        }
        empty = {"sensor": "b", "ts": date("2024-06-15T12:00:00Z")}
        for codec in ["none", "snappy", "gzip", "brotli", "lz4", "zstd"]:
            file = parquet(pa.table(columns), compression=codec, row_group_size=1)
            self.assertEqual(self.imported(file), [full, empty], codec)

    def test_spark_times(self) -> None:
        columns = {
            "date": pa.array([NOON.date()]),
            "measured_on": pa.array([NOON_NANOS + 7], pa.timestamp("ns")),
            "valid_to": pa.array([dt.datetime(9999, 12, 31, tzinfo=dt.UTC)]),
        }
        file = parquet(pa.table(columns), flavor="spark", store_schema=False)
        self.assertEqual(pq.read_metadata(io.BytesIO(file)).schema[1].physical_type, "INT96")
        [reading] = self.imported(file, "--timezone", "+02:00")
        self.assertEqual(reading["measured_on"], date("2024-06-15T12:00:00.000000007Z"))
        self.assertEqual(reading["valid_to"], date("9999-12-31T00:00:00Z"))

    def test_pandas_index_in_local_time(self) -> None:
        twice = pd.to_datetime(["2024-10-27 02:15", "2024-10-27 02:45"] * 2)
        frame = pd.DataFrame({"v": [1.0, 2.0, 3.0, 4.0]}, index=twice)
        times = ["00:15", "00:45", "01:15", "01:45"]
        expected = [
            {"v": v + 1, "timestamp": date(f"2024-10-27T{time}:00Z"), "deviceId": "roof"}
            for v, time in enumerate(times)
        ]
        self.assertEqual(self.imported(frame.to_parquet(), "--timezone", "Europe/Rome"), expected)

    def test_duckdb_types(self) -> None:
        duckdb.sql(
            """SELECT 'a'::ENUM('a', 'b') AS sensor, DATE '2024-06-15' AS date,
            TIME '14:00:00' AS time, INTERVAL '1 month 2 days 3 seconds' AS span,
            '00000000-0000-0000-0000-0000000000ff'::UUID AS run, '{"k": [1]}'::JSON AS extra"""
        ).write_parquet(str(self.path))
        refusal = run("import", str(self.path), "--dry-run").stderr.decode()
        self.assertIn('--time-field "date" --time-field "time"', refusal)
        flags = ["--time-field", "date", "--time-field", "time", "--timezone", "+02:00"]
        span = {"months": "1", "days": "2", "milliseconds": "3000"}
        expected = {
            "timestamp": date("2024-06-15T12:00:00Z"),
            "sensor": "a",
            "span": {unit: {"$numberLong": count} for unit, count in span.items()},
            "run": "00000000-0000-0000-0000-0000000000ff",
            "extra": {"k": [1]},
        }
        self.assertEqual(self.imported(self.path.read_bytes(), *flags), [expected])

    def test_pipes_and_requests(self) -> None:
        times = pd.date_range(NOON, periods=9000, freq="s")
        file = pd.DataFrame({"sensor": "a", "ts": times}).to_parquet(row_group_size=5000)
        for index, body in enumerate([file, gzip.compress(file)]):
            sonde("import", "-", "--collection", f"piped.c{index}", stdin=body)
            self.assertEqual(len(exported(f"piped.c{index}")), 9000)
            status, report = post(f"/v1/write/posted.c{index}?plain", body)
            self.assertEqual((status, json.loads(report)["stored"]), (200, 9000))


class BadFiles(Case):
    def test_rows_with_no_time(self) -> None:
        self.path.write_bytes(parquet(pa.table({"ts": [NOON, None, NOON + dt.timedelta(1)]})))
        done = run("import", str(self.path), "--collection", self.collection)
        self.assertIn(b"record 2: no time", done.stderr)
        self.assertEqual((done.returncode, len(exported(self.collection))), (1, 2))

    def test_whole_files(self) -> None:
        deep: Any = 1
        for _ in range(110):
            deep = {"a": deep}
        for file, cause in [
            (parquet(pa.table({"ts": [NOON]}))[:-9], b"cut off"),
            (b"ts,v\n1,2\n", b"--input-format"),
            (parquet(pa.table({"a": [deep]}), store_schema=False), b"levels deep"),
        ]:
            self.path.write_bytes(file)
            done = run("import", str(self.path), "--dry-run")
            self.assertEqual(done.returncode, 1)
            self.assertIn(cause, done.stderr)

    def test_each_byte_damaged(self) -> None:
        table = pa.table({"a": [["x", None], ["x"]] * 5})
        file = parquet(table, compression="none", store_schema=False)
        answers = []
        for at in range(5, len(file)):
            for byte in (b"\x01", b"\x7f"):
                status, answer = post("/v1/write/p.damaged?plain", file[:at] + byte + file[at + 1 :])
                self.assertIn(status, (200, 400), answer)
                answers.append(answer)
        # These are the panics of the Parquet library, which would otherwise end the node.
        self.assertTrue(any(b"contradict" in answer for answer in answers))


READINGS = [
    '{"tag":"a","m":{"at":{"$date":"2024-06-15T12:00:00.000000001Z"}},"v":21,"s":1.5}',
    '{"tag":"a","m":{"at":{"$date":"2024-06-15T12:00:00.000000002Z"},"x":[1,2.5]},"v":21.5}',
    '{"tag":"b","m":{"at":{"$date":"2024-06-15T12:00:01Z"}},"s":"off","v":null,"e":{}}',
    '{"tag":"c","m":{"at":{"$date":"2024-06-15T12:00:02Z"}},"d":{"$numberDecimal":"1.10"}}',
]


class Exports(Case):
    def setUp(self) -> None:
        super().setUp()
        fields = ["--device-field", "tag", "--time-field", "m.at"]
        lines = "\n".join(READINGS).encode()
        sonde("import", "-", "--collection", self.collection, *fields, stdin=lines)

    def test_export(self) -> None:
        file = sonde("export", self.collection, "--format", "parquet")
        self.path.write_bytes(file)
        table = pq.read_table(self.path).flatten().sort_by("m.at")
        nanos = table["m.at"].cast(pa.int64()).to_pylist()
        self.assertEqual([time - NOON_NANOS for time in nanos], [1, 2, 10**9, 2 * 10**9])
        self.assertEqual(table["v"].to_pylist(), [21.0, 21.5, None, None])
        self.assertEqual(table["s"].to_pylist(), ["1.5", None, '"off"', None])
        self.assertEqual(pd.read_parquet(self.path)["v"].sum(), 42.5)
        totals = f"SELECT sum(v), max(m.x[2]), sum(d), max(s ->> '$') FROM '{self.path}'"
        self.assertEqual(duckdb.sql(totals).fetchall(), [(42.5, 2.5, Decimal("1.10"), "off")])

        self.imported(file)
        self.assertEqual(exported(self.collection), READINGS)
        self.imported(parquet(pq.read_table(io.BytesIO(file))))
        self.assertEqual(exported(self.collection), READINGS)

    def test_results(self) -> None:
        pipeline = """[{"$match": {"tag": "a"}},
            {"$group": {"_id": "$tag", "mean": {"$avg": "$v"}, "at": {"$min": "$m.at"}}}]"""
        printed = sonde("query", self.collection, pipeline, "--format", "parquet")
        expected = [{"_id": "a", "mean": 21.25, "at": NOON}]
        self.assertEqual(pq.read_table(io.BytesIO(printed)).to_pylist(), expected)
        answer = post(f"/v1/query/{self.collection}?format=parquet", pipeline.encode())
        self.assertEqual(answer, (200, printed))

    def test_no_rows(self) -> None:
        for words in [["query", '[{"$match": {"v": 0}}]'], ["export", "--filter", '{"v": 0}']]:
            file = sonde(words[0], self.collection, *words[1:], "--format", "parquet")
            self.path.write_bytes(file)
            self.assertEqual(pq.read_table(self.path).num_rows, 0)
            self.assertEqual(duckdb.sql(f"SELECT count(*) FROM '{self.path}'").fetchall(), [(0,)])
            sonde("import", str(self.path), "--collection", self.collection)

    def test_terminal(self) -> None:
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        self.addCleanup(os.close, theirs)
        command = [os.environ["SONDE_BINARY"], "export", self.collection, "--format", "parquet"]
        done = subprocess.run(command, stdout=theirs, stderr=subprocess.PIPE, check=False)
        self.assertEqual(done.returncode, 1)
        self.assertIn(b"> FILE.parquet", done.stderr)


if __name__ == "__main__":
    unittest.main()
