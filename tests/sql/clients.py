"""PostgreSQL's own clients against Sonde: clients.py ADDRESS [CASE...]

ADDRESS is Sonde's `--postgres`. With "postgres" in its place, the same cases run against a real
PostgreSQL, which shows that they expect the right things. tests/e2e/sql/clients.rs runs it.
"""

import csv
import os
import sys
import threading
import unittest
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import pandas
import psycopg
import psycopg2
import sqlalchemy
from psycopg.pq import TransactionStatus
from sql_servers import PATIENCE_SECONDS, TOOLS, Server, Table, open_server, run

# Summer time begins in Rome an hour later.
START = datetime(2024, 3, 31, tzinfo=UTC)
COLUMNS = {
    "deviceId": "text",
    "timestamp": "timestamp with time zone",
    "n": "bigint",
    "temperature": "double precision",
    "online": "boolean",
    "location.room": "text",
}
EVERY_COLUMN = ", ".join(f'"{name}"' for name in COLUMNS)
ENDLESS = """SELECT count(*) FROM generate_series(1, 100000) a(i), generate_series(1, 100000) b(j),
    generate_series(1, 100000) c(k) WHERE (i + j + k) % 7 = 0"""


def reading(n):
    """WithJdbc.java expects the same."""
    time = START + timedelta(minutes=n, milliseconds=250)
    temperature = None if n % 10 == 9 else 20 + n / 4
    return (f"d{n % 3}", time, n, temperature, n % 2 == 0, ["hall", 'café, "top"'][n % 2])


ROWS = [reading(n) for n in range(300)]
READINGS = Table("readings", COLUMNS, [dict(zip(COLUMNS, row, strict=True)) for row in ROWS])
SENSORS = Table(
    "sensors",
    {"_id": "text", "model": "text"},
    [{"_id": "d0", "model": "A"}, {"_id": "d1", "model": "B"}],
    is_plain=True,
)


class Case(unittest.TestCase):
    server: Server

    def uri(self):
        return f"{self.server.uri}?application_name={self.id().split('.', 1)[1][:60]}"


class Psql(Case):
    def psql(self, script, *flags):
        command = [TOOLS / "bin/psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", *flags]
        environment = {**os.environ, "LC_ALL": "C", "PGCLIENTENCODING": "UTF8"}
        return run([*command, self.uri()], input=script, env=environment, encoding="utf-8")

    def rows(self, script):
        return list(csv.reader(self.psql(script, "--csv", "--tuples-only").splitlines()))

    def test_lists_tables(self):
        tables = [row[:3] for row in self.rows(r"\dt")]
        self.assertEqual(tables, [["public", "readings", "table"], ["public", "sensors", "table"]])
        self.assertEqual([row[1] for row in self.rows(r"\dt sens*")], ["sensors"])

    def test_describes_a_table(self):
        self.assertEqual({row[0]: row[1] for row in self.rows(r"\d readings")}, COLUMNS)
        self.assertIn('Table "public.readings"', self.psql(r"\d readings"))
        self.assertIn("readings", [row[1] for row in self.rows(r"\d")])

    def test_lists_databases(self):
        encodings = {row[0]: row[2] for row in self.rows(r"\l")}
        self.assertEqual(encodings[self.server.database], "UTF8")

    def test_prints_each_type(self):
        rows = self.rows(f"SELECT {EVERY_COLUMN} FROM readings WHERE n IN (8, 9) ORDER BY n")
        expected = [
            ["d2", "2024-03-31 00:08:00.25+00", "8", "22", "t", "hall"],
            ["d0", "2024-03-31 00:09:00.25+00", "9", "", "f", 'café, "top"'],
        ]
        self.assertEqual(rows, expected)

    def test_binds_parameters(self):
        query = 'SELECT count(*), max(n) FROM readings WHERE "deviceId" = $1 AND timestamp < $2'
        rows = self.rows(query + r" AND n > $3 \bind d1 2024-03-31T01:00:00Z 10 \g")
        self.assertEqual(rows, [["16", "58"]])

    def test_copies_to_csv(self):
        query = 'SELECT n, temperature, "location.room" FROM readings WHERE n IN (8, 9) ORDER BY n'
        text = self.psql(rf"\copy ({query}) to stdout csv header")
        self.assertEqual(text, 'n,temperature,location.room\n8,22,hall\n9,,"café, ""top"""\n')

    def test_runs_several_statements_in_one_message(self):
        script = r"SET TIME ZONE 'Asia/Kolkata' \; SELECT 1 \; SELECT min(timestamp) FROM readings;"
        self.assertEqual(self.rows(script), [["1"], ["2024-03-31 05:30:00.25+05:30"]])


