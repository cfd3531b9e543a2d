"""The file that every system is given, and its copies in the formats that some need."""

from dataclasses import dataclass
from pathlib import Path

from figures import Failure
from query_spec import Query


@dataclass(frozen=True)
class Schema:
    """A reading's fields, besides `deviceId` and `timestamp`."""

    numbers: tuple[str, ...]
    strings: tuple[str, ...]

    def columns(self) -> str:
        """As ClickHouse reads them from the file."""
        columns = ["deviceId String", "timestamp Int64"]
        columns += [f"{name} Float64" for name in self.numbers]
        columns += [f"{name} String" for name in self.strings]
        return ", ".join(columns)

    def with_dates(self) -> str:
        time = "fromUnixTimestamp64Milli(source.timestamp, 'UTC') AS timestamp"
        return ", ".join(("deviceId", time, *self.numbers, *self.strings))

    def as_line_protocol(self) -> str:
        tags = ("deviceId", *self.strings)
        tag_set = ",".join(f"{name}={{}}" for name in tags)
        field_set = ",".join(f"{name}={{}}" for name in self.numbers)
        values = ", ".join((*tags, *self.numbers, "timestamp"))
        return f"format('readings,{tag_set} {field_set} {{}}', {values})"


def quoted(text: object) -> str:
    return "'" + str(text).replace("\\", "\\\\").replace("'", "\\'") + "'"


def count_lines(path: Path) -> int:
    """It also brings the file into the page cache."""
    try:
        with path.open("rb") as file:
            lines = sum(not line.isspace() for line in file)
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    if lines == 0:
        raise Failure(f"{path} is empty")
    return lines


def run(sql: str) -> str:
    # It is large, and a run of Sonde alone does without it.
    import chdb

    return str(chdb.query(sql, "TSVRaw").bytes().decode())


@dataclass
class Workload:
    path: Path
    readings: int
    schema: Schema
    queries: dict[str, Query]
    # Where the copies stay from one run to the next.
    copies: Path

    def as_table(self) -> str:
        return f"file({quoted(self.path)}, JSONEachRow, {quoted(self.schema.columns())}) AS source"

    def devices(self) -> int:
        return int(run(f"SELECT uniqExact(deviceId) FROM {self.as_table()}"))

    def as_line_protocol(self) -> Path:
        select = f"SELECT {self.schema.as_line_protocol()} FROM {self.as_table()}"
        return self.copy("lines", "TSVRaw", select)

    def as_bson(self, readings: int, shares: int) -> list[Path]:
        """The first `readings`, split by device so that each device's stay in order."""
        first = f"(SELECT {self.schema.with_dates()} FROM {self.as_table()} LIMIT {readings})"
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
