//! Columns, summaries, `resample`, jobs and expiry, through `sonde sql` and HTTP.

use arrow::datatypes::{DataType, TimeUnit};
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::{Value, json};

use crate::process::{Sonde, assert_refused, success, until};
use crate::web;

const MIDNIGHT: i64 = 1_711_756_800_000;
const MINUTE: i64 = 60_000;

/// Three meters for two days, each minute. `t` is the minute of the hour, and `kwh` rises by 1.
fn meters(flags: &[&str]) -> Sonde {
    let sonde = Sonde::start(flags);
    let reading = |n: i64| {
        let (device, minute) = (["a", "b", "c"][n as usize % 3], n / 3);
        let site = if device == "c" { "south" } else { "north" };
        let mut reading = json!({"deviceId": device, "timestamp": MIDNIGHT + minute * MINUTE, "site": site, "kwh": minute});
        if device != "c" {
            reading["t"] = json!((minute % 60) as f64);
        }
        format!("{reading}\n")
    };
    success(sonde.import("p.readings", &String::from_iter((0..3 * 2880).map(reading)), &[]));
    let models = "{\"_id\": \"a\", \"model\": \"x\"}\n{\"_id\": \"b\", \"model\": \"x\"}\n";
    success(sonde.import("p.sensors", models, &["--plain"]));
    sonde
}

fn rows(sonde: &Sonde, sql: &str) -> Value {
    let values = |row: Value| Value::from_iter(row.as_object().unwrap().values().cloned());
    sonde.json(&["sql", "p", sql]).into_iter().map(values).collect()
}

#[test]
fn aggregates_are_answered_from_summaries_on_any_number_of_shards() {
    let cases = [
        (
            "SELECT count(*), count(t), sum(kwh), max(t) FROM readings",
            json!([[8640, 5760, 12_437_280, 59.0]]),
        ),
        ("SELECT sum(t), count(t) FROM readings WHERE deviceId = 'c'", json!([[null, 0]])),
        ("SELECT count(*), min(t) FROM readings WHERE deviceId = 'none'", json!([[0, null]])),
        (
            "SELECT date_trunc('day', timestamp, 'Europe/Rome')::text, count(*) FROM readings GROUP BY 1 ORDER BY 1",
            json!([
                ["2024-03-29 23:00:00+00", 23 * 180],
                ["2024-03-30 23:00:00+00", 23 * 180],
                ["2024-03-31 22:00:00+00", 2 * 180]
            ]),
        ),
        (
            "SELECT floor(extract(epoch from timestamp)/1800)*1800 AS time, avg(t) FROM readings \
             WHERE timestamp BETWEEN '2024-03-30T00:00:00Z' AND '2024-03-30T00:59:59.999Z' GROUP BY 1 ORDER BY 1",
            json!([[1_711_756_800.0, 14.5], [1_711_758_600.0, 44.5]]),
        ),
        (
            "SELECT first(kwh, timestamp), last(kwh, timestamp) FROM readings WHERE deviceId = 'a' \
             GROUP BY time_bucket('1 day', timestamp) ORDER BY 1",
            json!([[0, 1439], [1440, 2879]]),
        ),
        (
            "SELECT upper(site), avg(t) FROM readings GROUP BY 1 ORDER BY 1",
            json!([["NORTH", 29.5], ["SOUTH", null]]),
        ),
        (
            "SELECT model, avg(t), count(*) FROM readings JOIN sensors ON _id = deviceId GROUP BY 1",
            json!([["x", 29.5, 5760]]),
        ),
        (
            "SELECT sum(count), max(kwh.last) FROM readings.buckets WHERE bucketStart < '2024-03-30 00:10'",
            json!([[30, 9]]),
        ),
    ];
    for shards in ["1", "3"] {
        let sonde = meters(&["--shards", shards]);
        for _ in ["fresh", "compacted"] {
            for (sql, expected) in &cases {
                assert_eq!(rows(&sonde, sql), *expected, "{sql}");
                let plan = sonde.json(&["sql", "p", sql, "--explain"]).remove(0);
                assert_eq!(plan["readingsRead"], 0, "{sql}: {plan}");
            }
            sonde.ok(&["compact"]);
        }
        let raw =
            sonde.json(&["sql", "p", "SELECT t FROM readings WHERE deviceId = 'a'", "--explain"]);
        assert_eq!(
            (&raw[0]["readingsRead"], &raw[0]["rowsReturned"]),
            (&json!(2880), &json!(2880))
        );
    }
}