class Psycopg(Case):
    def setUp(self):
        self.connection = psycopg.connect(self.uri(), autocommit=True)
        self.addCleanup(self.connection.close)

    def rows(self, query, *parameters, **options):
        return self.connection.execute(query, parameters or None, **options).fetchall()

    def refused(self, sqlstate, query):
        with self.assertRaises(psycopg.Error, msg=query) as caught:
            self.connection.execute(query)
        self.assertEqual(caught.exception.sqlstate, sqlstate, f"{query}: {caught.exception}")

    def test_lists_tables_and_columns(self):
        tables = """SELECT table_name FROM information_schema.tables
            WHERE table_schema = %s AND table_type = 'BASE TABLE' ORDER BY 1"""
        self.assertEqual(self.rows(tables, "public"), [("readings",), ("sensors",)])
        columns = "SELECT column_name, data_type FROM information_schema.columns"
        self.assertEqual(dict(self.rows(columns + " WHERE table_name = %s", "readings")), COLUMNS)

    def test_answers_subqueries_of_the_catalogs(self):
        # The condition by which Grafana's query builder lists a table's columns.
        in_search_path = """quote_ident(table_schema) IN (
            SELECT CASE WHEN trim(s[i]) = '"$user"' THEN user ELSE trim(s[i]) END
            FROM generate_series(
                array_lower(string_to_array(current_setting('search_path'),','),1),
                array_upper(string_to_array(current_setting('search_path'),','),1)) as i,
            string_to_array(current_setting('search_path'),',') s)"""
        listed = f"""SELECT count(*) FROM information_schema.columns
            WHERE quote_ident(table_name) = 'sensors' AND {in_search_path}"""
        counted = """SELECT (SELECT count(*) FROM information_schema.columns c
            WHERE c.table_name = t.table_name)
            FROM information_schema.tables t WHERE table_name = 'sensors'"""
        for query in [listed, counted]:
            self.assertEqual(self.connection.execute(query).fetchall(), [(2,)])

    def test_takes_an_open_end_and_an_escape_character(self):
        query = "SELECT count(*), 'a_b' LIKE 'a/_%%' ESCAPE '/' FROM readings WHERE timestamp < %s"
        end = datetime.max.replace(tzinfo=UTC)
        self.assertEqual(self.connection.execute(query, [end]).fetchall(), [(300, True)])

    def test_reads_text_and_binary(self):
        computed = """SELECT max(timestamp) - min(timestamp), min(timestamp)::date,
            min(timestamp) AT TIME ZONE 'Europe/Rome', round(avg(n)::numeric, 2), count(*)::int,
            max(temperature)::real, NULL FROM readings"""
        local = datetime.fromisoformat("2024-03-31 01:00:00.250")
        expected = (timedelta(minutes=299), START.date(), local, Decimal("149.5"), 300, 94.5, None)
        for binary in [False, True]:
            with self.subTest(binary=binary):
                query = f"SELECT {EVERY_COLUMN} FROM readings ORDER BY n"
                cursor = self.connection.execute(query, binary=binary)
                self.assertEqual((cursor.fetchall(), cursor.rowcount), (ROWS, 300))
                described = [(it.name, it.type_code) for it in cursor.description]
                oids = [psycopg.postgres.types[kind].oid for kind in COLUMNS.values()]
                self.assertEqual(described, list(zip(COLUMNS, oids, strict=True)))
                self.assertEqual(self.rows(computed, binary=binary), [expected])

    def test_takes_parameters_of_each_type(self):
        cases = [
            ('"deviceId" = {}', "d1", 100),
            ('"location.room" = {}', 'café, "top"', 150),
            ('"deviceId" = {}', "d1' OR 'a' = 'a", 0),
            ("n < {}", 7, 7),
            ("n * 1000 < {}", 70_000, 70),
            ("n < {}", 2**40, 300),
            ("n < {}", 6.5, 7),
            ("temperature < {}", 21.25, 5),
            ("temperature < {}", Decimal("21.25"), 5),
            ("online = {}", True, 150),
            ("timestamp < {}", ROWS[5][1], 5),
            ("timestamp < {}", ROWS[5][1] + timedelta(microseconds=1), 6),
            ("timestamp < {}", ROWS[90][1].astimezone(ZoneInfo("Europe/Rome")), 90),
            ("timestamp < {}", ROWS[5][1].replace(tzinfo=None), 5),
            ("timestamp >= {}", date(2024, 3, 31), 300),
            ("timestamp < timestamptz '2024-03-31 00:00Z' + {}", timedelta(hours=1), 60),
            ("n = ANY({})", [1, 2, 1000], 2),
            ("n = {}", None, 0),
        ]
        for condition, value, count in cases:
            for placeholder in ["%t", "%b"]:
                query = "SELECT count(*) FROM readings WHERE " + condition.format(placeholder)
                with self.subTest(query=query, value=value):
                    self.assertEqual(self.rows(query, value), [(count,)])

    def test_infers_the_types_of_strings(self):
        query = """SELECT n FROM readings WHERE timestamp > %s AND n > %s AND "deviceId" = ANY(%s)
            ORDER BY n LIMIT %s"""
        rows = self.rows(query, "2024-03-31 00:05Z", "2", ["d0", "d1"], 3)
        self.assertEqual(rows, [(6,), (7,), (9,)])

    def test_reuses_a_prepared_statement(self):
        query = f"SELECT {EVERY_COLUMN} FROM readings WHERE n = %s"
        for n in range(8):
            self.assertEqual(self.rows(query, n, prepare=True), [ROWS[n]])

    def test_fetches_from_a_named_cursor(self):
        self.connection.autocommit = False
        with self.connection.cursor("pages") as cursor:
            cursor.execute(f"SELECT {EVERY_COLUMN} FROM readings WHERE n >= %s ORDER BY n", [10])
            self.assertEqual(cursor.fetchone(), ROWS[10])
            self.assertEqual(self.rows("SELECT count(*) FROM sensors"), [(2,)])
            self.assertEqual(cursor.fetchmany(100), ROWS[11:111])
            self.assertEqual(cursor.fetchall(), ROWS[111:])
            self.assertIsNone(cursor.fetchone())
        self.refused("34000", "FETCH 1 FROM pages")

    def test_rolls_back_after_an_error(self):
        self.connection.autocommit = False
        info = self.connection.info
        self.assertEqual(self.rows("SELECT n FROM readings WHERE n = %s", 1, prepare=True), [(1,)])
        self.assertEqual(info.transaction_status, TransactionStatus.INTRANS)
        self.refused("42P01", "SELECT * FROM nowhere")
        self.assertEqual(info.transaction_status, TransactionStatus.INERROR)
        self.refused("25P02", "SELECT 1")
        self.connection.rollback()
        self.assertEqual(self.rows("SELECT count(*) FROM readings"), [(300,)])
        self.connection.commit()
        self.assertEqual(info.transaction_status, TransactionStatus.IDLE)

    def test_cancels_a_query(self):
        ended = threading.Event()

        # A request that comes before the query does nothing.
        def cancel_until_it_ends():
            while not ended.wait(0.5):
                self.connection.cancel()

        self.connection.execute(f"SET statement_timeout = {PATIENCE_SECONDS * 1000}")
        canceller = threading.Thread(target=cancel_until_it_ends)
        canceller.start()
        try:
            with self.assertRaises(psycopg.errors.QueryCanceled) as caught:
                self.connection.execute(ENDLESS)
        finally:
            ended.set()
            canceller.join()
        self.assertNotIn("timeout", str(caught.exception))
        self.assertEqual(self.rows("SELECT count(*) FROM readings"), [(300,)])

    def test_sets_the_time_zone(self):
        self.connection.execute("SET TIME ZONE 'Europe/Rome'")
        self.assertEqual(self.connection.info.parameter_status("TimeZone"), "Europe/Rome")
        self.assertEqual(self.rows("SHOW TIME ZONE"), [("Europe/Rome",)])
        query = """SELECT timestamp, date_trunc('day', timestamp) FROM readings
            WHERE timestamp BETWEEN '2024-03-31 01:59' AND '2024-03-31 03:01' ORDER BY n"""
        expected = [
            ["2024-03-31T01:59:00.250000+01:00", "2024-03-31T00:00:00+01:00"],
            ["2024-03-31T03:00:00.250000+02:00", "2024-03-31T00:00:00+01:00"],
        ]
        for binary in [False, True]:
            rows = self.rows(query, binary=binary)
            self.assertEqual([[time.isoformat() for time in row] for row in rows], expected)
        self.refused("22023", "SET TIME ZONE 'Europe/Nowhere'")
        with psycopg.connect(self.uri()) as other:
            self.assertEqual(other.execute("SHOW TIME ZONE").fetchall(), [("UTC",)])

    def test_copies_to_stdout(self):
        statement = f"COPY (SELECT {EVERY_COLUMN} FROM readings ORDER BY n) TO STDOUT"
        with self.connection.cursor().copy(statement) as copy:
            copy.set_types(list(COLUMNS.values()))
            self.assertEqual(list(copy.rows()), ROWS)

    def test_refuses_writes(self):
        for statement in [
            "INSERT INTO sensors (_id) VALUES ('d9')",
            "UPDATE readings SET n = 0",
            "DELETE FROM readings",
            "TRUNCATE readings",
            "DROP TABLE readings",
            "CREATE TABLE other (n bigint)",
            "CREATE TABLE other AS SELECT * FROM readings",
            "SELECT * INTO other FROM readings",
            "WITH gone AS (DELETE FROM readings RETURNING n) SELECT * FROM gone",
        ]:
            with self.subTest(statement):
                self.refused("25006", statement)
        self.assertEqual(self.rows("SELECT count(*), max(n) FROM readings"), [(300, 299)])

    def test_gives_sqlstates(self):
        for sqlstate, query in [
            ("42P01", "SELECT * FROM nowhere"),
            ("42703", "SELECT nothing FROM readings"),
            ("42601", "SELECT FROM WHERE"),
            ("42883", "SELECT no_such_function(n) FROM readings"),
            ("22012", "SELECT 1 / n FROM readings"),
        ]:
            with self.subTest(query):
                self.refused(sqlstate, query)


