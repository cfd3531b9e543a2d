import java.math.BigDecimal;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Timestamp;
import java.sql.Types;
import java.time.OffsetDateTime;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/** The JDBC driver against the URL that is given. clients.py loads the tables and runs it. */
public class WithJdbc {
    static final OffsetDateTime START = OffsetDateTime.parse("2024-03-31T00:00:00.250Z");

    public static void main(String[] arguments) throws SQLException {
        var password = System.getenv("PGPASSWORD");
        try (var connection = DriverManager.getConnection(arguments[0], "analyst", password)) {
            expect(true, connection.isValid(0));
            expect("public", connection.getSchema());
            listTablesAndColumns(connection);
            reuseAPreparedStatement(connection);
            useTheClientsTimeZone(connection);
            connection.setAutoCommit(false);
            fetchInPages(connection);
            rollBackAfterAnError(connection);
        }
    }

    static void listTablesAndColumns(Connection connection) throws SQLException {
        var metadata = connection.getMetaData();
        expect("PostgreSQL", metadata.getDatabaseProductName());
        var tables = metadata.getTables(null, "public", "%", new String[] {"TABLE"});
        expect(List.of("readings", "sensors"), column(tables, "TABLE_NAME"));

        var types = new HashMap<String, Integer>();
        try (var columns = metadata.getColumns(null, "public", "readings", "%")) {
            while (columns.next()) {
                types.put(columns.getString("COLUMN_NAME"), columns.getInt("DATA_TYPE"));
            }
        }
        var expected = Map.of("deviceId", Types.VARCHAR, "timestamp", Types.TIMESTAMP, "n", Types.BIGINT,
                "temperature", Types.DOUBLE, "online", Types.BIT, "location.room", Types.VARCHAR);
        expect(expected, types);
    }

    /** At the fifth run, the driver names the statement. After that it asks for binary values. */
    static void reuseAPreparedStatement(Connection connection) throws SQLException {
        var query = """
                SELECT "deviceId", timestamp, n, temperature, online FROM readings
                WHERE "deviceId" = ? AND timestamp >= ? AND timestamp <= ? AND n >= ? AND n < ?
                  AND online = ? AND coalesce(temperature, 1) > ? AND n + 1 > ?""";
        try (var statement = connection.prepareStatement(query)) {
            for (int n = 0; n < 12; n++) {
                var time = START.plusMinutes(n);
                statement.setString(1, "d" + n % 3);
                statement.setObject(2, time);
                statement.setTimestamp(3, Timestamp.from(time.toInstant()));
                statement.setInt(4, n);
                statement.setLong(5, 1L << 40);
                statement.setBoolean(6, n % 2 == 0);
                statement.setDouble(7, 0.5);
                statement.setBigDecimal(8, new BigDecimal("0.25"));
                try (var rows = statement.executeQuery()) {
                    expect(true, rows.next());
                    expect("d" + n % 3, rows.getString("deviceId"));
                    expect(time, rows.getObject("timestamp", OffsetDateTime.class));
                    expect((long) n, rows.getObject("n"));
                    expect(n == 9 ? null : 20 + n / 4.0, rows.getObject("temperature"));
                    expect(n % 2 == 0, rows.getObject("online"));
                    expect("timestamptz", rows.getMetaData().getColumnTypeName(2));
                    expect(false, rows.next());
                }
            }
        }
    }

    /** The driver sends the JVM's zone, Rome's, as it connects. */
    static void useTheClientsTimeZone(Connection connection) throws SQLException {
        var query = "SELECT date_trunc('day', min(timestamp)) FROM readings";
        try (var statement = connection.createStatement(); var rows = statement.executeQuery(query)) {
            expect(true, rows.next());
            expect(OffsetDateTime.parse("2024-03-30T23:00:00Z"), rows.getObject(1, OffsetDateTime.class));
        }
    }

    static void fetchInPages(Connection connection) throws SQLException {
        try (var statement = connection.prepareStatement("SELECT n FROM readings WHERE n >= ? ORDER BY n")) {
            statement.setFetchSize(70);
            statement.setInt(1, 20);
            var expected = new ArrayList<Object>();
            for (long n = 20; n < 300; n++) {
                expected.add(n);
            }
            expect(expected, column(statement.executeQuery(), "n"));
        }
        connection.commit();
    }

    static void rollBackAfterAnError(Connection connection) throws SQLException {
        try (var statement = connection.createStatement()) {
            try {
                statement.executeUpdate("DELETE FROM readings");
                throw new AssertionError("a write succeeded");
            } catch (SQLException refusal) {
                expect("25006", refusal.getSQLState());
            }
            connection.rollback();
            expect(List.of(300L), column(statement.executeQuery("SELECT count(*) FROM readings"), "count"));
        }
    }

    static List<Object> column(ResultSet rows, String name) throws SQLException {
        try (rows) {
            var values = new ArrayList<Object>();
            while (rows.next()) {
                values.add(rows.getObject(name));
            }
            return values;
        }
    }

    static void expect(Object expected, Object actual) {
        if (!Objects.equals(expected, actual)) {
            throw new AssertionError("expected " + expected + ", got " + actual);
        }
    }
}
