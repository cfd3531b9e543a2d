//! What each RPC, route and command needs. Whatever has no row is for the cluster's admins alone.

use self::Rule::{Cluster, Database, Open, User};
use super::Right::{self, Admin, Read, Write};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Anyone, with or without credentials.
    Open,
    /// Any user. What it lists is cut down to what that user may read.
    User,
    /// That right on the database that the request names. The operation checks which one that is.
    Database(Right),
    /// That right on `*`.
    Cluster(Right),
}

type Table = &'static [(Rule, &'static [&'static str])];

const UNLISTED: Rule = Cluster(Admin);

const RPCS: Table = &[
    (Open, &["grpc.health.v1.Health/Check", "grpc.health.v1.Health/Watch"]),
    (
        User,
        &[
            "grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
            "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
            "sonde.v1.Admin/ListAlerts",
            "sonde.v1.Admin/ListCollections",
            "sonde.v1.Admin/ListJobs",
            "sonde.v1.Admin/ListSources",
            "sonde.v1.Admin/SetPassword",
        ],
    ),
    (
        Database(Read),
        &[
            "sonde.v1.Admin/CapDeadLetters",
            "sonde.v1.Admin/GetCollection",
            "sonde.v1.Admin/ListChunks",
            "sonde.v1.Query/Aggregate",
            "sonde.v1.Query/Explain",
            "sonde.v1.Query/ExplainSql",
            "sonde.v1.Query/Export",
            "sonde.v1.Query/Sql",
        ],
    ),
    (
        Database(Write),
        &[
            "sonde.v1.Admin/CreateCollection",
            "sonde.v1.Admin/ReplayDeadLetters",
            "sonde.v1.Ingest/Delete",
            "sonde.v1.Ingest/Import",
            "sonde.v1.Ingest/Update",
            "sonde.v1.Ingest/Write",
            "sonde.v1.Ingest/WriteBatch",
            "sonde.v1.Ingest/WriteStream",
        ],
    ),
    (
        Database(Admin),
        &[
            "sonde.v1.Admin/AcceptLoss",
            "sonde.v1.Admin/CreateAlert",
            "sonde.v1.Admin/CreateJob",
            "sonde.v1.Admin/DropAlert",
            "sonde.v1.Admin/DropCollection",
            "sonde.v1.Admin/DropJob",
            "sonde.v1.Admin/RunJob",
            "sonde.v1.Admin/SetRetention",
        ],
    ),
    (
        Cluster(Read),
        &[
            "sonde.v1.Admin/GetBalancer",
            "sonde.v1.Admin/ListNodes",
            "sonde.v1.Admin/ListZones",
            "sonde.v1.Admin/Status",
        ],
    ),
];

/// A part in braces stands for any one segment, or with a star for all the rest.
const ROUTES: Table = &[
    (Open, &["GET /health", "GET /healthz", "GET /ping", "GET /readyz"]),
    (
        User,
        &[
            "GET /",
            "GET /console/{*file}",
            "GET /v1/alerts",
            "GET /v1/collections",
            "GET /v1/jobs",
            "GET /query",
            "POST /query",
        ],
    ),
    (
        Database(Read),
        &[
            "GET /v1/chunks/{collection}",
            "GET /v1/fields/{collection}",
            "POST /v1/query/{collection}",
            "GET /v1/sql/{database}",
            "POST /v1/sql/{database}",
        ],
    ),
    (Database(Write), &["POST /v1/write/{collection}", "POST /write", "POST /api/v2/write"]),
    (Cluster(Read), &["GET /metrics", "GET /v1/balancer", "GET /v1/status"]),
];

const COMMANDS: Table = &[
    (
        Open,
        &[
            "authenticate",
            "buildInfo",
            "connectionStatus",
            "endSessions",
            "hello",
            "isMaster",
            "logout",
            "ping",
            "saslContinue",
            "saslStart",
        ],
    ),
    (
        User,
        &[
            "abortTransaction",
            "commitTransaction",
            "getParameter",
            "isdbgrid",
            "killSessions",
            "listDatabases",
            "refreshSessions",
        ],
    ),
    (
        Database(Read),
        &[
            "aggregate",
            "collStats",
            "count",
            "dbStats",
            "distinct",
            "explain",
            "find",
            "getMore",
            "killCursors",
            "listCollections",
            "listIndexes",
        ],
    ),
    (
        Database(Write),
        &["create", "createIndexes", "delete", "dropIndexes", "findAndModify", "insert", "update"],
    ),
    (Database(Admin), &["drop", "dropDatabase", "enableSharding", "shardCollection"]),
    (
        Cluster(Read),
        &["balancerStatus", "getCmdLineOpts", "getLog", "hostInfo", "listShards", "serverStatus"],
    ),
];

fn find(table: Table, is_it: impl Fn(&str) -> bool) -> Rule {
    let row = table.iter().find(|(_, names)| names.iter().any(|name| is_it(name)));
    row.map_or(UNLISTED, |&(rule, _)| rule)
}

/// The rule of an RPC, named like `sonde.v1.Query/Aggregate`.
pub fn of_rpc(name: &str) -> Rule {
    find(RPCS, |known| known == name)
}

pub fn of_route(method: &str, path: &str) -> Rule {
    let method = if method == "HEAD" { "GET" } else { method };
    find(ROUTES, |known| {
        let Some((verb, pattern)) = known.split_once(' ') else { return false };
        if let Some((folder, _)) = pattern.split_once("{*") {
            return verb == method && path.starts_with(folder);
        }
        let (wanted, given) = (pattern.split('/'), path.split('/'));
        verb == method
            && wanted.clone().count() == given.clone().count()
            && wanted.zip(given).all(|(wanted, given)| wanted == given || wanted.starts_with('{'))
    })
}

/// Some commands have a second spelling, in lower case.
pub fn of_command(name: &str) -> Rule {
    find(COMMANDS, |known| known.eq_ignore_ascii_case(name))
}