class Psycopg2(Case):
    def setUp(self):
        self.connection = psycopg2.connect(self.uri())
        self.addCleanup(self.connection.close)

    def rows(self, query, *parameters):
        with self.connection.cursor() as cursor:
            cursor.execute(query, parameters)
            return cursor.fetchall()

    def test_lists_tables(self):
        query = "SELECT tablename FROM pg_catalog.pg_tables WHERE schemaname = %s ORDER BY 1"
        self.assertEqual(self.rows(query, "public"), [("readings",), ("sensors",)])

    def test_takes_parameters(self):
        query = f"""SELECT {EVERY_COLUMN} FROM readings WHERE "deviceId" IN %s AND n = ANY(%s)
            AND timestamp >= %s - %s AND temperature > %s AND online = %s ORDER BY n"""
        since = (ROWS[10][1], timedelta(minutes=7))
        rows = self.rows(query, ("d0", "d1"), list(range(11)), *since, -0.5, True)
        self.assertEqual(rows, [ROWS[4], ROWS[6], ROWS[10]])

    def test_fetches_from_a_named_cursor(self):
        self.connection.set_session(readonly=True)
        with self.connection.cursor("pages") as cursor:
            cursor.itersize = 120
            cursor.execute(f"SELECT {EVERY_COLUMN} FROM readings ORDER BY n")
            self.assertEqual(list(cursor), ROWS)
        self.connection.commit()


