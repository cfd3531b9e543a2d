"""Generated queries, answered by Sonde and by a real PostgreSQL: differential.py ADDRESS [SQL...]

ADDRESS is Sonde's `--postgres`. With "postgres" in its place, a second PostgreSQL answers, from rows
in another order and by other plans, which shows that each query has only one right answer.
`SONDE_TEST_SEED` picks other data and queries, and `SONDE_TEST_CASES` says how many. Any SQL that
is given runs in their place, in the time zone that `PGTZ` names.

Sonde must give PostgreSQL's rows or an error, and an error where PostgreSQL gives one.
tests/e2e/sql/differential.rs runs it.
"""

import math
import os
import re
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from random import Random
from typing import Any

import psycopg
from sql_data import tables
from sql_grammar import Grammar
from sql_servers import PATIENCE_SECONDS, Postgres, Server, open_server, start_postgres

TOLERANCE = 1e-9
MAX_REFUSED_SHARE = 0.05
MIN_SHARE_WITH_ROWS = 2 / 3
DATA_EXCEPTION = "22"

Row = tuple[Any, ...]


@dataclass
class Case:
    family: str
    sql: str
    zone: str
    is_binary: bool = False

    @property
    def must_fail_alike(self) -> bool:
        """Elsewhere, whether a bad value is ever met depends on the order of evaluation."""
        return self.family in ["fallible", "given"]

    @property
    def is_ordered(self) -> bool:
        """The grammar's outermost sorts have no ties, but between equal rows."""
        outer, count = self.sql, 1
        while count:
            outer, count = re.subn(r"\([^()]*\)", "", outer)
        return "ORDER BY" in outer.upper()


@dataclass
class Rows:
    names: list[str]
    rows: list[Row]


@dataclass
class Failure:
    # None if the connection broke, or the client could not read the reply.
    sqlstate: str | None
    message: str

    def __str__(self) -> str:
        return f"{self.sqlstate}: {self.message}"


class Session:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.connect()

    def connect(self) -> None:
        self.connection = psycopg.connect(self.server.uri, autocommit=True, prepare_threshold=None)
        self.connection.execute(f"SET statement_timeout = {PATIENCE_SECONDS * 1000}")

    def answer(self, case: Case) -> Rows | Failure:
        if self.connection.closed:
            self.connect()
        self.connection.execute(f"SET TIME ZONE '{case.zone}'")
        try:
            cursor = self.connection.execute(case.sql, binary=case.is_binary)
            rows = [tuple(map(comparable, row)) for row in cursor.fetchall()]
        except psycopg.Error as error:
            return Failure(error.sqlstate, str(error).partition("\n")[0])
        except (ArithmeticError, ValueError) as error:
            return Failure(None, repr(error))
        return Rows([column.name for column in cursor.description or []], rows)