#[test]
fn a_field_of_several_types_is_one_column_that_shows_every_value() {
    let mut sonde = Sonde::start(&["--shards", "2"]);
    let readings = [
        json!({"deviceId": 7, "timestamp": MIDNIGHT, "n": 1, "v": 1, "tags": {"room": "x"}, "a.b": 1}),
        json!({"deviceId": "z", "timestamp": MIDNIGHT + 1, "n": 2.5, "v": "ERR", "tags": [1], "Up": true}),
    ];
    success(sonde.import("p.readings", &format!("{}\n{}\n", readings[0], readings[1]), &[]));
    let types = "SELECT column_name, data_type FROM information_schema.columns \
                 WHERE table_name = 'readings' AND data_type <> 'text' ORDER BY 1";
    let all =
        r#"SELECT deviceid, n, v, tags, tags.room, "a.b", up FROM Readings ORDER BY timestamp"#;
    for _ in ["written", "restarted"] {
        assert_eq!(
            rows(&sonde, types),
            json!([
                ["Up", "boolean"],
                ["a.b", "bigint"],
                ["n", "double precision"],
                ["timestamp", "timestamp with time zone"]
            ])
        );
        assert_eq!(
            rows(&sonde, all),
            json!([
                ["7", 1.0, "1", null, "x", 1, null],
                ["z", 2.5, "ERR", "[1]", null, null, true]
            ])
        );
        sonde.stop("TERM");
        sonde.restart();
    }
    assert_eq!(rows(&sonde, "SELECT v FROM readings WHERE deviceId = '7'"), json!([["1"]]));
    assert_refused(
        &sonde.run(&["sql", "p", "SELECT avg(v) FROM readings"]),
        &["both numbers and text", "42883"],
    );
    assert_eq!(
        rows(
            &sonde,
            "SELECT avg(v::float8) FILTER (WHERE v ~ '^-?[0-9.]+(e[-+][0-9]+)?$') FROM readings"
        ),
        json!([[1.0]])
    );

    sonde.ok(&[
        "update",
        "p.readings",
        "--filter",
        r#"{"deviceId": "z"}"#,
        "--update",
        r#"{"$set": {"later": 3}}"#,
    ]);
    assert_eq!(rows(&sonde, "SELECT sum(later) FROM readings"), json!([[3]]));
}

#[test]
fn resample_the_as_of_join_and_jobs_are_written_in_sql() {
    let sonde = meters(&["--shards", "3"]);
    let resampled = "SELECT deviceId, used, mean, extract(epoch FROM low) FROM resample(readings, '1 hour', \
                     '2024-03-30 01:00', '2024-03-30 02:00', used => increase(kwh), \
                     mean => time_weighted_avg(t), low => time_in(t < 10, true), filter => site = 'north') ORDER BY 1";
    assert_eq!(
        rows(&sonde, resampled),
        json!([["a", 60.0, 29.5, 600.0], ["b", 60.0, 29.5, 600.0]])
    );

    let tariff = |minute: i64, price| json!({"since": {"$date": {"$numberLong": (MIDNIGHT + minute * MINUTE).to_string()}}, "price": price});
    success(sonde.import(
        "p.tariffs",
        &format!("{}\n{}\n", tariff(10, 2), tariff(20, 3)),
        &["--plain"],
    ));
    let priced = "SELECT price, count(*) FROM readings r LEFT JOIN LATERAL (SELECT price FROM tariffs \
                  WHERE since <= r.timestamp ORDER BY since DESC LIMIT 1) t ON true WHERE deviceId = 'a' GROUP BY 1 ORDER BY 1";
    assert_eq!(rows(&sonde, priced), json!([[2, 10], [3, 2860], [null, 10]]));
    let plan = sonde.json(&["sql", "p", priced, "--explain"]).remove(0);
    assert!(plan["subqueries"].as_i64().unwrap() <= 3, "{plan}");

    let job = [
        "job",
        "create",
        "daily",
        "--from",
        "p.readings",
        "--into",
        "p.daily",
        "--window",
        "1d",
        "--sql",
    ];
    let create = |sql| sonde.run(&[&job[..], &[sql]].concat());
    assert_refused(&create("SELECT md5(site) FROM readings"), &["one pipeline"]);
    assert_refused(&create("SELECT t FROM readings WHERE timestamp < now()"), &["present time"]);
    assert_refused(&create("SELECT model FROM sensors"), &["p.sensors", "p.readings"]);
    success(create(
        "SELECT site AS _id, max(kwh) - min(kwh) AS used, sum(t) AS t FROM readings GROUP BY 1",
    ));
    sonde.ok(&["job", "run", "daily"]);
    assert_eq!(
        rows(
            &sonde,
            r#"SELECT "_id.key", used, t FROM daily WHERE "_id.window" = '2024-03-31' ORDER BY 1"#
        ),
        json!([["north", 1439, 84_960.0], ["south", 1439, null]])
    );
}