class Pandas(Case):
    driver = "psycopg"

    def setUp(self):
        uri = self.uri().replace("postgresql:", f"postgresql+{self.driver}:")
        self.engine = sqlalchemy.create_engine(uri)
        self.addCleanup(self.engine.dispose)

    def test_lists_tables_and_columns(self):
        inspector = sqlalchemy.inspect(self.engine)
        self.assertEqual(sorted(inspector.get_table_names()), ["readings", "sensors"])
        self.assertFalse(inspector.has_table("nowhere"))
        columns = inspector.get_columns("readings")
        kinds = {it["name"]: it["type"].compile(self.engine.dialect).lower() for it in columns}
        self.assertEqual(kinds, COLUMNS)

    def test_lists_schemas(self):
        self.assertIn("public", sqlalchemy.inspect(self.engine).get_schema_names())

    def test_reads_a_query(self):
        query = sqlalchemy.text("""SELECT model, count(*) AS readings, max(temperature) AS peak
            FROM readings JOIN sensors ON sensors._id = "deviceId"
            WHERE timestamp < :until AND n >= :least GROUP BY 1 ORDER BY 1""")
        frame = pandas.read_sql(query, self.engine, params={"until": ROWS[60][1], "least": 3})
        expected = {"model": ["A", "B"], "readings": [19, 19], "peak": [34.25, 34.5]}
        self.assertEqual(frame.to_dict("list"), expected)

    def test_reads_a_table(self):
        frame = pandas.read_sql_table("readings", self.engine).sort_values("n", ignore_index=True)
        expected = pandas.DataFrame(ROWS, columns=list(COLUMNS))
        pandas.testing.assert_frame_equal(frame, expected, check_like=True, check_column_type=False)


class PandasOnPsycopg2(Pandas):
    driver = "psycopg2"


class Jdbc(Case):
    def test_lists_tables_and_runs_queries(self):
        java = [TOOLS / "bin/java", "-XX:TieredStopAtLevel=1", "-Duser.timezone=Europe/Rome"]
        java += ["--class-path", TOOLS / "jdbc-driver/*", Path(__file__).with_name("WithJdbc.java")]
        url = f"jdbc:postgresql://{self.server.address}/{self.server.database}"
        run([*java, url], env={**os.environ, "PGPASSWORD": self.server.password})


def main(address, *cases):
    with open_server(address, "clients") as Case.server:
        Case.server.load(READINGS)
        Case.server.load(SENSORS)
        unittest.main(argv=["clients.py", *cases])


if __name__ == "__main__":
    main(*sys.argv[1:])
