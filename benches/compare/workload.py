"""The file that every system is given, and its copies in the formats that some need."""

from dataclasses import dataclass
from pathlib import Path

from figures import Failure

COLUMNS = (
    "deviceId String, timestamp Int64, temperature Float64, humidity Float64, kwh Float64, "
    "status String"
)
WITH_DATES = (
    "deviceId, fromUnixTimestamp64Milli(source.timestamp, 'UTC') AS timestamp, temperature, "
    "humidity, kwh, status"
)
AS_LINE_PROTOCOL = (
    "format('readings,deviceId={},status={} temperature={},humidity={},kwh={} {}', "
    "deviceId, status, temperature, humidity, kwh, timestamp)"
)


def quoted(text: object) -> str:
    return "'" + str(text).replace("\\", "\\\\").replace("'", "\\'") + "'"


def count_lines(path: Path) -> int:
    """It also brings the file into the page cache."""
    try:
        with path.open("rb") as file:
            return sum(not line.isspace() for line in file)
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None


def run(sql: str) -> str:
    # It is large, and a run of Sonde alone does without it.
    import chdb

    return str(chdb.query(sql, "TSVRaw").bytes().decode())


@dataclass
class Workload:
    path: Path
    readings: int
    queries: list[str]
    # Where the copies stay from one run to the next.
    copies: Path

    def as_table(self) -> str:
        return f"file({quoted(self.path)}, JSONEachRow, {quoted(COLUMNS)}) AS source"

    def devices(self) -> int:
        return int(run(f"SELECT uniqExact(deviceId) FROM {self.as_table()}"))

    def as_line_protocol(self) -> Path:
        return self.copy("lines", "TSVRaw", f"SELECT {AS_LINE_PROTOCOL} FROM {self.as_table()}")

    def as_bson(self, readings: int, shares: int) -> list[Path]:
        """The first `readings`, split by device so that each device's stay in order."""
        first = f"(SELECT {WITH_DATES} FROM {self.as_table()} LIMIT {readings})"
        return [
            self.copy(
                f"{readings}-{share}.bson",
                "BSONEachRow",
                f"SELECT * FROM {first} WHERE cityHash64(deviceId) % {shares} = {share}",
            )
            for share in range(shares)
        ]

    def copy(self, name: str, form: str, select: str) -> Path:
        path = self.copies / name
        if not path.exists():
            # One thread keeps the order.
            run(
                f"INSERT INTO FUNCTION file({quoted(path)}, {form}) {select} SETTINGS "
                "max_threads = 1, max_insert_threads = 1, output_format_bson_string_as_string = 1"
            )
            # A share may have no device.
            path.touch()
        return path