#[test]
fn expired_readings_count_or_fail_the_statement() {
    let sonde = meters(&[]);
    sonde.ok(&["collection", "set", "p.readings", "--keep-raw", "1d"]);
    until("the readings to expire", || {
        (rows(&sonde, "SELECT t FROM readings LIMIT 1") == json!([])).then_some(())
    });
    assert_eq!(rows(&sonde, "SELECT count(*), avg(t) FROM readings"), json!([[8640, 29.5]]));
    // DataFusion would aggregate this one from raw readings.
    let raw = "SELECT count(*) FROM readings WHERE md5(site) <> ''";
    assert_refused(&sonde.run(&["sql", "p", raw]), &["expired", "--ignore-expired", "72000"]);
    assert_eq!(sonde.json(&["sql", "p", raw, "--ignore-expired"]), [json!({"count": 0})]);
}

#[test]
fn http_gives_csv_by_address_and_json_by_post() {
    let sonde = meters(&["--http", "127.0.0.1:0", "--slow-query", "1ms"]);
    let http = sonde.http_address();
    let get = |sql: &str, rest: &str| {
        let sql = String::from_iter(form_urlencoded::byte_serialize(sql.as_bytes()));
        web::get(&http, &format!("/v1/sql/p?q={sql}{rest}"))
    };
    let sheet = get(
        "SELECT $1 AS text, count(*), count(t) FROM readings WHERE site = $2",
        "&param=%3D1&param=south",
    );
    assert_eq!(sheet.body, "text,count,count_\n'=1,2880,0\n");
    assert_eq!(get("SELECT site, t FROM readings WHERE t > 99", "").body, "site,t\n");
    let days = "SELECT min(timestamp)::date AS first, max(timestamp)::date AS last FROM readings";
    let posted = web::post(&http, "/v1/sql/p?timezone=America/New_York", days);
    assert_eq!(posted.json(), json!([{"first": "2024-03-29", "last": "2024-03-31"}]));
    assert_eq!(get("SELECT 1 FROM nowhere", "").status, 404);
    let endless = get("SELECT count(*) FROM generate_series(1, 1000000000000)", "&timeout=200ms");
    assert!(endless.status == 504 && endless.body.contains("57014"), "{endless:?}");
    assert!(sonde.log().contains("generate_series(1, 1000000000000)"), "{}", sonde.log());
}