def comparable(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(comparable, value))
    if isinstance(value, datetime) and value.tzinfo:
        # Python compares two times of one zone by their clocks, which repeat in autumn.
        return value.astimezone(UTC)
    return float(value) if isinstance(value, Decimal) else value


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def same(expected: Any, actual: Any) -> bool:
    if isinstance(expected, tuple) and isinstance(actual, tuple):
        return len(expected) == len(actual) and all(map(same, expected, actual))
    if is_number(expected) and is_number(actual) and float in (type(expected), type(actual)):
        is_close = math.isclose(expected, actual, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
        return is_close or (math.isnan(expected) and math.isnan(actual))
    return type(expected) is type(actual) and expected == actual


def unmatched(expected: list[Row], actual: list[Row]) -> tuple[list[Row], list[Row]]:
    """The rows that only one side has. Sorting puts a row's match at or near the front."""

    def key(row: Row) -> list[str]:
        return [f"{it + 0.0:.6e}" if is_number(it) else str(it) for it in row]

    missing, extra = [], sorted(actual, key=key)
    for row in sorted(expected, key=key):
        index = next((index for index, other in enumerate(extra) if same(row, other)), None)
        if index is None:
            missing.append(row)
        else:
            del extra[index]
    return missing, extra


def show(rows: list[Row]) -> str:
    def value(it: Any) -> str:
        return repr(it) if isinstance(it, str) else str(it)

    first = " ".join(f"({', '.join(map(value, row))})"[:200] for row in rows[:3])
    return f"{len(rows)} rows {first}"


def difference(expected: list[Row], actual: list[Row], is_ordered: bool) -> str | None:
    if same(tuple(expected), tuple(actual)):
        return None
    missing, extra = unmatched(expected, actual)
    if missing or extra:
        return f"only PostgreSQL: {show(missing)}\n    only Sonde:      {show(extra)}"
    if not is_ordered:
        return None
    at = next(at for at, row in enumerate(expected) if not same(row, actual[at]))
    return f"the order, from row {at}: PostgreSQL {show(expected[at:])}; Sonde {show(actual[at:])}"


@dataclass
class Findings:
    title: str
    groups: dict[str, list[tuple[Case, str]]] = field(default_factory=lambda: defaultdict(list))

    def add(self, group: str, case: Case, detail: str) -> None:
        self.groups[group].append((case, detail))

    def __len__(self) -> int:
        return sum(map(len, self.groups.values()))

    def print(self) -> None:
        for group, found in sorted(self.groups.items(), key=lambda it: -len(it[1])):
            print(f"== {self.title} ({len(found)}): {group}")
            for case, detail in sorted(found, key=lambda it: len(it[0].sql)):
                print(f"  {case.sql}  -- {case.zone}{', binary' * case.is_binary}\n    {detail}")
            print()


class Report:
    def __init__(self) -> None:
        self.disagreements = Findings("DISAGREES")
        self.refusals = Findings("refused")
        self.other_sqlstates = Findings("another SQLSTATE")
        self.cases = 0
        self.answered = 0
        self.with_rows = 0

    def add(self, case: Case, expected: Rows | Failure, actual: Rows | Failure) -> None:
        self.cases += 1
        if isinstance(expected, Rows):
            self.answered += 1
            self.with_rows += bool(expected.rows)
        if isinstance(actual, Failure) and actual.sqlstate is None:
            self.disagreements.add("a broken reply", case, actual.message)
        elif isinstance(expected, Failure):
            self.add_failure(case, expected, actual)
        elif isinstance(actual, Failure):
            kind = re.sub(r"""'[^']*'|"[^"]*"|\d+""", "_", actual.message)[:60]
            self.refusals.add(f"{actual.sqlstate} {kind}", case, actual.message[:400])
        elif detail := difference(expected.rows, actual.rows, case.is_ordered):
            self.disagreements.add(f"rows of {case.family}", case, detail)
        elif expected.names != actual.names:
            detail = f"PostgreSQL {expected.names}, Sonde {actual.names}"
            self.disagreements.add("column names", case, detail)

    def add_failure(self, case: Case, expected: Failure, actual: Rows | Failure) -> None:
        if not case.must_fail_alike:
            if not (expected.sqlstate or "").startswith(DATA_EXCEPTION):
                self.disagreements.add("the grammar made an invalid query", case, str(expected))
        elif isinstance(actual, Rows):
            detail = f"PostgreSQL {expected}; Sonde {show(actual.rows)}"
            self.disagreements.add("rows in place of an error", case, detail)
        elif actual.sqlstate != expected.sqlstate:
            self.other_sqlstates.add(
                f"{actual.sqlstate} for {expected.sqlstate}", case, str(actual)
            )

    def faults(self) -> list[str]:
        checks = {
            "the answers disagree": len(self.disagreements) > 0,
            "too many were refused": len(self.refusals) > self.answered * MAX_REFUSED_SHARE,
            "too few returned rows": self.with_rows < self.cases * MIN_SHARE_WITH_ROWS,
        }
        return [fault for fault, is_found in checks.items() if is_found]

    def print(self) -> None:
        for findings in [self.other_sqlstates, self.refusals, self.disagreements]:
            findings.print()
        print(
            f"Of {self.cases} queries, PostgreSQL answered {self.answered}, {self.with_rows} with"
            f" rows. {len(self.refusals)} were refused, and {len(self.disagreements)} disagree."
        )


def generate(count: int, rng: Random) -> list[Case]:
    grammar = Grammar()

    def case() -> Case:
        family = grammar.generate("family", rng)
        sql = re.sub(" WHERE true(?! AND)| (?= )", "", grammar.generate(family, rng))
        return Case(family, sql, grammar.generate("zone-name", rng), rng.random() < 0.25)

    return [case() for _ in range(count)]


def define_timescale_functions(postgres: Postgres) -> None:
    with postgres.connect_to_write(postgres.database) as connection:
        connection.execute(Path(__file__).with_name("timescale.sql").read_text())


def main(address: str, *given: str) -> int:
    seed = int(os.environ.get("SONDE_TEST_SEED", "1"))
    count = int(os.environ.get("SONDE_TEST_CASES", "1000"))
    zone = os.environ.get("PGTZ", "UTC")
    cases = [Case("given", sql, zone) for sql in given] or generate(count, Random(seed))
    database = f"differential_{seed}"
    report = Report()
    with start_postgres(database) as postgres, open_server(address, database) as tested:
        for table in tables(Random(seed)):
            postgres.load(table)
            table.rows.reverse()
            tested.load(table)
        define_timescale_functions(postgres)
        reference, session = Session(postgres), Session(tested)
        if isinstance(tested, Postgres):
            define_timescale_functions(tested)
            session.connection.execute("SET enable_hashagg = off; SET enable_hashjoin = off")
        try:
            for index, case in enumerate(cases):
                # Until here, the head overlaps the segments.
                if index == count // 2:
                    tested.compact()
                report.add(case, reference.answer(case), session.answer(case))
        except psycopg.Error:
            print(f"No session for query {index}. The one before was: {cases[index - 1].sql}")
            raise
        finally:
            report.print()
    for fault in report.faults():
        print(f"seed {seed}: {fault}", file=sys.stderr)
    return int(bool(report.faults()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