#[test]
fn writes_files_and_statements_past_a_limit_are_refused() {
    let sonde = meters(&["--memory", "64MiB"]);
    let chain = |link: &str, links: usize| format!("SELECT 1{}", link.repeat(links));
    let refused = [
        ("DELETE FROM readings".into(), "cannot execute DELETE"),
        (
            "WITH d AS (DELETE FROM readings RETURNING t) SELECT * FROM d".into(),
            "cannot execute DELETE",
        ),
        ("SELECT * INTO other FROM readings".into(), "SELECT INTO"),
        ("CREATE EXTERNAL TABLE x STORED AS CSV LOCATION 'log'".into(), "cannot execute CREATE"),
        ("COPY readings TO 'out.csv'".into(), "to a file"),
        ("SELECT * FROM 'log'".into(), "does not exist"),
        ("SELECT * FROM read_csv('log')".into(), "read_csv"),
        ("SELECT pg_read_file('log')".into(), "pg_read_file"),
        ("SELECT repeat('x', 2000000000)".into(), "too large"),
        (chain("+1", 1500), "in a chain"),
        (chain("+1", 30_000), "words and operators"),
        (format!("SELECT {}1{}", "(".repeat(500), ")".repeat(500)), "nested too deeply"),
        ("SELECT replace(repeat('a', 9000), 'a', 'bbb')".into(), "too large"),
        ("SELECT * FROM readings TABLESAMPLE BERNOULLI (1)".into(), "TABLESAMPLE"),
        ("SELECT max(n + c) FROM (SELECT n, count(*) OVER () c FROM generate_series(1, 100000000) n) w".into(), "--memory"),
        ("SELECT array_agg(n) FROM generate_series(1, 100000000) n".into(), "--memory"),
    ];
    for (sql, cause) in refused {
        assert_refused(&sonde.run(&["sql", "p", &sql]), &[cause]);
    }
    assert_eq!(rows(&sonde, &chain("+1", 100)), json!([[101]]));
    // This sort takes more than the queries' share, and spills.
    let sorted = "SELECT n FROM generate_series(1, 400000) n ORDER BY md5(n::text) OFFSET 399999";
    assert_eq!(rows(&sonde, sorted).as_array().unwrap().len(), 1);
    assert_eq!(sonde.count("p.readings"), 8640);
}

#[test]
fn a_join_ends_with_its_timeout() {
    let sonde = Sonde::start(&[]);
    let pairs =
        "SELECT count(*) FROM generate_series(1, 200000) a(x), generate_series(1, 100000000) b(y)";
    // More of them than there are threads, so the last query needs them to have ended.
    let threads = std::thread::available_parallelism().unwrap().get().max(8);
    for sql in [pairs.to_owned(), format!("{pairs} WHERE x + y < 0")] {
        for _ in 0..=threads {
            assert_refused(&sonde.run(&["sql", "p", &sql, "--timeout", "300ms"]), &["57014"]);
        }
    }
    assert_eq!(
        sonde.json(&["sql", "p", "SELECT 1 AS one", "--timeout", "2m"]),
        [json!({"one": 1})]
    );
}

#[test]
fn a_job_stores_what_its_query_gives_or_fails() {
    let sonde = meters(&[]);
    let job = "job create daily --from p.readings --into p.daily --window 1d --timezone America/New_York --sql";
    let create = |sql| sonde.run(&Vec::from_iter(job.split(' ').chain([sql])));
    assert_refused(
        &create("SELECT site, max(timestamp)::timestamp FROM readings GROUP BY 1"),
        &["without a zone"],
    );
    success(create(
        "SELECT site AS _id, max(timestamp)::date AS day, max(timestamp) - min(timestamp) AS span, \
         count(*) FILTER (WHERE t > 58) AS high FROM readings GROUP BY 1",
    ));
    sonde.ok(&["job", "run", "daily"]);
    let first = r#"SELECT day, span, high FROM daily WHERE "_id.key" = 'north' ORDER BY 1 LIMIT 1"#;
    assert_eq!(rows(&sonde, first), json!([["2024-03-29", 239.0 * 60.0, 8]]));

    let error = json!({"deviceId": "a", "timestamp": MIDNIGHT + 1, "site": "north", "t": "ERR"});
    success(sonde.import("p.readings", &format!("{error}\n"), &[]));
    assert_refused(&sonde.run(&["job", "run", "daily"]), &["string"]);
    assert_eq!(rows(&sonde, first)[0][2], 8);
}

#[test]
fn parquet_has_the_querys_types_whatever_its_rows_hold() {
    let sonde = meters(&[]);
    let types = |rest: &str| {
        let sql = format!(
            "SELECT kwh, t, timestamp::date AS day, timestamp::timestamp AS local FROM readings {rest}"
        );
        let output = sonde.run(&["sql", "p", &sql, "--format", "parquet"]);
        let file = ParquetRecordBatchReaderBuilder::try_new(Bytes::from(output.stdout)).unwrap();
        Vec::from_iter(file.schema().fields().iter().map(|it| it.data_type().clone()))
    };
    let local = DataType::Timestamp(TimeUnit::Microsecond, None);
    for rest in ["LIMIT 3", "WHERE deviceId = 'c'", "WHERE t > 99"] {
        assert_eq!(
            types(rest),
            [DataType::Int64, DataType::Float64, DataType::Date32, local.clone()]
        );
    }
}
